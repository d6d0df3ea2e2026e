"""compare, tune and the report."""

import re
from pathlib import Path

import pytest
from helpers import categorical, make_config, run_dir, xor_log

from pipeline import api
from pipeline.config import load_config
from pipeline.errors import UserError


def test_compare_picks_by_validation_and_reports_values_as_text(tmp_path):
    log = xor_log().replace({"a": {0: "<script>alert(1)</script>", 1: "$x^$"}})
    config = make_config(tmp_path, log, categorical("a", "b"), train__epochs=6)
    table = api.compare(config, ["fm"])
    assert table["model"].tolist() == ["fm", "linear"]
    gap, half_width = map(float, table["test logloss minus fm's (95%)"][1].split(" ± "))
    assert gap == pytest.approx(table["test logloss"].diff()[1], abs=1e-4)
    assert gap > half_width > 0
    page = Path(f"{run_dir(config)}-fm/report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    for text in (page, Path(f"{run_dir(config)}-compare/report.html").read_text()):
        assert "<script" not in text
        assert set(re.findall(r'(?:src|href)="(\w+)', text)) == {"data"}
    with pytest.raises(UserError, match="Did you mean 'deepfm'"):
        api.compare(config, ["depfm"])


def test_tune_resumes_and_its_best_config_reproduces(ads, tmp_path, capsys):
    config = make_config(tmp_path, ads, train__learning_rate=1e-4)
    api.tune(config, trials=2)
    best = api.tune(config, trials=4)
    printed = capsys.readouterr().out
    assert re.findall(r"trial (\d) of", printed) == ["1", "2", "3", "4"]
    assert load_config(f"{run_dir(config)}-tune/best.yaml") == best
    losses = [float(value) for value in re.findall(r"of \d: logloss ([\d.]+)", printed)]
    assert api.train(best)["validation.logloss"].min() == pytest.approx(min(losses), abs=1e-4)
    assert min(losses) < losses[0]
