"""What a label means: its targets, link, metrics, baseline and evaluation. See `base.py`."""
