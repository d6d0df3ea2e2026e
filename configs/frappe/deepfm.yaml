extends: tuned.yaml
model: {interaction: fm, deep: {layers: [256, 256]}}
train: {learning_rate: 0.4, l2: 0.004, table_l2: 8}
