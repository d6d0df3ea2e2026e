extends: tuned.yaml
model: {interaction: fm, dim: 128, deep: {layers: [64]}}
train:
  batch_size: 256
  learning_rate: 0.2
  dense_learning_rate: 0.0003
  l2: 0.002
  table_l2: 3
  linear_l2: 0.01
