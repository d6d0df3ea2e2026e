# FFM with a deep tower.
model: {interaction: ffm, deep: {layers: [256, 128]}}
