"""Daily updates beside retraining on every day so far, each judged on the next day.

The steady, drifting and large logs are synthetic. The others are real, and in `XFM_DATA`:
Criteo's click log, KuaiRand-Pure (Gao et al. 2022) and The Complete Journey (84.51).
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.click_log import COUNTS, NAMES, click_config, log_file
from benchmarks.harness import FOLDER, Lines, main, xfm
from pipeline import api
from pipeline.config import Config
from pipeline.config.loading import changed, validate
from pipeline.runtime import files

DATA = Path(os.environ.get("XFM_DATA", "data"))
SEEDS = [int(seed) for seed in os.environ.get("XFM_SEEDS", "0 1 2 3 4").split()]
SIZES = {"user": 2000, "ad": 300, "site": 30, "hour": 24}
FRESH_ROWS = 100_000  # of a synthetic next day; enough to measure a difference of 0.05%
LARGE_DAYS, LARGE_ROWS, LARGE_MAX_IDS = 30, 1_000_000, 100_000


def synthetic_day(day: int, rows: int, seed: int, drift: float = 0) -> pd.DataFrame:
    """Clicks from a hidden FM. Under drift, ads' and sites' parameters turn by that angle a day."""
    world, random = np.random.default_rng(seed), np.random.default_rng([seed, day, rows])
    log, logits, vectors = {}, np.full(rows, -1.6), []
    for name, size in SIZES.items():
        log[name] = (size * random.random(rows) ** 2).astype(int)
        angle = drift * day * (name in ("ad", "site"))
        first, second = world.normal(0, 0.4, (2, size, 4))[:, log[name]]
        parameters = np.cos(angle) * first + np.sin(angle) * second
        logits += parameters[:, 0]
        vectors.append(1.3 * parameters[:, 1:])
    logits += (vectors[1] * (vectors[0] + vectors[2])).sum(axis=1)
    times = 1_700_006_400 + 86400 * (day + np.sort(random.random(rows)))
    return pd.DataFrame(log | {"time": times, "click": 1 * (random.random(rows) < expit(logits))})


def _config(name: str, fields: dict[str, Any], seed: int, **data: Any) -> Config:
    shutil.rmtree(workdir := FOLDER / f"updates-{name}-{seed}", ignore_errors=True)
    settings = {"name": "daily", "workdir": str(workdir), "fields": fields, "train": {"seed": seed}}
    return validate(settings | {"data": {"train": "-", "split": {"seed": seed}} | data}, name)


def _categorical(*names: str) -> dict[str, Any]:
    return {name: {"type": "categorical"} for name in names}


def _compare(
    config: Config, days: list[pd.DataFrame], first: int, fresh: dict[int, pd.DataFrame]
) -> Iterator[dict[str, Any]]:
    """Train on the `first` days, update on the others, and judge after each day in `fresh`."""

    def saved(name: object, log: pd.DataFrame) -> str:
        files.write_bytes(path := f"{config.workdir}/logs/{name}.parquet", log.to_parquet())
        return path

    paths = [saved(number, log) for number, log in enumerate(days)]
    api.run(config := changed(config, {"data.train": paths[:first]}))
    for number in range(first, len(days)):
        api.update(config, paths[number])
        if number in fresh:
            # Retraining holds out no test rows, so that it learns every row as the updates do.
            settings = {"name": "anew", "data.train": paths[: number + 1], "data.split.test": 0}
            api.run(anew := changed(config, settings))
            path, metric = saved("fresh", fresh[number]), config.task.monitor.name
            models = {
                "never updated": (config, 1),
                "updated": (config, None),
                "retrained": (anew, None),
            }
            line = {name: api.evaluate(c, path, v)[metric] for name, (c, v) in models.items()}
            gap = 100 * (line["updated"] / line["retrained"] - 1)
            yield {"seed": config.train.seed, "updates": number + 1 - first} | line | {"gap %": gap}


def _mean(lines: Iterator[dict[str, Any]]) -> dict[str, Any]:
    """The means over the judged days, and the gap of the day that is furthest from retraining."""
    table = pd.DataFrame(lines)
    gaps = table["gap %"]
    means = table.drop(columns=["seed", "updates"]).mean().to_dict()
    return (
        {"seed": table["seed"][0]}
        | means
        | {"lowest gap %": gaps.min(), "highest gap %": gaps.max()}
    )


def _synthetic(name: str, count: int, rows: int, drift: float = 0) -> Lines:
    for seed in SEEDS:
        days = [synthetic_day(day, rows, seed, drift) for day in range(count + 3)]
        judged = range(count // 3 + 2, len(days), count // 3)
        fresh = {day: synthetic_day(day + 1, FRESH_ROWS, seed, drift) for day in judged}
        config = _config(name, _categorical(*SIZES), seed, label="click", time="time")
        yield _mean(_compare(config, days, 3, fresh))


def steady() -> Lines:
    """log loss with 60 updates of 3,000 rows from a steady source"""
    return _synthetic("steady", 60, 3000)


def tiny() -> Lines:
    """log loss with 30 updates of 1,000 rows from a steady source"""
    return _synthetic("tiny", 30, 1000)


def drifting() -> Lines:
    """log loss with 21 updates of 3,000 rows, from a source that turns by 0.15 radians a day"""
    return _synthetic("drifting", 21, 3000, drift=0.15)


def criteo() -> Lines:
    """log loss on a Criteo sample's last rows, with updates of 1,000 rows after the first 3,000"""
    numbers, tokens = [f"i{n}" for n in range(13)], [f"c{n}" for n in range(26)]
    log = pd.read_csv(DATA / "criteo/sample.tsv.gz", sep="\t", names=["click", *numbers, *tokens])
    days = [log[start : start + 1000] for start in range(0, 12_000, 1000)]
    fields = {name: {"type": "numeric"} for name in numbers} | _categorical(*tokens)
    for seed in SEEDS:
        config = _config("criteo", fields, seed, label="click")
        yield _mean(_compare(config, days, 3, dict.fromkeys([7, 11], log[12_000:])))


