extends: tuned.yaml
model:
  interaction: nfm
  dim: 128
  options: {layers: [512], batch_norm: true, pair_dropout: 0.3}
train:
  objective: squared
  epochs: 50
  patience: 4
  learning_rate: 0.1
  dense_learning_rate: 0.0003
  l2: 0.02
  table_l2: 10
  linear_l2: 0.1
