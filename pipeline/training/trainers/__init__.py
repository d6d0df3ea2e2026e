"""Algorithms that fit a model. Each implements `base.Trainer`."""
