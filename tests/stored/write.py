"""Write a release's archive of workdirs with that release's own code.

    python tests/stored/write.py 0.2.0 FOLDER_WITH_ITS_SOURCE

A run NAME has the config NAME.yaml and the workdir runs/NAME. scores.json has the scores that each
of its versions gave to rows.csv. The archive of 0.2.0 is made from that of 0.1.0.
"""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

HERE = Path(__file__).resolve().parent
PROJECT = Path("/tmp/project")  # a workdir stores absolute paths

CLICKS = """
data: {train: day1.csv, label: click}
fields:
  site: {type: categorical}
  ad: {type: categorical}
model: {dim: 2}
train: {epochs: 2}
"""
HASHED = CLICKS.replace("ad: {", "ad: {buckets: 100003, ")
DEEP = """
data: {train: day1-rich.csv, label: click}
model:
  interaction: nfm
  options: {batch_norm: true}
  dim: 3
  linear: field_vector
  deep: {layers: [4], batch_norm: true}
train: {epochs: 4, optimizer: adam}
fields:
  site: {type: categorical, min_count: 2}
  ad: {type: categorical}
  hour: {type: numeric}
  price: {type: numeric, encoding: value, side: item}
  tags: {type: multi, side: item}
  words: {type: multi, weighted: true, pooling: sum, min_count: 2}
"""
NEW_FIELDS = """\
  knots: {type: numeric, column: price, interpolate: true}
  weekday: {type: time, column: time, part: weekday, zone: Europe/Berlin}
  site_hour: {type: cross, of: [site, hour], min_count: 2}
  picture: {type: vector, side: item}
"""
TRAINED = """
data: {train: day1-rich.csv, test: rows.csv, label: click}
fields:
  site: {type: categorical, min_count: 2}
  ad: {type: categorical, buckets: 500}
  hour: {type: numeric}
  tags: {type: multi, buckets: 20, side: item}
  price: {type: numeric, encoding: value, side: item}
model: {interaction: fmfm, dim: 2, init_scale: 0.3, deep: {layers: [4], batch_norm: true}}
train: {epochs: 2}
"""
IMPLICIT = """
data: {train: day1-plays.csv, implicit: true, group: user, item: song}
fields:
  user: {type: categorical}
  song: {type: categorical, side: item}
model: {dim: 4, init_scale: 0.1}
train: {epochs: 8, batch_size: 32, objective: OBJECTIVE}
"""
TABLE = """
data: {train: day1.csv, label: click, tables: {sites: {path: sites.csv, key: site}}}
fields:
  site: {type: categorical}
  ad: {type: categorical}
  topics: {type: multi, table: sites}
  visits: {type: numeric, table: sites}
model: {dim: 2}
train: {epochs: 2}
"""
RATINGS = """
data: {train: day1-rich.csv, label: rating}
fields:
  site: {type: categorical}
  ad: {type: categorical}
model: {dim: 2}
train: {epochs: 4, objective: squared}
"""
SCORES = {}


def write_logs():
    from days import DAYS, day_log

    def rich_log(day):
        log, random = day_log(day, 1000), np.random.default_rng([1, day])
        site, rows = log["site"], len(log)
        return log.assign(
            hour=log.index % 24,
            price=(site * 0.15).round(2).where(log.index % 11 > 0),
            tags=(log["ad"] + "|t" + site.astype(str)).where(log.index % 13 > 0),
            words=[f"w{n}:0.5|v{n % 3}:0.25" for n in random.zipf(2, rows)],
            time=1_700_000_000 + 86400 * day + 600 * log.index,
            picture=[str(each) for each in random.normal(size=(rows, 3)).round(1).tolist()],
            rating=(3 + np.cos(site) + log["click"] + random.normal(0, 0.3, rows)).round(1),
        )

    def plays(day):
        """Four tastes of twenty songs each, and a song for each that comes out on this day."""
        random = np.random.default_rng([2, day])
        user, song = random.integers(80, size=700), random.integers(21, size=700)
        songs = [
            f"song-{taste}-{number}" if number < 20 else f"new-{day}-{taste}"
            for taste, number in zip(user % 4, song, strict=True)
        ]
        return pd.DataFrame({"user": [f"user-{n}" for n in user], "song": songs}).drop_duplicates()

    for day in DAYS:
        day_log(day).to_csv(f"day{day}.csv", index=False)
    for day in (1, 2, 3):
        rich_log(day).to_csv(f"day{day}-rich.csv", index=False)
        plays(day).to_csv(f"day{day}-plays.csv", index=False)
    rows = rich_log(9)[:120].join(plays(9).reset_index(drop=True))
    rows.loc[:8, "ad"] = [f"only-{day}-41" for day in DAYS]
    rows.loc[9, ["site", "user"]] = 99, "stranger"
    rows.to_csv("rows.csv", index=False)
    sites = pd.DataFrame({"site": range(9), "visits": np.arange(9) ** 2})
    sites.assign(topics=[f"a{n % 2}|b{n % 3}" for n in range(9)]).to_csv("sites.csv", index=False)
    for path in Path().glob("*.csv"):  # whole seconds, which an archive keeps exactly
        os.utime(path, (int(time.time()) - 60,) * 2)


