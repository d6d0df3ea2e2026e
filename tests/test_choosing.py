"""compare, tune and the report."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import categorical, make_config, run_dir, xor_log
from sklearn.metrics import log_loss

from pipeline import api
from pipeline.config import load_config
from pipeline.errors import UserError


def test_compare_puts_the_better_model_first_and_reports_values_as_text(tmp_path):
    log = xor_log().replace({"a": {0: "<script>alert(1)</script>", 1: "$x^$"}})
    config = make_config(tmp_path, log, categorical("a", "b"), train__epochs=6)
    table = api.compare(config, ["fm"])
    assert table["model"].tolist() == ["fm", "linear"]
    gap, half_width = map(float, table["test logloss minus fm's (95%)"][1].split(" ± "))
    assert gap == pytest.approx(table["test logloss"].diff()[1], abs=1e-4)
    assert table["test logloss"].tolist() == pytest.approx([0, np.log(2)], abs=0.02)
    assert 0 < half_width < 0.02
    page = Path(f"{run_dir(config)}-fm/report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    for text in (page, Path(f"{run_dir(config)}-compare/report.html").read_text()):
        assert "<script" not in text
        assert set(re.findall(r'(?:src|href)="(\w+)', text)) == {"data"}
    with pytest.raises(UserError, match="Did you mean 'deepfm'"):
        api.compare(config, ["depfm"])


def parity_log(rows, seed):
    """No field or pair of fields tells anything. The three together do, for 9 rows in 10."""
    random = np.random.default_rng(seed)
    a, b, c = random.integers(2, size=(3, rows))
    return pd.DataFrame({"a": a, "b": b, "c": c, "click": a ^ b ^ c ^ (random.random(rows) < 0.1)})


def test_tune_beats_the_defaults_resumes_and_its_best_config_reproduces(
    tmp_path, capsys, no_report
):
    config = make_config(tmp_path, parity_log(4000, 0), categorical(*"abc"), model={}, train={})
    api.tune(config, trials=2)
    best = api.tune(config, trials=4)
    assert api.tune(config, trials=4) == best
    printed = capsys.readouterr().out
    assert re.findall(r"trial (\d) of", printed) == ["1", "2", "3", "4"]
    assert load_config(f"{run_dir(config)}-tune/best.yaml") == best
    losses = [float(value) for value in re.findall(r"of \d: logloss ([\d.]+)", printed)]
    assert api.run(best)["validation"]["logloss"] == pytest.approx(min(losses), abs=1e-4)

    api.preprocess(config)
    assert api.train(config)["validation.logloss"].min() > np.log(2) - 0.01
    fresh = parity_log(5000, 1)
    truth = log_loss(fresh["click"], 0.1 + 0.8 * (fresh["a"] ^ fresh["b"] ^ fresh["c"]))
    assert log_loss(fresh["click"], api.predict(best, fresh)["score"]) < truth + 0.01
