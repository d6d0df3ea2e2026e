"""Ordinary accidents of a daily loop. Each must end with the right model served."""

import gzip
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from days import CONFIG, day_log, known_days, listed_days, snapshot, write_days
from helpers import change, trained_of
from sklearn.metrics import log_loss, roc_auc_score
from typer.testing import CliRunner

from pipeline import api
from pipeline.cli import app
from pipeline.errors import UserError
from pipeline.lifecycle import commands
from pipeline.preprocess import stage
from pipeline.runs import pointer
from pipeline.runs.layout import RunFolder
from pipeline.runs.server_files import read_models_config
from pipeline.runtime import files
from pipeline.serving import writing
from pipeline.training import loop
from pipeline.training.optimizers import base

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("accidents"))
        write_days()
        api.run(config := api.load_config("ads.yaml"))
        api.update(config, ["day2.csv"])
    return folder


@pytest.fixture
def config(original, tmp_path, monkeypatch):
    """A copy, in another folder and with new times, of a run that has had one update."""
    shutil.copytree(original, tmp_path, dirs_exist_ok=True, copy_function=shutil.copy)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pointer, "SEEN_AFTER_SECONDS", 0)
    return api.load_config("ads.yaml")


def assert_served(config, version, days):
    assert api.status(config)["served"] == max(loaded(config).versions) == version
    assert known_days(config) == listed_days(config) == days


def loaded(config):
    return read_models_config(RunFolder.of(config))


def xfm(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False)


def test_a_touched_copied_or_rotated_first_day_leaves_the_update_served(config, original):
    expected = json.loads(Path("runs/ads/metrics.json").read_text())
    for accident in (Path.touch, Path.unlink):
        accident(Path("day1.csv"))
        assert api.run(config) == api.evaluate(config) == expected
        assert_served(config, 2, [1, 2])
    for name in ("models.config", "compose.yaml"):
        text = Path("runs/ads/serving", name).read_text()
        assert f"{os.getcwd()}/runs/ads/export" in text
        assert str(original) not in text
    api.update(config, ["day3.csv"])
    assert_served(config, 3, [1, 2, 3])


@pytest.mark.parametrize(
    "change",
    ["data.test=day5.csv", "data.test=day2.csv", "data.train=day2.csv", "train.learning_rate=0.01"],
)
def test_a_run_that_would_discard_updates_is_refused(config, change):
    with pytest.raises(UserError, match=r"--restart.*--set name=\.\.\."):
        api.run(api.load_config("ads.yaml", [change]))
    assert_served(config, 2, [1, 2])


def test_a_restart_replaces_the_updates_and_can_be_rolled_back(config):
    assert xfm("run", "ads.yaml", "--restart", "--set", "data.train=day5.csv").exit_code == 0
    assert_served(config, 3, [5])
    assert api.rollback(config) == 2
    assert_served(config, 2, [1, 2])


def test_an_experiment_is_never_the_base_of_an_update(config):
    experiment = change(config, data__train="day5.csv", train__learning_rate=0.01)
    api.preprocess(experiment)
    api.train(experiment)
    assert api.evaluate(experiment) == json.loads(Path("runs/ads/metrics.json").read_text())
    with pytest.raises(UserError, match="--restart"):
        api.export(experiment)
    api.update(config, ["day3.csv"])
    assert_served(config, 3, [1, 2, 3])
    assert [each["state"] for each in api.status(config)["trainings"]] == ["trained"]


def test_a_retry_does_not_bring_back_what_was_rolled_back(config):
    assert xfm("rollback", "ads.yaml").exit_code == 0
    assert_served(config, 1, [1])
    with pytest.raises(UserError, match="version 2, which was rolled back"):
        api.update(config, ["day2.csv"])
    api.run(config)
    assert_served(config, 1, [1])
    api.update(config, ["day[123].csv"])
    assert_served(config, 3, [1, 3])
    api.update(config, ["day2.csv"], force=True)
    assert_served(config, 4, [1, 2, 3])
    assert (api.rollback(config), api.rollback(config)) == (3, 1)
    with pytest.raises(UserError, match="version 1 is the first"):
        api.rollback(config)


def test_a_day_that_was_turned_away_stays_out_until_it_is_given_alone(config):
    api.update(config, ["day3.csv", "day4.csv"])
    api.rollback(config)
    Path("day4.csv").unlink()
    with pytest.raises(UserError, match="which was rolled back"):
        api.update(config, ["day[1-4].csv"])
    api.update(config, ["day[1-5].csv"], force=True)
    assert_served(config, 4, [1, 2, 5])


