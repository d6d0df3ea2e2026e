"""Ways to fit a model, behind the one interface of `base.py`."""
