"""Training losses and their batches. Each implements `base.Objective`."""
