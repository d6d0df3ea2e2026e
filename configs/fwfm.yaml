# Field-weighted FM (Pan et al. 2018).
model: {interaction: fwfm}
