"""Starting TF Serving, and a small server that speaks its protocol."""
