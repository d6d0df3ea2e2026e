"""The interaction layers, one per module."""
