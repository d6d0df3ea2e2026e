# The linear baseline.
model: {interaction: none}
