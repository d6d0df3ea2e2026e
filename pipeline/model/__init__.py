"""The pipeline's model: its embedding table, architecture, checkpoints and explanations."""
