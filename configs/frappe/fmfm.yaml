extends: tuned.yaml
model: {interaction: fmfm}
train: {learning_rate: 0.3, dense_learning_rate: 0.005, l2: 0.02, table_l2: 5}
