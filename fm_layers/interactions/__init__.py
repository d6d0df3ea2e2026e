"""One module per equation."""
