# Settings shared by the tuned configs. All hyperparameters were chosen on the validation rows.
extends: data.yaml
model: {dim: 10}
train: {epochs: 30, patience: 3, average: 0.8}
