"""Sparse optimizers for the embedding table. Each implements `base.RowOptimizer`."""
