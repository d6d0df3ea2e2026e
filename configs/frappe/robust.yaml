extends: fm.yaml
train: {robust: {linear_radius: 0.05, pair_radius: 0.1}}
