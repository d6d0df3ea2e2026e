# Sketched FTRL (Luo et al. 2018): one pass of a convex online learner. dim is the sketch's rank.
model: {interaction: fm, dim: 32}
train: {optimizer: sketched_ftrl, epochs: 1}
