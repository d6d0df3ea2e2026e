"""This project and its peers, in turn, on the same rows and cores."""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from functools import partial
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
from pipeline.features.records import SPLITS
from pipeline.lifecycle.plan import prepared_records
from pipeline.runs.layout import RunFolder

SMALL, LARGE, ROUNDS = 1_000_000, 10_000_000, int(os.environ.get("XFM_ROUNDS", 3))
PEERS, PEER_PYTHON = Path(__file__).parent / "peers", ".venv-peers/bin/python"
# The best of a grid on the validation rows; docs/benchmarks.md lists the grid.
XLEARN = {
    "fm": {"k": 16, "lr": 0.2, "lambda": 2e-5, "normalise": True, "epoch": 3},
    "ffm": {"k": 4, "lr": 0.5, "lambda": 2e-5, "normalise": True, "epoch": 2},
}
# xLearn's penalty is fixed and tuned, so beside our defaults stands such a choice of ours.
TRAINING: dict[str, dict[str, dict[str, Any]]] = {
    "fm": {"default": {"epochs": 6}, "fixed": {"epochs": 3, "l2": 0.002, "linear_l2": 0}},
    "ffm": {
        "default": {"epochs": 6},
        "fixed": {"epochs": 3, "l2": 0.001, "learning_rate": 0.06, "average": 0.5},
    },
}
MODELS: dict[str, tuple[dict[str, Any], str]] = {
    "fm": ({"interaction": "fm"}, "xLearn"),
    "ffm": ({"interaction": "ffm"}, "xLearn"),
    "deepfm": ({"interaction": "fm", "deep": {}}, "DeepCTR"),
    "afm": ({"interaction": "afm"}, "DeepCTR"),
    "nfm": ({"interaction": "nfm"}, "DeepCTR"),
    "fwfm": ({"interaction": "fwfm"}, "stock fit"),
}
CHOSEN = os.environ.get("XFM_MODELS", " ".join(MODELS)).split()
ON_LARGE: dict[str, dict[str, Any]] = {
    "fm": {"train__epochs": 1},
    "ffm": {"train": {"epochs": 2, "l2": 0.0004, "learning_rate": 0.06, "average": 0.5}}
    | {f"fields__{name}__buckets": 256 for name in NAMES[:COUNTS]},
}


def ours(config: Config, command: str = "train") -> dict[str, float]:
    """A run from the start. Its speed is the median epoch's, reading and shuffling included."""
    shutil.rmtree(RunFolder.of(config).path, ignore_errors=True)
    ran = xfm(command, config)
    records, trained = prepared_records(config), trained_of(config)
    seconds = median(entry["seconds"] for entry in trained.progress.history)
    loss = config.task.measure(config.task.predict(trained.model, records, "test"))["logloss"] or 0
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
        print(f"xLearn's {model}: {speed:,.0f} rows/s", file=sys.stderr)  # it swings between rounds
    else:
        script = [PEER_PYTHON, PEERS / "deepctr_fit.py", model]
        if name == "stock fit":
            script = [sys.executable, PEERS / "stock_fit.py", "FwFM"]
        ran = run(*script, folder, TF_USE_LEGACY_KERAS="1", TF_ENABLE_ONEDNN_OPTS="1")
        speed = last_json(ran)["rows_per_second"]
    return {"rows/s": speed, "logloss": last_json(ran)["logloss"], "GB": ran.peak_gb}


def epochs() -> Lines:
    """training rows per second on 1,000,000 rows and 2^20 table rows"""
    config, folder = click_config(SMALL), FOLDER / "peers"
    xfm("preprocess", config)
    peer_data.from_records(prepared_records(config), folder)
    for model in CHOSEN:
        settings, name = MODELS[model]
        choices = TRAINING.get(model, {"default": {"epochs": 3}})
        configs = (click_config(SMALL, model=settings, train=train) for train in choices.values())
        *found, them = medians(
            *(partial(ours, own) for own in configs), partial(peer, model, name, folder)
        )
        for penalties, us in zip(choices, found, strict=True):
            line = {"model": model, "penalties": penalties, "peer": name}
            ratio = {"ratio": us["rows/s"] / them["rows/s"]}
            yield line | ratio | us | {f"peer {key}": value for key, value in them.items()}


def medians(*sides: Callable[[], dict[str, float]]) -> list[dict[str, float]]:
    """Each side's figures, over rounds that are taken in turn."""
    rounds = [[side() for side in sides] for _ in range(ROUNDS)]
    return [dict(pd.DataFrame(side).median()) for side in zip(*rounds, strict=True)]


def _preprocess(rows: int) -> dict[str, float]:
    config = click_config(rows, None)
    shutil.rmtree(config.workdir, ignore_errors=True)
    ran = xfm("preprocess", config)
    read, seconds = re.findall(r"([\d,]+) rows in ([\d.]+) s", ran.output)[0]
    return {"rows/s": int(read.replace(",", "")) / float(seconds), "GB": ran.peak_gb}


def _peer_job(script: str, rows: int) -> dict[str, float]:
    ran = run(sys.executable, PEERS / f"{script}.py", log_file(rows), FOLDER / script)
    return {script: rows / last_json(ran)["seconds"]}


def preprocessing() -> Lines:
    """raw rows per second, beside Polars and a Beam job of single rows; imports left out"""
    for rows in (SMALL, LARGE):
        peers = partial(_peer_job, "polars_hash", rows), partial(_peer_job, "row_beam", 100_000)
        us, polars, beam = medians(partial(_preprocess, rows), *peers)
        yield {"rows": rows} | us | polars | beam


def _whole_run(rows: int) -> dict[str, float]:
    config = click_config(rows, train__epochs=1)
    shutil.rmtree(config.workdir, ignore_errors=True)
    found = ours(config, "run")
    shutil.rmtree(config.workdir)
    return {"rows": rows} | {key: found[key] for key in ("s", "GB", "logloss")}


def growth() -> Lines:
    """`xfm run` for one FM epoch, from file to export, with 2^20 table rows"""
    return medians(partial(_whole_run, LARGE), partial(_whole_run, 5 * LARGE))


def predicting() -> Lines:
    """seconds to score 1,000,000 rows by FFM: ours from raw text, and xLearn's from hashed text"""
    folder, output = FOLDER / "peers", FOLDER / "scores.csv"
    config = click_config(SMALL, name="ffm", model__interaction="ffm", train__epochs=1)
    xfm("run", config)
    peer_data.from_records(prepared_records(config), folder)
    xlearn("ffm", folder, epoch=1)
    sides = (
        partial(xfm, "predict", config, log_file(SMALL), "--output", output),
        partial(run, PEER_PYTHON, PEERS / "xlearn_predict.py", folder, USER="xfm"),
    )
    us, them = medians(*(partial(_cost, side) for side in sides))
    yield us | {"ratio": them["s"] / us["s"]} | {f"peer {key}": them[key] for key in them}


def _cost(command: Callable[[], Ran]) -> dict[str, float]:
    ran = command()
    return {"s": ran.seconds, "GB": ran.peak_gb}


def end_to_end() -> Lines:
    """seconds from a raw 10,000,000-row log to a saved model; xLearn pays up to its best epoch"""
    folder = FOLDER / "peers-large"
    for kind in (kind for kind in CHOSEN if kind in ON_LARGE):
        config = click_config(LARGE, model__interaction=kind, **ON_LARGE[kind])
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
            "s": us["s"],
            "logloss": us["logloss"],
            "ratio": theirs / us["s"],
        }


if __name__ == "__main__":
    main(epochs, preprocessing, predicting, growth, end_to_end)
