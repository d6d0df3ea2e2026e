"""Exports, the files that TF Serving needs, and batch scoring."""
