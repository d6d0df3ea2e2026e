extends: tuned.yaml
model: {interaction: nfm, options: {layers: [256, 256]}, init_scale: 0.1}
train: {learning_rate: 0.4, l2: 0.004, table_l2: 10}
