extends: data.yaml
model: {interaction: fm, dim: 4}
train:
  objective: lambda
  patience: 5
  learning_rate: 0.005
  l2: 0.2
  linear_l2: 0.05
  average: 0.8
