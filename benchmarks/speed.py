"""This project and its peers, in turn, on the same rows and cores."""

import json
import os
import re
import shutil
import sys
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import peer_data
from benchmarks.click_log import COUNTS, NAMES, click_config, log_file
from benchmarks.harness import FOLDER, Lines, Ran, main, run, trained_of, xfm
from pipeline.config import Config
from pipeline.evaluation.metrics import measure
from pipeline.evaluation.scoring import score_split
from pipeline.features.records import SPLITS
from pipeline.runs.layout import RunFolder
from pipeline.workflows.planning import prepared_records

SMALL, LARGE, ROUNDS = 1_000_000, 10_000_000, int(os.environ.get("XFM_ROUNDS", 3))
PEERS, PEER_PYTHON = Path(__file__).parent / "peers", ".venv-peers/bin/python"
# The best of a grid on the validation rows; docs/benchmarks.md lists the grid.
XLEARN = {
    "fm": {"k": 16, "lr": 0.2, "lambda": 2e-5, "normalise": True, "epoch": 3},
    "ffm": {"k": 4, "lr": 0.5, "lambda": 2e-5, "normalise": True, "epoch": 2},
}
# Ours against each, on the large log. The second was also chosen on the validation rows.
ANSWERS: dict[str, dict[str, Any]] = {
    "fm": {},
    "ffm": {
        "model__interaction": "fwfm",
        "train__dense_learning_rate": 0.003,
        "fields": {name: {"type": "numeric", "buckets": 256} for name in NAMES[:COUNTS]}
        | {name: {"type": "categorical", "min_count": 30} for name in NAMES[COUNTS:]},
    },
}
TRAINING = {
    "fm": {"epochs": 6},
    "ffm": {"epochs": 3, "l2": 0.001, "learning_rate": 0.06, "average": 0.5},
}
MODELS: dict[str, tuple[dict[str, Any], str]] = {
    "fm": ({"interaction": "fm"}, "xLearn"),
    "ffm": ({"interaction": "ffm"}, "xLearn"),
    "deepfm": ({"interaction": "fm", "deep": {}}, "DeepCTR"),
    "afm": ({"interaction": "afm"}, "DeepCTR"),
    "nfm": ({"interaction": "nfm"}, "DeepCTR"),
    "fwfm": ({"interaction": "fwfm"}, "stock fit"),
}


def ours(config: Config, command: str = "train") -> dict[str, float]:
    """A run from the start. Its speed is the median epoch's, reading and shuffling included."""
    shutil.rmtree(RunFolder.of(config).path, ignore_errors=True)
    ran = xfm(command, config)
    records, trained = prepared_records(config), trained_of(config)
    seconds = median(entry["seconds"] for entry in trained.progress.history)
    loss = measure(score_split(trained.model, records, "test", config), config)["logloss"] or 0
    # Each epoch ends by writing one of these, after its validation and any checkpoint.
    ends = sorted(
        f.stat().st_mtime for f in Path(RunFolder.of(config).path).glob("tensorboard/*/*")
    )
    whole = np.mean(np.diff(ends)) if ends[1:] else np.nan
    speeds = {"rows/s": records.rows("train") / seconds, "validated": records.rows("train") / whole}
    return speeds | {"logloss": loss, "GB": ran.peak_gb, "s": ran.seconds}


def last_json(ran: Ran) -> dict[str, float]:
    return dict(json.loads(re.findall(r"^\{.*\}$", ran.output, re.MULTILINE)[-1]))


def xlearn(kind: str, folder: Path, **settings: Any) -> tuple[Ran, list[list[float]]]:
    """Also returns its line for each epoch: losses, then seconds. Parsing is in none of them."""
    ran = run(
        PEER_PYTHON,
        PEERS / "xlearn_fit.py",
        kind,
        folder,
        json.dumps(XLEARN[kind] | settings),
        USER="xfm",
    )
    lines = re.findall(r"%.*\]\S*\s+\d+((?:\s+[\d.]+)+)\s*$", ran.output, re.MULTILINE)
    return ran, [[float(word) for word in line.split()] for line in lines]


