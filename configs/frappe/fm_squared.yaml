extends: tuned.yaml
model: {interaction: fm, dim: 128}
train: {objective: squared, batch_size: 256, learning_rate: 0.2, l2: 0.007}
