"""`xfm demo`: a synthetic ad log in which clicks depend on interactions between fields."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline.runtime import files

TOPICS = ["cars", "fashion", "finance", "food", "games", "music", "sport", "travel"]
CONFIG = """\
workdir: runs
data:
  train: ads.csv
  label: click
  key: request
  tables:
    users: {path: users.csv, key: user}
fields:
  user:   {type: categorical}
  likes:  {type: categorical, table: users}
  site:   {type: categorical}
  device: {type: categorical}
  hour:   {type: time, column: time, part: hour}
  ad:     {type: categorical, side: item}
  topics: {type: multi, separator: "|", side: item}
  price:  {type: numeric, side: item}
model:
  interaction: fm
"""


def ad_log(rows: int, seed: int = 0, users: int = 1000, ads: int = 300) -> pd.DataFrame:
    """Generate impressions. Every seed draws from the same users and ads."""
    return _log_and_users(rows, seed, users, ads)[0]


def _log_and_users(rows: int, seed: int, users: int = 1000, ads: int = 300) -> list[pd.DataFrame]:
    """Generate the log and the side table of users.

    Users and sites prefer some topics, each topic has a peak hour, and phone users are sensitive to
    price.
    """
    world, random = np.random.default_rng(0), np.random.default_rng([1, seed])
    sites = [f"{topic}-{kind}.example" for topic in TOPICS for kind in ("news", "blog", "shop")]
    ad_topics = np.array([world.choice(len(TOPICS), 2, replace=False) for _ in range(ads)])
    ad_topics[::3, 1] = ad_topics[::3, 0]  # a third of the ads have one topic
    prices, appeal = world.lognormal(3, 0.9, ads).round(2), world.normal(0, 0.4, ads)
    tastes = world.normal(0, 1.3, (users, len(TOPICS)))
    peak_hours = world.integers(24, size=len(TOPICS))

    user, ad = (random.random((2, rows)) ** 2 * [[users], [ads]]).astype(int)
    site, hour = random.integers(len(sites), size=rows), random.integers(24, size=rows)
    device = random.choice(["phone", "desktop", "tablet"], rows, p=[0.55, 0.35, 0.1])
    topics = ad_topics[ad]
    logit = -2.4 + appeal[ad] + tastes[user[:, None], topics].mean(axis=1)
    logit += 1.5 * (topics == site[:, None] // 3).any(axis=1)
    logit += 0.7 * np.cos((hour[:, None] - peak_hours[topics]) * np.pi / 12).mean(axis=1)
    logit += np.where(device == "phone", -0.6, 0.3) * (np.log(prices[ad]) - 3)
    names = np.array(
        ["|".join(TOPICS[topic] for topic in dict.fromkeys(pair)) for pair in ad_topics]
    )
    log = pd.DataFrame(
        {
            "request": [f"r{seed}-{row}" for row in range(rows)],
            "user": np.char.add("user-", user.astype(str)),
            "site": np.array(sites)[site],
            "device": device,
            "hour": hour,
            "ad": np.char.add("ad-", ad.astype(str)),
            "topics": names[ad],
            "price": np.where(random.random(rows) < 0.03, np.nan, prices[ad]),
            "click": (random.random(rows) < 1 / (1 + np.exp(-logit))).astype(int),
        }
    )
    likes = {
        "user": [f"user-{user}" for user in range(users)],
        "likes": np.take(TOPICS, tastes.argmax(1)),
    }
    return [log, pd.DataFrame(likes)]


def _day_csv(rows: int, number: int) -> str:
    """Return one day's log as CSV, with a timestamp in place of the hour."""
    log = ad_log(rows, number)
    seconds = (24 * number + log["hour"]) * 3600 + log.index % 3600
    log["hour"] = pd.Timestamp("2025-03-03") + pd.to_timedelta(seconds, "s")
    return str(log.rename(columns={"hour": "time"}).to_csv(index=False))


def write_demo(folder: Path, rows: int = 300_000) -> Path:
    """Write the logs and the config, keeping files that exist. Return the config's path."""
    config = re.sub(r"runs|\w+\.csv", lambda name: f"{folder}/{name[0]}", CONFIG)
    contents = {
        "ads.csv": lambda: _day_csv(rows, 0),
        "next-day.csv": lambda: _day_csv(rows // 5, 1),
        "users.csv": lambda: _log_and_users(1, 0)[1].to_csv(index=False),
        "demo.yaml": lambda: config,
    }
    for name, make in contents.items():
        if not (folder / name).exists():
            files.write_bytes(str(folder / name), make().encode())
    return folder / "demo.yaml"