def kuairand() -> Lines:
    """log loss on KuaiRand, from three days on"""
    log = pd.read_parquet(DATA / "kuairand/log.parquet")
    videos = pd.read_parquet(DATA / "kuairand/videos.parquet")
    log = log.merge(videos[["video_id", "author_id", "tag", "upload_type"]], "left", "video_id")
    log["hour"] = log["time_ms"] // 3_600_000 % 24
    days = [day for _, day in log.sort_values("time_ms").groupby("date")]
    fields = _categorical("user_id", "video_id", "author_id", "tab", "hour", "upload_type")
    fields |= {"tag": {"type": "multi", "separator": ","}, "duration_ms": {"type": "numeric"}}
    fresh = {day: days[day + 1] for day in (5, 8, 10, 12)}
    for label in ("is_click", "is_like"):
        for seed in SEEDS:
            config = _config(label, fields, seed, label=label, time="time_ms")
            yield {"label": label} | _mean(_compare(config, days[:-1], 3, fresh))


def groceries() -> Lines:
    """NDCG@10 on the next week of a shop's purchases, with daily updates from December on"""
    log = pd.read_parquet(DATA / "groceries/log.parquet")
    days = [day for _, day in log.groupby(log["transaction_timestamp"].dt.date)]
    start = len(days) - 30
    days = [pd.concat(days[:start]), *days[start:]]
    fresh = {day: pd.concat(days[day + 1 : day + 8]) for day in (7, 14)}
    fields = _categorical("household_id") | {"product_id": {"type": "categorical", "side": "item"}}
    roles = {"group": "household_id", "item": "product_id", "time": "transaction_timestamp"}
    for seed in SEEDS:
        config = _config("groceries", fields, seed, implicit=True, **roles)
        yield _mean(_compare(config, days[:15], 1, fresh))


def large() -> Lines:
    """30 days of 1,000,000 rows of the click log: time, and disk use after `prune --keep 7`"""
    days = [str(log_file(LARGE_ROWS, 10 + day)) for day in range(LARGE_DAYS + 3)]
    workdir = str(FOLDER / "updates-large")
    shutil.rmtree(workdir, ignore_errors=True)
    changes: dict[str, Any] = {"data__train": days[0], "data__validation": None, "data__test": None}
    # Half a million new ids a day would otherwise make every export larger than the last.
    changes |= {f"fields__{name}__max_ids": LARGE_MAX_IDS for name in NAMES[COUNTS:]}
    xfm("run", config := click_config(LARGE_ROWS, None, workdir=workdir, **changes))

    def line(name: str, seconds: float, run: Config | None = None) -> dict[str, Any]:
        loss = api.evaluate(run, days[-1])["logloss"] if run else None
        return {"step": name, "s": seconds, "GB": files.size_of(workdir) / 1e9, "log loss": loss}

    for day in range(1, len(days) - 1):
        seconds = xfm("update", config, days[day]).seconds
        api.prune(config, keep=7)
        yield line(f"update {day}", seconds, config if day == LARGE_DAYS - 1 else None)
    anew = changed(config, {"name": "anew", "data.train": days[:LARGE_DAYS], "data.split.test": 0})
    yield line(f"retraining on {LARGE_DAYS} days", xfm("run", anew).seconds, anew)


if __name__ == "__main__":
    main(steady, tiny, drifting, criteo, kuairand, groceries, large)
