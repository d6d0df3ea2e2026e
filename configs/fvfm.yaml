# Field-vectorized FM (Sun et al. 2021).
model: {interaction: fvfm}
