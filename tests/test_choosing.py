"""init, compare, tune and the report."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import categorical, make_config, run_dir, xor_log

from pipeline import api
from pipeline.config import load_config
from pipeline.errors import UserError
from pipeline.workflows.init import draft_config


def drafted(path, label):
    path.with_name("draft.yaml").write_text(draft_config(str(path), label))
    return load_config(path.with_name("draft.yaml"))


@pytest.mark.parametrize("extension", ["csv", "parquet", "jsonl"])
def test_init_infers_types_and_leaves_out_useless_columns(ads, tmp_path, extension):
    random, odd = np.random.default_rng(0), 'odd: "#name\u2028(€)'
    log = ads.assign(
        views=random.lognormal(3, 1, 4000).astype(int),
        user_id=random.integers(500, size=4000),
        same=1,
    )
    log = log.assign(
        when=pd.date_range("2024-01-01", periods=4000, freq="min").astype(str),
        **{odd: ads["device"], "no": ads["site"]},
    )
    path, listed = tmp_path / f"log.{extension}", log.assign(topics=log["topics"].str.split("|"))
    {
        "csv": lambda: log.to_csv(path, index=False, sep=";", decimal=","),
        "parquet": lambda: listed.to_parquet(path),
        "jsonl": lambda: listed.to_json(path, orient="records", lines=True),
    }[extension]()
    config = drafted(path, "CLICK")
    types = dict.fromkeys(
        ["user", "site", "device", "hour", "ad", "user_id", "odd_name", "no"], "categorical"
    )
    assert {name: field.type for name, field in config.fields.items()} == types | {
        "topics": "multi",
        "price": "numeric",
        "views": "numeric",
    }
    assert (config.data.key, config.data.label, config.fields["odd_name"].column) == (
        "request",
        "click",
        odd,
    )


def test_init_with_no_header_and_with_ratings(ads, tmp_path):
    ads[["site", "hour"]].to_csv(tmp_path / "log.tsv", sep="\t", index=False, header=False)
    config = drafted(tmp_path / "log.tsv", "1")
    assert (config.data.columns, config.train.objective) == (["c0", "label"], "squared")
    ads.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(UserError, match="Did you mean 'click'"):
        drafted(tmp_path / "log.csv", "clik")
    with pytest.raises(UserError, match="holds text"):
        drafted(tmp_path / "log.csv", "site")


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


def test_init_leaves_out_columns_that_give_the_label_away(ads, tmp_path):
    random, click = np.random.default_rng(0), ads["click"]
    leaks = {
        "landed": click.map({0: "", 1: "yes"}),
        "seconds": click * random.exponential(30, 4000),
        "margin": click - random.random(4000),
    }
    ads.assign(hint=click + random.normal(0, 0.3, 4000), **leaks).to_csv(tmp_path / "log.csv")
    fields = drafted(tmp_path / "log.csv", "click").fields
    assert {"hint", "user", "price"} <= set(fields)
    assert not set(leaks) & set(fields)


def test_init_knows_iso_times_and_amounts_by_name(ads, tmp_path):
    hours = pd.date_range("2024-01-01", periods=100, freq="h").strftime("%Y-%m-%dT%H:%M:%SZ")
    even = np.arange(4000) % 100
    ads.assign(start=hours[even], age=even, shop=even).to_csv(tmp_path / "log.csv")
    fields = drafted(tmp_path / "log.csv", "click").fields
    assert (fields["age"].type, fields["shop"].type) == ("numeric", "categorical")
    assert "start" not in fields
