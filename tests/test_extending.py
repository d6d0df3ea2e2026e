"""The manual's field kind, objective and optimizer, from outside the package to an export."""

import numpy as np
import pandas as pd
import pytest
from helpers import in_session, make_config, read_split, run_dir
from test_docs import ROOT, blocks

from pipeline import api


def test_parts_from_outside_reach_the_export(tmp_path, monkeypatch, no_report):
    (tmp_path / "parts.py").write_text(blocks(ROOT / "docs/extending.md", "python")[0])
    monkeypatch.syspath_prepend(tmp_path)
    random = np.random.default_rng(0)
    lengths, outliers = random.integers(1, 4, 4000), 50 * (random.random(4000) < 0.1)
    log = pd.DataFrame({"word": ["x" * n for n in lengths], "y": lengths + outliers})
    train = {"objective": "parts:Absolute", "optimizer": "parts:SignDescent", "epochs": 5}
    fields = {"word": {"type": "parts:Length", "longest": 3}}
    config = make_config(tmp_path, log, fields, "y", train=train)
    error = api.run(config)["test"]["mae"]
    of_outliers = 50 * (read_split(config, "test")["label"] > 50).mean()
    assert error == pytest.approx(of_outliers, abs=0.15)
    # Only the length counts, and the absolute loss finds the median whatever the outliers.
    words = np.array(["a", "bc", "def", "longest"], object)
    scores = in_session(f"{run_dir(config)}/export/1")({"word": words})["score"]
    np.testing.assert_allclose(scores, [1, 2, 3, 3], atol=0.15)
