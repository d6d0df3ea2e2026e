"""A workdir that release 0.1.0 itself wrote. Every later release has to open it whole."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from days import CONFIG, day_log, known_days, listed_days, snapshot, write_days
from helpers import change, read_split, trained_of
from scipy.special import expit

from pipeline import api
from pipeline.errors import UserError

RELEASE = "82a7c70"
ROOT = Path(__file__).parent.parent
# `ads` has had an update that was rolled back, and then two more. `deep` has only its first day.
PROGRAM = """
import os, pandas as pd, pipeline
from pipeline import api
from pipeline.serving.server import route
assert pipeline.__file__.startswith(os.environ["PYTHONPATH"])
ads, deep = api.load_config("ads.yaml"), api.load_config("deep.yaml")
api.run(deep)
api.run(ads)
api.update(ads, ["day8.csv"])
route(ads, {"stable": 1, "canary": 1})
api.update(ads, ["day2.csv"])
api.update(ads, ["day3.csv"])
rows = pd.read_csv("day4.csv")
scores = {str(number): api.predict(ads, rows, number)["score"] for number in (1, 2, 3, 4)}
scores["deep"] = api.predict(deep, pd.read_csv("rich.csv"))["score"]
pd.DataFrame(scores).to_parquet("scores.parquet")
"""
DEEP = """
workdir: deep-runs
data: {train: day1-rich.csv, test: rich.csv, label: click}
fields:
  site: {type: categorical, min_count: 2}
  ad: {type: categorical}
  hour: {type: numeric}
  price: {type: numeric, encoding: value, side: item}
  tags: {type: multi, side: item}
model:
  interaction: nfm
  options: {batch_norm: true}
  dim: 3
  linear: field_vector
  deep: {layers: [4], batch_norm: true}
train: {epochs: 2, optimizer: adam}
"""

pytestmark = [
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="it checks out an earlier commit"),
    pytest.mark.usefixtures("no_report"),
]


def rich_log(day):
    log = day_log(day)
    tags = log["ad"] + "|t" + log["site"].astype(str)
    return log.assign(hour=log.index % 24, price=log["site"] * 1.5, tags=tags)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    source, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("written")
    archive = subprocess.check_output(
        ["git", "archive", RELEASE, "pipeline", "fm_layers"], cwd=ROOT
    )
    subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_days()
        Path("ads.yaml").write_text(CONFIG.replace("ad: {", "ad: {buckets: 100003, "))
        Path("deep.yaml").write_text(DEEP)
        for name, day in (("day1-rich", 1), ("day2-rich", 2), ("rich", 4)):
            rich_log(day).to_csv(f"{name}.csv", index=False)
        environment = os.environ | {"PYTHONPATH": str(source)}
        subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
    return folder


@pytest.fixture
def config(written, tmp_path, monkeypatch):
    shutil.copytree(written, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return api.load_config("ads.yaml")


def assert_scores(config, column, version=None, rows=None):
    found = api.predict(config, day_log(4) if rows is None else rows, version)["score"]
    np.testing.assert_allclose(found, pd.read_parquet("scores.parquet")[column], atol=1e-6)


def test_reading_gives_the_same_scores_and_writes_nothing(config):
    before = snapshot(".")
    assert_scores(config, "4")
    for number in (1, 2, 3):
        assert_scores(config, str(number), number)
    versions = api.status(config)["versions"]
    assert [each["state"] for each in versions] == ["replaced", "rolled back", "replaced", "served"]
    assert [each["parent"] for each in versions] == [None, 1, 1, 3]
    assert api.evaluate(config, "day4.csv")["auc"] > 0.7
    assert snapshot(".") == before


def test_run_changes_nothing_and_update_continues(written, config, monkeypatch):
    monkeypatch.chdir(shutil.copytree(written, f"{written}-kept") and written)
    try:
        before, metrics = (
            snapshot("runs/ads"),
            json.loads(Path("runs/ads/metrics.json").read_text()),
        )
        assert api.run(config) == api.update(config, ["day[123].csv"]) == metrics
        assert before.items() <= snapshot("runs/ads").items()
        with pytest.raises(UserError, match="rolled back"):
            api.update(config, ["day8.csv"])
        api.update(config, ["day3.csv", "day4.csv"])
        assert known_days(config) == listed_days(config) == [1, 2, 3, 4]
        assert (api.rollback(config), api.rollback(config), api.rollback(config)) == (4, 3, 1)
        assert_scores(config, "1")
    finally:
        shutil.rmtree(written)
        os.rename(f"{written}-kept", written)


def test_touched_and_moved_it_keeps_its_updates(config):
    for day in (1, 2, 3):
        Path(f"day{day}.csv").touch()
    for paths in (None, ["day3.csv"]):
        api.update(config, paths) if paths else api.run(config)
        assert api.status(config)["served"] == 4
    day_log(5).to_csv("day2.csv", mode="a", header=False, index=False)
    with pytest.raises(UserError, match="copied since and may hold the same rows"):
        api.update(config, ["day2.csv"])
    with pytest.raises(UserError, match="scores: the labels disagree"):
        day_log(6).eval("click = 1 - click").to_csv("inverted.csv", index=False)
        api.update(config, ["inverted.csv"])
    api.export(config)
    assert_scores(config, "4", 5)


def test_a_log_that_grows_after_the_upgrade_is_learned_from_its_new_lines(config):
    api.run(config)
    day_log(5).to_csv("day3.csv", mode="a", header=False, index=False)
    assert api.update(config, ["day3.csv"])["before_update"]["rows"] == 2000


def test_a_copy_with_new_times_takes_no_unlearned_file_for_learned(config):
    day_log(5).to_csv("day3.csv", index=False)
    for path in Path("runs").rglob("*"):
        os.utime(path)
    with pytest.raises(UserError, match="copied since"):
        api.update(config, ["day3.csv"])
    api.update(config, ["day3.csv"], force=True)
    assert known_days(config) == [1, 2, 3, 5]


def test_a_restart_moves_a_run_to_keys_of_its_own(config):
    api.update(config, ["day4.csv"])
    assert trained_of(config).schema.version == 1
    api.run(config, restart=True)
    assert trained_of(config).schema.key_sets
    api.update(config, ["day2.csv"])
    assert known_days(config) == [1, 2]
    assert_scores(config, "4", 4)


def test_it_opens_after_its_user_deleted_old_checkpoints(config):
    served = json.loads(Path("runs/ads/model.json").read_text())["id"]
    for folder in Path("runs/ads/checkpoints").iterdir():
        if folder.name != served:
            shutil.rmtree(folder)
    api.run(config)
    with pytest.raises(UserError, match="2 daily updates"):
        api.run(change(config, train__seed=1))
    api.update(config, ["day4.csv"])
    assert known_days(config) == [1, 2, 3, 4]


def test_every_kind_of_field_and_weight_keeps_its_meaning(config):
    deep, rows = api.load_config("deep.yaml"), rich_log(4)
    api.run(deep)
    assert api.status(deep)["served"] == 1
    api.export(deep)
    assert_scores(deep, "deep", 2, rows)
    encoded = read_split(deep, "test")
    logits = api.load_model(deep)((encoded["ids"], encoded["values"]))[:, 0]
    np.testing.assert_allclose(expit(logits), pd.read_parquet("scores.parquet")["deep"], atol=1e-5)
    found = api.update(deep, ["day2-rich.csv"])
    assert found["test"]["auc"] > 0.65
