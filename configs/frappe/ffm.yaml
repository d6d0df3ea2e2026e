extends: tuned.yaml
model: {interaction: ffm}
train: {learning_rate: 0.3, l2: 0.002}
