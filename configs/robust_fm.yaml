# Robust FM (Punjabi and Bhatt 2018): the worst-case loss under interval noise.
model: {interaction: fm}
train:
  robust: {linear_radius: 0.01, pair_radius: 0.05}
