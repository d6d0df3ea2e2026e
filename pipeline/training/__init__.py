"""Records to a trained model."""
