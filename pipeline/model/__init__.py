"""A model in memory and on disk: its table, its architecture and its explanations."""
