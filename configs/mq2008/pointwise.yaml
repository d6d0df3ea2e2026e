extends: lambda.yaml
train: {objective: squared, learning_rate: 0.003}
