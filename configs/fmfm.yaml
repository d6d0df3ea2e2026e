# Field-matrixed FM (Sun et al. 2021).
model: {interaction: fmfm, linear: field_vector}
