"""Recommendations from implicit data: MovieLens's ratings of 4 and more, and a synthetic log."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import FOLDER, Lines, main, run, xfm
from pipeline import api
from pipeline.config import Config
from pipeline.workflows.init import draft_config

HERE = Path(__file__).parent
PEERS = HERE.parent / ".venv-trees/bin/python", HERE / "peers/recommenders.py"
MOVIELENS = f"{os.environ.get('XFM_DATA', 'data')}/movielens"


def _liked() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Every fifth row of the file is a test row."""
    log = pd.read_csv(f"{MOVIELENS}/ratings.csv.gz").query("rating >= 4")[["userId", "movieId"]]
    return log[log.index % 5 != 0], log[log.index % 5 == 0]


def _trained(log: pd.DataFrame, *settings: str, tables: tuple[str, ...] = ()) -> Config:
    """By `init` and `run`."""
    shutil.rmtree(folder := FOLDER / "recommending", ignore_errors=True)
    folder.mkdir(parents=True)
    log.to_csv(folder / "log.csv", index=False)
    (folder / "log.yaml").write_text(draft_config(str(folder / "log.csv"), tables=tables))
    api.run(config := api.load_config(folder / "log.yaml", [f"workdir={folder}", *settings]))
    return config


def _ndcg(lists: pd.DataFrame, test: pd.DataFrame) -> float:
    """At 10, over the users who have a list and test rows."""
    lists = lists.astype({"userId": int, "movieId": int})
    sizes = test[test["userId"].isin(lists["userId"])].groupby("userId").size()
    hits = lists.merge(test)
    gains = (
        (1 / np.log2(hits["rank"] + 1))
        .groupby(hits["userId"])
        .sum()
        .reindex(sizes.index, fill_value=0)
    )
    return float(
        (gains / np.cumsum(1 / np.log2(np.arange(2, 12)))[sizes.clip(upper=10) - 1]).mean()
    )


def movielens() -> Lines:
    """NDCG@10 from the file that `recommend` writes, as a mean of three seeds"""
    (train, test), ours = _liked(), []
    for seed in range(3):
        config = _trained(train, f"train.seed={seed}", f"data.split.seed={seed}")
        api.recommend(config, output=(path := f"{config.workdir}/top.csv"))
        ours.append(_ndcg(pd.read_csv(path), test))
    line = {"ours": np.mean(ours), "lowest seed": min(ours)}
    for name, tops in json.loads(run(*PEERS, "accuracy", *config.data.train).output).items():
        rows = [(user, rank, item) for user in tops for rank, item in enumerate(tops[user], 1)]
        line[name] = _ndcg(pd.DataFrame(rows, columns=["userId", "rank", "movieId"]), test)
    yield line


def cold() -> Lines:
    """AUC within each user, among 15% of the films that only the side table has"""
    log, films = pd.concat(_liked()), pd.read_csv(table := f"{MOVIELENS}/movies.csv.gz")["movieId"]
    new = films.sample(frac=0.15, random_state=0)
    config = _trained(log[~log["movieId"].isin(new)], tables=(table,))
    grid = pd.merge(log[["userId"]].drop_duplicates(), new, "cross")
    grid["share"] = api.predict(config, grid)["score"].groupby(grid["userId"]).rank(pct=True)
    yield {"AUC": grid.merge(log).groupby("userId")["share"].mean().mean(), "chance": 0.5}


def speed() -> Lines:
    """seconds for the top 10 of 100,000 users among 100,000 items, with vectors of 64 and 128"""
    count, random = 100_000, np.random.default_rng(0)
    log = pd.DataFrame({name: random.permutation(10 * count) % count for name in ("user", "item")})
    for dim in (64, 128):
        config = _trained(
            log, f"model.dim={dim}", "train.epochs=1", "data.split={validation: 0, test: 0}"
        )
        started = time.perf_counter()
        api.recommend(config, output=(path := f"{config.workdir}/top.parquet"))
        line = {"dim": dim, "api.recommend": time.perf_counter() - started}
        line["xfm recommend"] = xfm("recommend", config, "--output", path).seconds
        yield line | {"implicit": json.loads(run(*PEERS, "speed", count, count, dim).output)}


if __name__ == "__main__":
    main(movielens, cold, speed)
