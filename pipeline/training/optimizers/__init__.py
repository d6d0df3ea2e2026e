"""How training minimises it. A module for each optimizer; see `base.py`."""
