# FTRL-FM: trains in one pass. The export is small, as it omits features whose weights are zero.
model: {interaction: fm}
train:
  optimizer: ftrl
  epochs: 1
  ftrl:
    weights: {l1: 1.0}
    zero_factors_with_weight: true
