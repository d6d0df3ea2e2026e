"""Other formats, models and shapes of data. All of it is synthetic."""

import gzip
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks import peer_data
from benchmarks.click_log import click_config, log_file
from benchmarks.harness import FOLDER, Lines, main, run, xfm
from pipeline import api
from pipeline.config import Config
from pipeline.config.loading import changed
from pipeline.lifecycle.plan import planning
from pipeline.training.building import build_trainer

ROWS = 1_000_000


def formats() -> Lines:
    """preprocessing the same 1,000,000 rows; the median of three rounds, after one to warm up"""
    source, folder = log_file(ROWS), FOLDER / "formats"
    if not (folder / "log.libffm").exists():
        folder.mkdir(exist_ok=True)
        table = pyarrow.csv.read_csv(source, parse_options=pyarrow.csv.ParseOptions(delimiter="\t"))
        pq.write_table(table, folder / "log.parquet", row_group_size=100_000)
        table.to_pandas(types_mapper=pd.ArrowDtype).to_json(
            folder / "log.jsonl", orient="records", lines=True
        )
        (folder / "log.tsv.gz").write_bytes(gzip.compress(source.read_bytes(), 1))
        peer_data.convert(str(source), folder / "log.libsvm", "fm")
        peer_data.convert(str(source), folder / "log.libffm", "ffm")
    paths = [source, *sorted(folder.iterdir())]
    times = np.median([[_preprocessing(path) for path in paths] for _ in range(4)][1:], axis=0)
    megabytes = np.array([path.stat().st_size / 1e6 for path in paths])
    costs = times / megabytes
    for path, size, seconds, cost in zip(paths, megabytes, times, costs, strict=True):
        name = path.name.partition(".")[2]
        yield {"format": name, "MB": size, "s": seconds, "time per byte, to TSV's": cost / costs[0]}


def _preprocessing(path: Path) -> float:
    data = {"train": str(path), "label": "click"}
    sparse: dict[str, Any] = {"fields": {}, "data__label": "label"} if "lib" in path.suffix else {}
    config = click_config(ROWS, None, workdir=str(FOLDER / "format"), data=data, **sparse)
    shutil.rmtree(config.workdir, ignore_errors=True)
    started = perf_counter()
    api.preprocess(config)
    return perf_counter() - started


@mock.patch("pipeline.training.optimizers.base.MIN_STEPS", 1)  # the batch size of a large log
def training_speed(
    config: Config, seconds: float = 2, on_start: Callable[[], object] = object
) -> float:
    """Rows per second, after a first stretch that compiles."""
    with planning(config, build=True) as planner:
        records = planner.from_scratch().needed_records()
        trainer = build_trainer(config, records)
        windows = (stretch for epoch in range(1000) for stretch in trainer.epoch(epoch, 0))
        next(windows)
        on_start()
        started, rows = perf_counter(), 0
        while perf_counter() - started < seconds:
            rows += next(windows).rows
        return rows / (perf_counter() - started)


def table_size() -> Lines:
    """FM's speed in its first two seconds, as the table grows; medians of three rounds"""
    configs = {power: click_config(ROWS, 2**power) for power in (16, 22, 24)}
    speeds = np.median(
        [[training_speed(config) for config in configs.values()] for _ in range(3)], axis=0
    )
    for power, speed in zip(configs, speeds, strict=True):
        yield {"table rows": f"2^{power}", "rows/s": speed, "step time, to 2^16": speeds[0] / speed}


def _random_log(fields: int, tags: int = 0, **changes: Any) -> Config:
    path = FOLDER / f"random-{fields}-{tags}.parquet"
    rows, random = 50_000, np.random.default_rng(0)
    settings = {
        f"f{index}": {"type": "categorical", "side": "item" if index % 2 else "context"}
        for index in range(fields)
    }
    if not path.exists():
        columns: dict[str, Any] = {name: random.zipf(1.3, rows) % 1000 for name in settings}
        columns["tags"] = [random.zipf(1.1, random.integers(tags + 1)) % 5000 for _ in range(rows)]
        clicks = random.random(rows) < 0.1 + 0.4 * (columns["f0"] % 2 + columns["f1"] % 2)
        pd.DataFrame(columns | {"click": clicks, "query": np.arange(rows) // 20}).to_parquet(path)
    settings |= {"tags": {"type": "multi"}} if tags else {}
    data = {"train": str(path), "label": "click"}
    return click_config(
        10_000, workdir=str(path.with_suffix("")), data=data, fields=settings, **changes
    )


def models() -> Lines:
    """training rows per second on 50,000 random rows, with the batch size of a large log"""
    shapes = {
        "10 fields": _random_log(10),
        "100 fields": _random_log(100),
        "lists of 100": _random_log(10, tags=100),
        "10 fields, k = 64": _random_log(10, model__dim=64),
    }
    choices: dict[str, dict[str, Any]] = {
        name: {"model.interaction": name}
        for name in ("none", "fm", "ffm", "fwfm", "fvfm", "fmfm", "afm", "nfm", "hofm")
    }
    choices |= {"deepfm": {"model.deep": {}}, "robust": {"train.robust": {}}}
    choices |= {name: {"train.optimizer": name} for name in ("adam", "ftrl")}
    for name, changes in choices.items():
        yield {"model": name} | {
            shape: training_speed(changed(config, changes), 0.5) for shape, config in shapes.items()
        }
    implicit = {"data.implicit": True, "data.group": "f0", "data.item": "f1"}
    choices = {name: {"train.optimizer": name} for name in ("sketched_ftrl", "discrete")}
    choices |= {
        name: {"train.objective": name, "data.group": "query"} for name in ("pairwise", "lambda")
    }
    choices |= {
        f"implicit {name}": implicit | {"train.objective": name}
        for name in ("pairwise", "lambda", "softmax")
    }
    for name, changes in choices.items():
        yield {
            "model": name,
            "10 fields": training_speed(changed(shapes["10 fields"], changes), 0.5),
        }


def wide() -> Lines:
    """seconds of each stage, in one process, for three epochs of FM on 50,000 rows"""
    for fields in (10, 100, 1000):  # the first also warms up
        config, line = _random_log(fields, train__epochs=3), dict[str, float](fields=fields)
        shutil.rmtree(config.workdir, ignore_errors=True)
        for stage in (api.preprocess, api.train, api.evaluate, api.export):
            started = perf_counter()
            stage(config)
            line[stage.__name__] = perf_counter() - started
        yield line


def small_file() -> Lines:
    """whole commands on 10,000 rows, where start-up and compiling are the cost"""
    config = click_config(10_000, None)
    shutil.rmtree(config.workdir, ignore_errors=True)
    log, command = config.data.train[0], [sys.executable, "-m", "pipeline"]
    yield {
        "command": "python -c 'import tensorflow'",
        "s": run(sys.executable, "-c", "import tensorflow").seconds,
    }
    yield {"command": "--help", "s": run(*command, "--help").seconds}
    yield {"command": "init", "s": run(*command, "init", log, "--label", "click").seconds}
    yield {"command": "run", "s": xfm("run", config).seconds}
    yield {"command": "status", "s": xfm("status", config).seconds}
    yield {"command": "run, up to date", "s": xfm("run", config).seconds}
    yield {
        "command": "predict",
        "s": xfm("predict", config, log, "--output", FOLDER / "scores.csv").seconds,
    }
    yield {"command": "explain", "s": xfm("explain", config, log).seconds}


if __name__ == "__main__":
    main(formats, table_size, models, wide, small_file)
