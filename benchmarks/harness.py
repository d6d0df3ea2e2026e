"""What the benchmarks share."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from pipeline.config import Config
from pipeline.config.loading import to_yaml
from pipeline.model.checkpoints import Trained
from pipeline.runs.matching import entry_of
from pipeline.runs.run import Run
from pipeline.runtime.console import console

FOLDER = Path(os.environ.get("XFM_BENCH_DIR", "runs/bench")).absolute()
Lines = Iterable[dict[str, Any]]


class Ran(NamedTuple):
    seconds: float
    peak_gb: float
    output: str


def run(*command: object, **environment: str) -> Ran:
    """Run a process to its end, alone."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    started, peak = time.perf_counter(), FOLDER / "peak"
    # A child's peak starts from its parent's size, so a small process is put in between.
    watcher = (
        "import resource, subprocess, sys; code = subprocess.call(sys.argv[2:]); "
        "peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss; "
        "print(peak, file=open(sys.argv[1], 'w')); sys.exit(code)"
    )
    words = [sys.executable, "-S", "-c", watcher, str(peak), *map(str, command)]
    result = subprocess.run(words, env=os.environ | environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
    return Ran(time.perf_counter() - started, int(peak.read_text()) * 1024 / 1e9, result.stdout)


def xfm(command: str, config: Config, *arguments: object) -> Ran:
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / "config.yaml").write_text(to_yaml(config))
    return run(sys.executable, "-m", "pipeline", command, FOLDER / "config.yaml", *arguments)


def trained_of(config: Config) -> Trained:
    run = Run.of(config)
    return Trained(run.folder.training(entry_of(run, config).id))


def main(*parts: Callable[[], Lines]) -> None:
    """Print a table for each part, or for those named on the command line."""
    console.quiet = True
    known = {part.__name__: part for part in parts}
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"unknown part {unknown.pop()}. Choose from: {', '.join(known)}")
    for name in sys.argv[1:] or known:
        lines = []
        for line in known[name]():
            print(line, file=sys.stderr, flush=True)  # some parts take many minutes
            lines.append(line)
        table = pd.DataFrame(lines)
        text = table.to_string(index=False, na_rep="", float_format=_number)
        print(f"\n{name}: {known[name].__doc__}\n{text}", flush=True)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{2 if abs(value) >= 2 else 4}f}"
