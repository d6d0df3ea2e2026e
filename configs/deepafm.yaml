# AFM with a deep tower.
model: {interaction: afm, deep: {layers: [256, 128]}}
