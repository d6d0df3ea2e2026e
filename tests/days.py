"""Synthetic days of a log, and ways to see which of them a model knows."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from pipeline import api

CONFIG = """
workdir: runs
data: {train: day1.csv, label: click}
fields:
  site: {type: categorical}
  ad: {type: categorical}
model: {dim: 2}
train: {epochs: 2}
"""
DAYS = range(1, 10)


def day_log(day, rows=2000):
    """The same sites and ads every day, and five ads that run on this day alone."""
    random = np.random.default_rng(day)
    site, ad = random.integers(10, size=rows), random.integers(45, size=rows)
    chance = expit(1.5 * np.cos(site) + np.sin(7 * ad))
    ads = np.where(ad < 40, ad.astype(str), np.char.add(f"only-{day}-", ad.astype(str)))
    return pd.DataFrame({"site": site, "ad": ads, "click": (random.random(rows) < chance) * 1})


def write_days():
    Path("ads.yaml").write_text(CONFIG)
    for day in DAYS:
        day_log(day).to_csv(f"day{day}.csv", index=False)


def known_days(config, version=None):
    """By the export's scores: all ads that were never learned get one score."""
    rows = pd.DataFrame({"site": 0, "ad": ["stranger", *(f"only-{day}-41" for day in DAYS)]})
    stranger, *scores = api.predict(config, rows, version)["score"]
    return [day for day, score in zip(DAYS, scores, strict=True) if abs(score - stranger) > 1e-6]


def listed_days(config):
    """By the ledger: the files of the served version and its ancestors, repeats included."""
    status = api.status(config)
    versions = {each["version"]: each for each in status["versions"]}
    days, number = [], status["served"]
    while number:
        names = (Path(path).name for path in versions[number]["data"])
        days += [int(name[3]) for name in names if name.startswith("day")]
        number = versions[number]["parent"]
    return sorted(days)


def snapshot(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path): path.read_bytes() for path in paths if path.name != "contents.json"}


def stream_day(day, rows=3000):
    """Weekends have fewer rows and more clicks, tastes turn, and users and ads come and go."""
    random, weekend = np.random.default_rng([7, day]), day % 7 >= 5
    rows = int(rows * (0.5 if weekend else 1) * random.uniform(0.8, 1.25))
    user, ad = (
        random.integers(400, size=rows) + 200 * day,
        random.integers(50, size=rows) + 10 * day,
    )
    site, price = random.integers(12, size=rows), random.lognormal(3 + 0.02 * day, 0.5, rows)
    logit = -1.6 + 0.5 * weekend + np.sin(7 * ad) + np.cos(site + 0.15 * day) + 0.3 * np.sin(user)
    return pd.DataFrame(
        {
            "time": day * 86400 + np.sort(random.integers(86400, size=rows)),
            "date": f"day {day}",
            "user": user,
            "ad": ad,
            "site": site,
            "price": np.where(random.random(rows) < 0.1, np.nan, price.round(2)),
            "click": (random.random(rows) < expit(logit)) * 1,
        }
    )
