"""A workdir that format version 1 wrote, of a synthetic log. Never write it again: it stands for
what users have stored."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import read_split
from scipy.special import expit

from pipeline import api


@pytest.fixture
def config(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.gz"), tmp_path, filter="data")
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
