# Wide & Deep (Cheng et al. 2016).
model: {interaction: none, deep: {layers: [256, 128]}}
