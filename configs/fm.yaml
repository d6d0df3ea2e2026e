# Factorization machine (Rendle 2010).
model: {interaction: fm}
