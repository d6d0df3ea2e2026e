"""A run's ledger, and every path inside a workdir. Nothing here imports TensorFlow."""
