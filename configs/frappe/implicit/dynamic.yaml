extends: bpr.yaml
train: {objective: lambda, sampler: {kind: dynamic}}
