# Pairwise FM: RankNet, or BPR on implicit data. Needs data.group.
model: {interaction: fm}
train: {objective: pairwise}
