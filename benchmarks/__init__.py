"""Measurements behind docs/benchmarks.md. Run each as `python -m benchmarks.NAME [PART ...]`."""

from pipeline.cli import quieten

quieten()