def peer(model: str, name: str, folder: Path) -> dict[str, float]:
    if name == "xLearn":
        ran, lines = xlearn(model, folder)
        speed = SMALL / median(line[-1] for line in lines)
    else:
        script = [PEER_PYTHON, PEERS / "deepctr_fit.py", model]
        if name == "stock fit":
            script = [sys.executable, PEERS / "stock_fit.py", {"fm": "FM", "fwfm": "FwFM"}[model]]
        ran = run(*script, folder, TF_USE_LEGACY_KERAS="1", TF_ENABLE_ONEDNN_OPTS="1")
        speed = last_json(ran)["rows_per_second"]
    return {"rows/s": speed, "logloss": last_json(ran)["logloss"], "GB": ran.peak_gb}


def epochs() -> Lines:
    """training rows per second on 1,000,000 rows and 2^20 table rows"""
    config, folder = click_config(SMALL), FOLDER / "peers"
    xfm("preprocess", config)
    peer_data.from_records(prepared_records(config), folder)
    for model in os.environ.get("XFM_MODELS", " ".join(MODELS)).split():
        settings, name = MODELS[model]
        own = click_config(SMALL, model=settings, train=TRAINING.get(model, {"epochs": 3}))
        rounds = [(ours(own), peer(model, name, folder)) for _ in range(ROUNDS)]
        us, them = (pd.DataFrame(sides).median().to_dict() for sides in zip(*rounds, strict=True))
        line = {"model": model, "peer": name, "ratio": us["rows/s"] / them["rows/s"]}
        yield line | us | {f"peer {key}": value for key, value in them.items()}


def preprocessing() -> Lines:
    """raw rows per second, against a Beam job that takes a row at a time; imports left out"""
    rows = 100_000
    for count in (SMALL, LARGE):
        config = click_config(count)
        ran = run(sys.executable, PEERS / "row_beam.py", log_file(rows), FOLDER / "rows")
        theirs = rows / last_json(ran)["seconds"]
        shutil.rmtree(config.workdir, ignore_errors=True)
        ran = xfm("preprocess", config)
        read, seconds = re.findall(r"([\d,]+) rows in ([\d.]+) s", ran.output)[0]
        speed = int(read.replace(",", "")) / float(seconds)
        yield {
            "rows": count,
            "rows/s": speed,
            "peer rows/s": theirs,
            "ratio": speed / theirs,
            "GB": ran.peak_gb,
        }


def memory() -> Lines:
    """peak memory of `xfm train`, one FM epoch"""
    for count in (SMALL, LARGE):
        config = click_config(count, train__epochs=1)
        xfm("preprocess", config)
        tables = prepared_records(config).schema.table_rows * (16 + 3) * 4 / 1e9
        yield {"rows": count, "tables and state GB": tables} | ours(config)


def end_to_end() -> Lines:
    """seconds from a raw 10,000,000-row log to a saved model; xLearn pays up to its best epoch"""
    folder = FOLDER / "peers-large"
    for kind, changes in ANSWERS.items():
        config = click_config(LARGE, train__epochs=1, **changes)
        folder.mkdir(exist_ok=True)
        started = perf_counter()
        for split in SPLITS:
            peer_data.convert(getattr(config.data, split)[0], folder / f"{split}.{kind}", kind)
        converting = perf_counter() - started
        ran, lines = xlearn(kind, folder, stop_window=1, epoch=10)
        best = min(range(len(lines)), key=lambda epoch: lines[epoch][1])
        theirs = (
            converting + last_json(ran)["seconds"] - sum(line[-1] for line in lines[best + 1 :])
        )
        shutil.rmtree(folder)
        shutil.rmtree(config.workdir, ignore_errors=True)
        us = ours(config, "run")
        yield {
            "xLearn": kind,
            "its epochs": best + 1,
            "converting s": converting,
            "its s": theirs,
            "its logloss": last_json(ran)["logloss"],
            "ours": config.model.interaction,
            "s": us["s"],
            "logloss": us["logloss"],
            "ratio": theirs / us["s"],
        }


if __name__ == "__main__":
    main(epochs, preprocessing, memory, end_to_end)
