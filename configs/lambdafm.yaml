# LambdaFM: pairs weighted by NDCG, or hard negatives on implicit data. Needs data.group.
model: {interaction: fm}
train: {objective: lambda}
