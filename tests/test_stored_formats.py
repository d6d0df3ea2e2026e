"""A workdir opens whole after it is moved, with the raw logs gone."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import read_split
from scipy.special import expit

from pipeline import api
from pipeline.workflows.demo import ad_log

CONFIG = """
workdir: work
data: {train: train.csv, test: held.csv, label: click}
fields:
  user: {type: categorical, buckets: 50}
  site: {type: categorical, min_count: 2}
  hour: {type: numeric}
  topics: {type: multi, buckets: 20, side: item}
  price: {type: numeric, encoding: value, side: item}
model: {interaction: fmfm, dim: 2, init_scale: 0.3, deep: {layers: [4], batch_norm: true}}
train: {epochs: 2}
"""


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder, log = tmp_path_factory.mktemp("stored"), ad_log(700, users=20, ads=20)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        Path("stored.yaml").write_text(CONFIG)
        log[:600].to_csv("train.csv", index=False)
        (held := log[600:]).to_csv("held.csv", index=False)
        api.run(config := api.load_config("stored.yaml"))
        held.assign(score=api.predict(config, held)["score"]).to_csv("scored.csv", index=False)
    for name in ("train.csv", "held.csv"):
        (folder / name).unlink()
    return folder


@pytest.fixture
def config(stored, tmp_path, monkeypatch):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return api.load_config("stored.yaml")


def test_records_checkpoint_and_export_give_the_stored_scores(config):
    held, rows = pd.read_csv("scored.csv"), read_split(config, "test")
    np.testing.assert_allclose(api.predict(config, held)["score"], held["score"], atol=1e-5)
    logits = api.load_model(config)((rows["ids"], rows["values"]))[:, 0]
    np.testing.assert_allclose(expit(logits), held["score"], atol=1e-5)


def test_the_stored_run_exports_again_and_can_be_updated(config):
    held = pd.read_csv("scored.csv")
    api.export(config)
    np.testing.assert_allclose(api.predict(config, held, 2)["score"], held["score"], atol=1e-5)
    assert api.update(config, ["scored.csv"])["test"]["rows"] > 0
