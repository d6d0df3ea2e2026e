"""Ways to fit a model that are not gradient descent."""
