extends: tuned.yaml
model: {interaction: fm}
train: {learning_rate: 0.3, l2: 0.003}
