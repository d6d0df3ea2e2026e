"""Several workers of one thread each, as processes on this machine."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from statistics import median

from benchmarks.click_log import click_config
from benchmarks.harness import FOLDER, Lines, main, trained_of, xfm
from pipeline.config import Config
from pipeline.config.loading import to_yaml
from pipeline.runs.layout import RunFolder

ROWS, EPOCHS, ROUNDS = int(os.environ.get("XFM_ROWS", 1_000_000)), 4, 3
MODELS: dict[str, dict] = {
    name: {"deep": {} if name == "deepfm" else None}
    for name in os.environ.get("XFM_MODELS", "fm deepfm").split()
}


def _train(config: Config, workers: int) -> dict[str, float]:
    """Each worker is held to one core."""
    shutil.rmtree(RunFolder.of(config).path, ignore_errors=True)
    (path := FOLDER / "workers.yaml").write_text(to_yaml(config))
    with ExitStack() as stack:
        ports = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(workers)
        ]
        cluster = {"worker": [f"127.0.0.1:{port.getsockname()[1]}" for port in ports]}
    cores, processes = sorted(os.sched_getaffinity(0)), []
    for index in range(workers):
        task = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        command = (
            f"taskset -c {cores[index % len(cores)]} {sys.executable} -m pipeline train {path}"
        )
        environment = os.environ | {"TF_CONFIG": task}
        processes.append(subprocess.Popen(command.split(), env=environment, stdout=subprocess.PIPE))
    output, *_ = [process.communicate()[0].decode() for process in processes]
    history = trained_of(config).progress.history
    return {
        "rows/s": ROWS / median(entry["seconds"] for entry in history[1:]),
        "logloss": history[-1]["validation"]["logloss"],
        "bytes a row": float(
            "".join(re.findall(r"sent ([\d,]+) bytes", output)).replace(",", "") or 0
        ),
    }


def _config(model: dict) -> Config:
    config = click_config(
        ROWS, model=model, train={"threads": 1, "epochs": EPOCHS, "patience": EPOCHS}
    )
    xfm("preprocess", config)
    return config


def speed() -> Lines:
    """two workers against one: the median epoch after the first, over three rounds in turn"""
    for name, model in MODELS.items():
        config = _config(model)
        rounds = [(_train(config, 1), _train(config, 2)) for _ in range(ROUNDS)]
        one, two = (median(each["rows/s"] for each in side) for side in zip(*rounds, strict=True))
        line = {
            "model": name,
            "one": one,
            "ratio": two / one,
            "its logloss": rounds[0][0]["logloss"],
        }
        yield line | rounds[0][1] | {"rows/s": two}


def accuracy() -> Lines:
    """validation log loss after four epochs"""
    for name, model in MODELS.items():
        config = _config(model)
        yield from ({"model": name, "workers": n} | _train(config, n) for n in (4, 8))


if __name__ == "__main__":
    main(speed, accuracy)
