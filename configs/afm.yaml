# Attentional FM (Xiao et al. 2017).
model: {interaction: afm}
