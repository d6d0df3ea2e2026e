"""Ids that come and go, and very many ids. The logs are synthetic."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from scipy.special import expit

from benchmarks.harness import FOLDER, Lines, main, trained_of, xfm
from pipeline import api
from pipeline.config import Config
from pipeline.config.loading import changed, validate
from pipeline.runtime import files

DAYS, DAY_ROWS, USERS, ADS, WINDOW_DAYS = 60, 20_000, 2000, 200, 14


def _config(name: str, train: str, fields: str, **changes: Any) -> Config:
    shutil.rmtree(workdir := FOLDER / name, ignore_errors=True)
    kinds = {field: {"type": "categorical"} for field in fields.split()}
    data = {"train": train, "label": "click"}
    settings = {"name": "run", "workdir": str(workdir), "data": data, "fields": kinds}
    return changed(validate(settings, name), {k.replace("__", "."): v for k, v in changes.items()})


def _write_days() -> list[str]:
    """Each day a random half of the users and fifth of the ads are replaced."""
    random, paths = np.random.default_rng(0), []
    users, ads = np.arange(USERS), np.arange(ADS)
    sizes = USERS * (DAYS + 2), ADS * (DAYS + 2), 20
    weights = [random.normal(0, 0.5, size) for size in sizes]
    vectors = [random.normal(0, 0.5, (size, 3)) for size in sizes]
    for day in range(DAYS + 1):
        for present, share in ((users, 0.5), (ads, 0.2)):
            leaving = random.permutation(len(present))[: int(share * len(present))]
            present[leaving] = present.max() + 1 + np.arange(len(leaving))
        ids = [random.choice(each, DAY_ROWS) for each in (users, ads, np.arange(20))]
        user, ad, site = (table[each] for table, each in zip(vectors, ids, strict=True))
        logits = sum(table[each] for table, each in zip(weights, ids, strict=True)) - 1.5
        logits += (user * ad + ad * site).sum(axis=1)
        log = pd.DataFrame(dict(zip(("user", "ad", "site"), ids, strict=True)))
        log["click"] = 1 * (random.random(DAY_ROWS) < expit(logits))
        paths.append(str(FOLDER / f"days/{day:02}.csv"))
        files.write_bytes(paths[-1], log.to_csv(index=False).encode())
    return paths


def churn() -> Lines:
    """next-day log loss of daily updates, and of training anew on the last two weeks"""
    days = _write_days()
    budget = {"fields__user__max_ids": 10_000, "fields__ad__max_ids": 500}
    api.run(daily := _config("daily", days[0], "user ad site", **budget))
    for day in range(1, DAYS):
        api.update(daily, days[day])
        if day % 10 == 9 and day > WINDOW_DAYS:
            window = days[day + 1 - WINDOW_DAYS : day + 1]
            api.run(anew := _config("anew", days[0], "user ad site", data__train=window))
            ours, theirs = (api.evaluate(each, days[day + 1])["logloss"] for each in (daily, anew))
            losses = {"updated": ours, "retrained": theirs, "ratio": ours / theirs}
            yield {"day": day + 1} | losses | {"table rows": len(trained_of(daily).model.table)}


def wide_log(values: int) -> Path:
    """Every row has a new user and a new session, half of `values` each."""
    path, random = FOLDER / f"ids-{values}.csv", np.random.default_rng(0)
    if not path.exists():
        users, site = random.permutation(values // 2), random.integers(50, size=values // 2)
        click = (random.random(len(site)) < expit(np.sin(site) - 1)).astype(np.int8)
        columns = {"user": users, "session": users * 7 + 10**12, "site": site, "click": click}
        with files.writing(str(path)) as stream:
            pyarrow.csv.write_csv(pa.table(columns), stream)
    return path


def scale() -> Lines:
    """`xfm run` at default settings, on logs with this many distinct values"""
    for values in (3_000_000, 30_000_000):
        config = _config("many", str(wide_log(values)), "user session site")
        ran, model = xfm("run", config), trained_of(config).model
        export = api.status(config)["versions"][0]["bytes"]["export"]
        needed = 4 * model.parameters + 8 * len(model.table.live_ids())
        yield {"values": values, "seconds": ran.seconds, "peak GB": ran.peak_gb} | {
            "epochs": len(trained_of(config).progress.history),
            "export MB": export / 1e6,
            "to numbers and keys": export / needed,
        }


if __name__ == "__main__":
    main(churn, scale)
