"""What training minimises. A module for each objective; see `base.py`."""
