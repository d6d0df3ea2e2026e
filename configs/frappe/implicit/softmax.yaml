extends: bpr.yaml
train: {objective: softmax}
