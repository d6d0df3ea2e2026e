# Discrete FM (Liu et al. 2018): 64 bits for each feature.
model: {interaction: fm, dim: 64}
train: {optimizer: discrete}
