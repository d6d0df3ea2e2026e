extends: tuned.yaml
model: {interaction: afm}
train: {learning_rate: 0.2, l2: 0.004}
