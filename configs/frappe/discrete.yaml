extends: [data.yaml, ../discrete_fm.yaml]
train: {epochs: 8}
