# Higher-order FM (Blondel et al. 2016).
model: {interaction: hofm, options: {order: 3}}
