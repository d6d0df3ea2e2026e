extends: tuned.yaml
model: {interaction: fm, dim: 64}
train: {learning_rate: 0.2, l2: 0.001, table_l2: 0.5, linear_l2: 0.03}
