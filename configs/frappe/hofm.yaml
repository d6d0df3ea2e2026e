extends: tuned.yaml
model: {interaction: hofm, init_scale: 0.1}
train: {learning_rate: 0.2, l2: 0.001}
