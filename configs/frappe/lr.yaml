extends: tuned.yaml
model: {interaction: none}
train: {learning_rate: 0.4}
