# Neural FM (He and Chua 2017).
model: {interaction: nfm}