def test_correcting_one_file_of_an_update_brings_back_the_others(config):
    api.update(config, ["day3.csv", "day4.csv"])
    api.rollback(config)
    day_log(4)[:1500].to_csv("day4.csv", index=False)
    api.update(config, ["day[1-4].csv"])
    assert_served(config, 4, [1, 2, 3, 4])


def test_a_growing_log_gets_past_its_broken_day_under_any_name(config):
    appending = {"mode": "a", "header": False, "index": False}
    day_log(3).eval("click = 1 - click").to_csv("day2.csv", **appending)
    with pytest.raises(UserError, match="withheld"):
        api.update(config, ["day2.csv"])
    day_log(4).to_csv("day2.csv", **appending)
    os.rename("day2.csv", "rotated.csv")
    api.update(config, ["rotated.csv"])
    assert known_days(config) == [1, 2, 4]


@pytest.mark.parametrize(("lost", "advice"), [("checkpoints", "--restart"), ("ledger", "backup")])
def test_a_deleted_folder_is_named_and_nothing_is_published(config, lost, advice):
    shutil.rmtree(f"runs/ads/{lost}")
    with pytest.raises(UserError, match=advice):
        api.run(config)
    assert max(loaded(config).versions) == 2


def test_promoting_one_label_leaves_the_newest_version_served(config):
    api.update(config, ["day3.csv"])
    commands.route(config, {"canary": 2})
    with pytest.raises(UserError, match="there already"):
        commands.route(config, {"canary": 2})
    assert loaded(config).labels == {"stable": 1, "canary": 2}
    assert_served(config, 3, [1, 2, 3])


def test_a_retrained_model_that_was_rolled_back_stays_so(config):
    api.rollback(config)
    api.run(worse := change(config, data__train="day5.csv"))
    api.rollback(config)
    with pytest.raises(UserError, match="version 3, which was rolled back"):
        api.run(worse)
    assert_served(config, 1, [1])


def test_no_day_is_learned_twice(config, capsys):
    api.update(change(config, train__epochs=1), ["day3.csv"])
    api.run(config)
    assert_served(config, 3, [1, 2, 3])
    Path("day2.csv.1.gz").write_bytes(gzip.compress(Path("day2.csv").read_bytes()))
    shutil.copy("day4.csv", "copy.csv")
    found = api.update(config, ["day2.csv.1.gz", "day3.csv", "day4.csv", "copy.csv"])
    assert found["before_update"]["rows"] == 2000
    assert "day3.csv: already learned by version 3" in capsys.readouterr().out
    assert_served(config, 4, [1, 2, 3, 4])
    day_log(4).sort_values("ad").to_parquet("day4.parquet")
    for paths in (["day[1-4].csv"], ["day4.parquet"]):
        before = snapshot("runs/ads")
        assert api.update(config, paths) == found
        assert snapshot("runs/ads") == before


def test_only_the_new_lines_of_a_grown_file_are_learned(config):
    for day in (3, 4):
        day_log(day, 1500).to_csv("day2.csv", mode="a", header=False, index=False)
        assert api.update(config, ["day2.csv"])["before_update"]["rows"] == 1500
    assert known_days(config) == [1, 2, 3, 4]


CHANGES = {
    "corrected": lambda log: log.assign(click=log["click"] | (log.index % 100 == 0)),
    "cut": lambda log: log[300:],
    "sorted": lambda log: log[10:].sort_values(["ad", "site"]),
    "joined": lambda log: pd.concat([day_log(3), log]),
}


@pytest.mark.parametrize(
    ("kind", "path", "new", "corrected"),
    [
        ("corrected", "day2.csv", 0, (day_log(2)["click"][::100] == 0).sum()),
        ("cut", "new.csv", 0, 0),
        ("sorted", "day2.csv", 0, 0),
        ("joined", "new.csv", 2000, 0),
    ],
)
def test_of_a_changed_copy_only_the_changes_are_learned(config, kind, path, new, corrected):
    CHANGES[kind](day_log(2)).to_csv(path, index=False)
    api.update(config, [path])
    later = [each["intake"] for each in api.status(config)["versions"][2:]]
    expected = [(new, corrected)] if new or corrected else []
    assert [(each["new"], each["corrected"]) for each in later] == expected


