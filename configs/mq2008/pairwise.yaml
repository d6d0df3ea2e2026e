extends: lambda.yaml
train: {objective: pairwise, learning_rate: 0.01}
