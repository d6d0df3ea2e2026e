# FTRL-FM: one pass, and a small export with no rows for features that earn no weight.
model: {interaction: fm}
train:
  optimizer: ftrl
  epochs: 1
  ftrl:
    weights: {l1: 1.0}
    zero_factors_with_weight: true
