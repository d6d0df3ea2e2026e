# FwFM with a deep tower.
model: {interaction: fwfm, deep: {layers: [256, 128]}}
