"""Synthetic days of one fixed world for each task, their configs, and a judge of a served model.

Each user has a taste for each genre, and an item has its genre's traits and a few of its own. So
most of the signal is in the pair of user and item, and the side table tells much about an item.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import yaml
from scipy.special import expit, softmax
from sklearn.metrics import log_loss, ndcg_score, root_mean_squared_error

from pipeline import api

TASKS = ("binary", "regression", "ranking", "retrieval")
USERS, ITEMS, GENRES = 200, 150, 6
NEW_ITEMS = 12  # these are in the side table, and in no day's log
# How many of the users and items a task's log has, and the rows of its first day.
SIZES = {
    "binary": (40, 30, 6000),
    "regression": (40, 30, 3000),
    "ranking": (40, 30, 4000),
    "retrieval": (USERS, ITEMS, 3000),
}
LIST, K = 20, 10  # the rows of a query, and the cut-off of NDCG
# The least gain that counts as good. A model with no pairs of fields falls well short of it.
BARS = {"binary": 0.2, "regression": 0.3, "ranking": 0.5, "retrieval": 0.8}

_world = np.random.default_rng(0)
_genres = np.arange(ITEMS + NEW_ITEMS) % GENRES
_angles = 2 * np.pi * _genres / GENRES + _world.normal(0, 0.3, len(_genres))
_tastes = _world.uniform(0, 2 * np.pi, (USERS, 1))
AFFINITY = 2.5 * np.cos(_tastes - _angles) + _world.normal(0, 0.4, len(_genres))  # [user, item]


def _names(prefix, numbers):
    return [f"{prefix}{number}" for number in numbers]


def item_table():
    items = range(len(_genres))
    return pd.DataFrame({"item": _names("i", items), "genre": _names("g", _genres)})


def day(task, number, rows=None):
    """The log of a day, counted from 1. Later days have a third of the first's rows by default."""
    users, items, first = SIZES[task]
    rows = rows or (first if number == 1 else first // 3)
    random = np.random.default_rng([TASKS.index(task), number])
    query = np.arange(rows) // (LIST if task == "ranking" else 1)
    user = random.integers(users, size=rows)[query]
    if task == "retrieval":
        chances = softmax(AFFINITY[user, :items], axis=1)
        item = random.multinomial(1, chances).argmax(axis=1)
    else:
        item = random.integers(items, size=rows)
    log = pd.DataFrame(
        {
            "time": 1_700_006_400 + 86400 * number + random.integers(86400, size=rows),
            "user": _names("u", user),
            "item": _names("i", item),
            "weight": random.uniform(0.5, 2, rows).round(2),
        }
    )
    if task != "retrieval":
        log["price"] = random.uniform(1, 9, rows).round(1)
        truth = AFFINITY[user, item] - 0.1 * log["price"]
        noisy = truth + random.normal(0, 1, rows)
        log["label"] = {
            "binary": (random.random(rows) < expit(truth)) * 1,
            "regression": (10 + noisy).round(2),
            "ranking": np.digitize(noisy, [0.5, 2]),
        }[task]
    if task == "ranking":
        log["query"] = _names(f"q{number}-", query)
    return log.sort_values("time", ignore_index=True)


def write_day(folder, task, number, rows=None):
    day(task, number, rows).to_csv(path := Path(folder) / f"day{number}.csv", index=False)
    return str(path)


def write_config(folder, task, table=False, time=False, weight=False):
    """Write the first day, any side table and a config of defaults. Returns the config's path."""
    folder, train = Path(folder), {}
    data = {"train": write_day(folder, task, 1)}
    fields = {"user": {"type": "categorical"}, "item": {"type": "categorical", "side": "item"}}
    if task == "retrieval":
        data |= {"implicit": True, "group": "user", "item": "item"}
    else:
        data["label"], fields["price"] = "label", {"type": "numeric", "side": "item"}
    if task == "regression":
        train["objective"] = "squared"
    if task == "ranking":
        data["group"], train["objective"] = "query", "lambda"
    if table:
        item_table().to_csv(folder / "items.csv", index=False)
        data["tables"] = {"items": {"path": str(folder / "items.csv"), "key": "item"}}
        fields["genre"] = {"type": "categorical", "table": "items"}
    if time:
        data["time"] = "time"
    if weight:
        data["weight"] = "weight"
    settings = {"workdir": str(folder / "runs"), "data": data, "fields": fields, "train": train}
    (path := folder / f"{task}.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    return str(path)


class Verdict(NamedTuple):
    """A metric of the model and of a baseline: a constant, or for retrieval, popularity."""

    metric: str  # its name in metrics.json
    value: float
    baseline: float
    gain: float  # the share of the baseline's loss that is gone; for retrieval, the share added


def judge(task, config, fresh, learned):
    """Measure the served model on the rows `fresh`, with none of the pipeline's own metrics."""
    if task == "retrieval":
        value = _list_ndcg(api.recommend(config, k=K), fresh)
        baseline = _list_ndcg(_most_popular(learned), fresh)
        return Verdict(f"ndcg@{K}", value, baseline, value / baseline - 1)
    rows = fresh if config.data.weight else fresh.assign(weight=1.0)
    scores = api.predict(config, fresh.drop(columns=["label", "weight"]))["score"].astype(float)
    both = scores, np.full(len(rows), learned["label"].mean())
    if task == "ranking":
        value, baseline = (_group_ndcg(rows.assign(score=s), config.data.group) for s in both)
        return Verdict(f"ndcg@{K}", value, baseline, (value - baseline) / (1 - baseline))
    name, loss = ("logloss", log_loss) if task == "binary" else ("rmse", root_mean_squared_error)
    value, baseline = (loss(rows["label"], s, sample_weight=rows["weight"]) for s in both)
    return Verdict(name, value, baseline, 1 - value / baseline)


def new_item_correlation(task, config):
    """How well the scores of items that only the side table has follow each user's taste."""
    users, items = np.indices((SIZES[task][0], NEW_ITEMS))
    items += ITEMS
    rows = pd.DataFrame({"user": _names("u", users.flat), "item": _names("i", items.flat)})
    scores = api.predict(config, rows.assign(price=5.0))["score"].to_numpy(float)
    both = scores.reshape(users.shape), AFFINITY[users, items]
    return np.corrcoef([(each - each.mean(axis=1, keepdims=True)).ravel() for each in both])[0, 1]


def _group_ndcg(rows, group):
    groups = [each for _, each in rows.groupby(group) if each["label"].any()]
    values = [ndcg_score([2 ** each["label"] - 1], [each["score"]], k=K) for each in groups]
    return np.average(values, weights=[each["weight"].mean() for each in groups])


def _most_popular(learned):
    """For each user, the items with the most users, less the user's own."""
    pairs = learned[["user", "item"]].drop_duplicates()
    popular = pairs["item"].value_counts().index
    lists = [
        (user, rank, item)
        for user, own in pairs.groupby("user")["item"]
        for rank, item in enumerate(popular[~popular.isin(own)][:K], 1)
    ]
    return pd.DataFrame(lists, columns=["user", "rank", "item"])


def _list_ndcg(lists, fresh):
    """The mean over the users who have both a list and fresh rows."""
    chosen = fresh.loc[fresh["user"].isin(lists["user"]), ["user", "item"]].drop_duplicates()
    hits = lists.merge(chosen)
    found = (1 / np.log2(hits["rank"] + 1)).groupby(hits["user"]).sum()
    counts = chosen.groupby("user").size().clip(upper=K)
    ideal = np.cumsum(1 / np.log2(np.arange(K) + 2))[counts - 1]
    return (found.reindex(counts.index, fill_value=0) / ideal).mean()
