"""What side tables, times and crosses add to preprocessing. The logs are synthetic."""

import shutil
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.click_log import click_config, log_file
from benchmarks.harness import FOLDER, Lines, main, xfm
from pipeline import api
from pipeline.config import Config

ROWS = 1_000_000


def _files(users: int) -> dict[str, Any]:
    """The click log with a user and a time, and a table of the users."""
    random, log = np.random.default_rng(0), pd.read_csv(log_file(ROWS), sep="\t", dtype=str)
    log["user"] = random.integers(users, size=ROWS)
    log["at"] = pd.to_datetime(1_700_000_000 + random.integers(30 * 86_400, size=ROWS), unit="s")
    log.to_csv(path := FOLDER / "timed.tsv", sep="\t", index=False)
    traits = {"country": random.integers(200, size=users), "age": random.integers(90, size=users)}
    pd.DataFrame({"user": range(users)} | traits).to_parquet(table := FOLDER / "users.parquet")
    return {"data": {"train": str(path), "label": "click"}, "table": str(table)}


def _config(files: dict[str, Any], joined: bool, **more: Any) -> Config:
    if joined:
        more["data__tables"] = {"users": {"path": files["table"], "key": "user"}}
        more["fields__country"] = {"type": "categorical", "table": "users"}
        more["fields__age"] = {"type": "numeric", "table": "users"}
    shutil.rmtree(workdir := FOLDER / "derived", ignore_errors=True)
    return click_config(10_000, None, workdir=str(workdir), data=files["data"], **more)


def cost() -> Lines:
    """seconds of `api.preprocess` on 1,000,000 rows of 39 fields; medians of three rounds"""
    files, seconds = _files(100_000), np.zeros((4, 4))
    additions: dict[str, dict[str, Any]] = {
        "nothing": {},
        "a table": {},
        "a time": {"fields__hour": {"type": "time", "column": "at", "part": "hour"}},
        "a cross": {"fields__both": {"type": "cross", "of": ["c3", "c8"]}},
    }
    for place in np.ndindex(seconds.shape):
        name = list(additions)[place[1]]
        config, started = _config(files, name == "a table", **additions[name]), perf_counter()
        api.preprocess(config)
        seconds[place] = perf_counter() - started
    medians = np.median(seconds[1:], axis=0)
    for name, median in zip(additions, medians, strict=True):
        yield {"with": name, "seconds": median, "ratio": median / medians[0]}


def large_table() -> Lines:
    """`xfm run` for one epoch, with a table of 5,000,000 users"""
    ran = xfm("run", _config(_files(5_000_000), True, train__epochs=1))
    yield {"seconds": ran.seconds, "GB": ran.peak_gb}


if __name__ == "__main__":
    main(cost, large_table)
