"""How much of a training step only one thread can be in, by a sampling profiler."""

import os
import subprocess
from collections import Counter
from unittest import mock

from benchmarks.click_log import click_config
from benchmarks.harness import FOLDER, Lines, main
from benchmarks.shapes import training_speed
from pipeline.config import Config
from pipeline.training.step import partitions_for

SHARDS, SECONDS = partitions_for(8), 10
MODELS: dict[str, dict] = {"fm": {}, "ffm": {"interaction": "ffm"}, "deepfm": {"deep": {}}}


def _samples(config: Config, *options: str) -> Counter[str]:
    """Samples in a step, by the part of it. They are taken of one thread, which never waits."""
    path, spies = FOLDER / "stacks", []
    command = f".venv-peers/bin/py-spy record -f raw -r 300 -d {SECONDS} -p {os.getpid()} -o {path}"

    def start() -> None:
        spies.append(subprocess.Popen([*command.split(), *options], stdout=subprocess.DEVNULL))

    with mock.patch("pipeline.training.step.partitions_for", return_value=SHARDS):
        training_speed(config, SECONDS + 1, start)
    spies[0].wait()
    found = Counter[str]()
    for stack, _, count in (line.rpartition(" ") for line in path.read_text().splitlines()):
        if ".work " in stack:
            part = "dense" if ".apply_dense " in stack else "table" if ".visit " in stack else "own"
            found[part] += int(count)
    return found


def exclusive() -> Lines:
    """shares of a step's CPU time, with the shards of eight threads"""
    for name, model in MODELS.items():
        config = click_config(1_000_000, model=model, train__threads=1)
        every, locked = _samples(config), _samples(config, "--gil")
        yield {
            "model": name,
            "dense weights": every["dense"] / every.total(),
            "one shard": every["table"] / every.total() / SHARDS,
            "Python's lock": locked.total() / every.total(),
        }


if __name__ == "__main__":
    main(exclusive)
