extends: bpr.yaml
train: {objective: lambda, sampler: {kind: rank_aware}}