def test_new_files_that_overlap_each_other_are_learned_once(config):
    CHANGES["corrected"](day_log(3))[1000:].to_csv("day3b.csv", index=False)
    api.update(config, ["day3.csv", "day3b.csv"])
    intake = api.status(config)["versions"][-1]["intake"]
    late = (day_log(3)["click"][1000::100] == 0).sum()
    assert (intake["new"], intake["corrected"], intake["repeated"]) == (2000, late, 1000 - late)


def test_one_name_can_hold_a_new_day_each_night(config):
    shutil.copy("day3.csv", "day2.csv")
    api.update(config, ["day2.csv"])
    assert known_days(config) == [1, 2, 3]


def test_a_file_rewritten_with_its_size_and_time_is_noticed_and_others_are_not_read(
    config, monkeypatch
):
    config = change(config, name="fresh")
    before, stamp = api.preprocess(config), os.stat("day1.csv")
    with monkeypatch.context() as patch:
        patch.setattr(files, "open_stream", lambda path: pytest.fail(f"{path} was read"))
        assert api.preprocess(config) == before
    day_log(1).eval("click = 1 - click").to_csv("day1.csv", index=False)
    os.utime("day1.csv", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert os.stat("day1.csv").st_size == stamp.st_size
    shares = (
        report["splits"]["train"]["label_mean"] for report in (before, api.preprocess(config))
    )
    assert sum(shares) == pytest.approx(1)


def test_a_file_that_is_still_being_written_is_refused(config, monkeypatch):
    write_records = stage.write_records

    def while_it_grows(*arguments):
        day_log(4).to_csv("day3.csv", mode="a", header=False, index=False)
        return write_records(*arguments)

    monkeypatch.setattr(stage, "write_records", while_it_grows)
    with pytest.raises(UserError, match="changed while it was being read"):
        api.update(config, ["day3.csv"])


def test_a_prefix_digest_is_the_digest_of_that_prefix(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "READ_BYTES", 7)
    data, sizes = np.random.default_rng(0).bytes(100), [0, 6, 7, 8, 50, 100]
    (tmp_path / "all.gz").write_bytes(gzip.compress(data))
    digests = list(files.prefix_digests(str(tmp_path / "all.gz"), sizes))
    assert len({digest for _, digest in digests}) == len(sizes)
    for size, found in zip(sizes, digests, strict=True):
        (tmp_path / "part").write_bytes(data[:size])
        assert [found] == list(files.prefix_digests(str(tmp_path / "part"), [np.inf]))


def test_one_route_rolls_back_and_a_label_moves_only_once_the_server_has_seen_its_version(
    config, monkeypatch
):
    for _ in range(2):
        api.export(config)
    commands.route(config, {"stable": 4, "canary": 4})
    assert loaded(config)[:2] == ({3, 4}, {"stable": 4, "canary": 4})
    seen = []
    monkeypatch.setattr(pointer, "SEEN_AFTER_SECONDS", 12)
    monkeypatch.setattr(pointer.time, "sleep", lambda wait: seen.append((wait, loaded(config))))
    assert xfm("route", "ads.yaml", "--stable", "1", "--canary", "1").exit_code == 0
    [(wait, meanwhile)] = seen
    assert wait > 10
    assert meanwhile[:2] == ({1, 3, 4}, {"stable": 4, "canary": 4})
    assert loaded(config)[:2] == ({1}, {"stable": 1, "canary": 1})
    assert_served(config, 1, [1])
    with pytest.raises(UserError, match="no version 9"):
        commands.route(config, {"stable": 9})


def test_a_number_is_never_used_twice(config):
    shutil.rmtree(api.export(config))
    with pytest.raises(UserError, match="is gone"):
        known_days(config)
    assert api.export(config).endswith("/4")
    assert_served(config, 4, [1, 2])


def test_a_roll_back_during_a_training_holds(config, monkeypatch):
    verify = writing.verify
    with monkeypatch.context() as patch:
        patch.setattr(writing, "verify", lambda *a: (api.rollback(config), verify(*a)))
        with pytest.raises(UserError, match="rolled back to version 1 while"):
            api.update(config, ["day3.csv"])
    assert_served(config, 1, [1])
    api.update(config, ["day3.csv"])
    assert_served(config, 3, [1, 3])


def test_configs_that_share_a_workdir_keep_their_records_and_models(config):
    other = change(config, name="other", data__train="day5.csv")
    third = change(other, name="third", fields__site=None)
    for each in (other, third):
        api.preprocess(each)
    assert len(api.train(other)) == len(api.train(third)) == 2
    Path("team").mkdir()
    Path("team/ads.yaml").write_text(CONFIG.replace("day1", "day6"))
    for command in (api.run, api.status, known_days):
        with pytest.raises(UserError, match=r"is the run of .*ads.yaml.*--set name="):
            command(api.load_config("team/ads.yaml"))
    assert_served(config, 2, [1, 2])
    os.replace("ads.yaml", "team/ads.yaml")  # the config has only moved
    assert_served(api.load_config("team/ads.yaml"), 2, [1, 2])


def test_prune_spares_what_is_served_labelled_or_shared(config):
    api.preprocess(sharing := change(config, name="sharing"))
    api.train(sharing)
    for day in (3, 4):
        api.update(config, [f"day{day}.csv"])
    commands.route(config, {"stable": 2, "canary": 3})
    assert api.prune(config, keep=1) == [1]
    assert len(api.train(sharing)) == 2
    assert api.prune(config, keep=0) == [4]
    assert sorted(os.listdir("runs/ads/export")) == ["2", "3"]
    assert len(os.listdir("runs/ads/checkpoints")) == 2
    assert len(list(Path("runs/records.d").glob("*/manifest.json"))) == 3
    states = [
        (each["state"], each["bytes"]["export"] > 0) for each in api.status(config)["versions"]
    ]
    assert states == [("pruned", False), ("replaced", True), ("served", True), ("pruned", False)]
    api.update(config, ["day[1235].csv"])
    assert_served(config, 5, [1, 2, 3, 5])
    with pytest.raises(UserError, match="no version 1"):
        api.rollback(config, to=1)


def test_evaluate_on_a_file_equals_scikit_learn_and_changes_nothing(config):
    before, log = snapshot("runs"), day_log(3)
    log.to_json("day3.jsonl", orient="records", lines=True)
    for version in (1, 2):
        words = ("--data", "day3.jsonl", "--version", str(version), "--output", "found.json")
        printed = xfm("evaluate", "ads.yaml", *words).stdout
        found, scores = json.loads(printed), api.predict(config, log, version)["score"]
        assert found == json.loads(Path("found.json").read_text())
        assert found["rows"] == len(log)
        assert found["auc"] == pytest.approx(roc_auc_score(log["click"], scores), abs=1e-4)
        assert found["logloss"] == pytest.approx(log_loss(log["click"], scores), abs=1e-5)
    assert snapshot("runs") == before
    assert api.update(config, ["day3.csv"])["before_update"] == pytest.approx(found, abs=1e-4)


def test_status_shows_each_version(config):
    first, second = json.loads(xfm("status", "ads.yaml", "--json").stdout)["versions"]
    assert (second["parent"], second["rows"], second["state"]) == (1, 2000, "served")
    assert first["metrics"]["test"]["auc"] > 0.7
    size = sum(
        path.stat().st_size for path in Path("runs/ads/export/1").rglob("*") if path.is_file()
    )
    assert first["bytes"]["export"] == size
    assert xfm("status", "ads.yaml").stdout.splitlines()[2].split()[:4] == [
        "2",
        "served",
        "1",
        "day2.csv",
    ]


def test_settings_are_stored_as_used_and_a_checkpoint_resumes_under_them(config, monkeypatch):
    whole, cut = (change(config, name=name, model__interaction="afm") for name in ("whole", "cut"))
    api.train(whole)
    stored = yaml.safe_load(Path("runs/whole/config.yaml").read_text())
    assert stored["model"]["options"] == {"attention": 16, "dropout": 0}
    used = {key: stored["train"][key] for key in ("learning_rate", "l2", "table_l2", "batch_size")}
    assert used == {"learning_rate": 0.4, "l2": 0, "table_l2": 0, "batch_size": 32}
    assert stored["train"]["learned_penalties"] == ["weights", "factors"]
    api.train(api.load_config("runs/whole/config.yaml"))
    assert len(os.listdir("runs/whole/checkpoints")) == 1

    with monkeypatch.context() as patch:
        patch.setattr(loop.Loop, "_stale_epochs", lambda self: 1 // (1 - self.progress.epoch) - 2)
        patch.setattr(loop, "BETWEEN_EPOCHS_SECONDS", 0)
        with pytest.raises(ZeroDivisionError):
            api.train(cut)
    monkeypatch.setattr(base, "SMALL_BATCHES", (256, 256))  # as a later release might
    api.train(cut)
    np.testing.assert_equal(
        trained_of(cut).model.table.factors, trained_of(whole).model.table.factors
    )
