"""Training a model on preprocessed records."""
