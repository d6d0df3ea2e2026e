# DeepFM (Guo et al. 2017).
model: {interaction: fm, deep: {layers: [256, 128]}}
