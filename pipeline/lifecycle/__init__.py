"""A training from start to end: plan, fit, evaluate, refit, check, publish. See `steps.py`."""
