"""Measurements behind docs/benchmarks.md. Run each as `python -m benchmarks.NAME [PART ...]`."""

from pipeline.runtime.process import configure_process

configure_process()
