# Field-aware FM (Juan et al. 2016).
model: {interaction: ffm}