def configure(name, text):
    from pipeline import api

    Path(f"{name}.yaml").write_text(f"workdir: runs/{name}{text}")
    return api.load_config(f"{name}.yaml")


def score(name):
    from pipeline import api

    config, rows = api.load_config(f"{name}.yaml"), pd.read_csv("rows.csv")
    numbers = sorted(map(int, os.listdir(f"{config.workdir}/{config.name}/export")))
    SCORES[name] = {n: api.predict(config, rows, n)["score"].tolist() for n in numbers}


def run(name, text, *updates):
    from pipeline import api

    api.run(config := configure(name, text))
    for path in updates:
        api.update(config, [path])
    score(name)
    return config


@contextmanager
def undone(name):
    """Shows what the release goes on to make of a workdir, and then puts the workdir back."""
    shutil.copytree(f"runs/{name}", "kept", symlinks=True)
    yield
    shutil.rmtree(f"runs/{name}")
    os.rename("kept", f"runs/{name}")


def shared_runs(name, clicks, deep, roll_back):
    from pipeline import api

    roll_back(config := run(name, clicks, "day8.csv"))
    for day in (2, 3):
        api.update(config, [f"day{day}.csv"])
    score(name)
    run("deep", deep, "day2-rich.csv")
    api.preprocess(configure("preprocessed", clicks))
    api.preprocess(trained := configure("trained", TRAINED))
    api.train(trained)
    with undone("trained"):
        api.export(trained)
        score("trained")


def release_0_1_0():
    from pipeline.serving.server import route

    write_logs()
    shared_runs("hashed", HASHED, DEEP, lambda config: route(config, {"stable": 1, "canary": 1}))
    run("pairwise", IMPLICIT.replace("OBJECTIVE", "pairwise"))


def release_0_2_0():
    from pipeline import api
    from pipeline.errors import Interrupted
    from pipeline.training.loop import Loop

    with tarfile.open(HERE / "0.1.0.tar.xz") as archive:
        wanted = [m for m in archive if m.name.endswith(".csv") or "runs/hashed/" in m.name]
        archive.extractall(members=wanted, filter="data")
    api.update(configure("hashed", HASHED), ["day4.csv"])
    score("hashed")

    shared_runs("clicks", CLICKS, DEEP + NEW_FIELDS, api.rollback)
    command = [sys.executable, "-m", "pipeline", "init", "day1-plays.csv", "--implicit"]
    draft = subprocess.check_output(command, text=True).splitlines()
    run("als", "".join(f"\n{line}" for line in draft if not line.startswith("workdir:")) + "\n")
    run("softmax", IMPLICIT.replace("OBJECTIVE", "softmax"), "day2-plays.csv")
    run("table", TABLE, "day2.csv")
    run("discrete", CLICKS.replace("dim: 2", "dim: 8").replace("2}", "2, optimizer: discrete}"))
    run("gibbs", RATINGS)
    [summary] = Path("runs/gibbs").rglob("trained.json")
    assert "sampled" in json.loads(summary.read_text())

    def finish_and_interrupt(loop, finish=Loop._finish_epoch):
        finish(loop)
        if loop.progress.epoch == 2:
            signal.raise_signal(signal.SIGINT)

    stopped = configure("interrupted", CLICKS.replace("epochs: 2", "epochs: 5, threads: 1"))
    with patch.object(Loop, "_finish_epoch", finish_and_interrupt), suppress(Interrupted):
        api.run(stopped)
    with undone("interrupted"):
        api.train(stopped).to_csv("resumed-epochs.csv")
        api.run(stopped)
        score("interrupted")

    log, columns = pd.read_csv("day1-rich.csv"), ["site", "ad", "price", "tags"]
    model = api.XFMClassifier(dim=2, epochs=2).fit(log[columns], log["click"])
    Path("classifier.pickle").write_bytes(pickle.dumps(model))
    SCORES["classifier"] = {1: model.predict_proba(pd.read_csv("rows.csv")[columns])[:, 1].tolist()}


def pack(path):
    def without_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    for report in Path().rglob("report.html"):
        report.write_text("")
    with tarfile.open(path, "w:xz", preset=9) as archive:
        for name in sorted(os.listdir()):
            archive.add(name, filter=without_owner)


def main(release, source):
    write = {"0.1.0": release_0_1_0, "0.2.0": release_0_2_0}[release]
    os.environ["PYTHONPATH"] = source = os.path.abspath(source)
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # as in the commands
    sys.path[:0] = source, str(HERE.parent)
    import pipeline.api

    assert Path(pipeline.api.__file__).is_relative_to(source)
    PROJECT.mkdir()
    try:
        with chdir(PROJECT):
            write()
            Path("scores.json").write_text(json.dumps(SCORES))
            pack(HERE / f"{release}.tar.xz")
    finally:
        shutil.rmtree(PROJECT)


if __name__ == "__main__":
    main(*sys.argv[1:])
