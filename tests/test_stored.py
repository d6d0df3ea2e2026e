"""Workdirs that earlier releases wrote (see stored/write.py). Every later one opens them whole.

Each is unpacked away from the folder that it was written in. Only the public interface is used.
"""

import json
import os
import pickle
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from days import day_log, known_days, listed_days, snapshot
from scipy.special import expit
from typer.testing import CliRunner

from pipeline import api
from pipeline.api import UserError
from pipeline.cli import app

pytestmark = pytest.mark.usefixtures("no_report")

RELEASES = ["0.1.0", "0.2.0"]
# The state and the parent of each version.
ONE = [("served", None)]
TWO = [("replaced", None), ("served", 1)]
FOUR = [("replaced", None), ("rolled back", 1), ("replaced", 1), ("served", 3)]
PUBLISHED = {
    ("0.1.0", "hashed"): FOUR,
    ("0.1.0", "deep"): TWO,
    ("0.1.0", "pairwise"): ONE,
    ("0.2.0", "clicks"): FOUR,
    ("0.2.0", "hashed"): [*FOUR[:3], ("replaced", 3), ("served", 4)],  # begun by 0.1.0
    ("0.2.0", "deep"): TWO,
    ("0.2.0", "als"): ONE,
    ("0.2.0", "softmax"): TWO,
    ("0.2.0", "table"): TWO,
    ("0.2.0", "gibbs"): ONE,
    ("0.2.0", "discrete"): ONE,
}
PLAYED_DAYS = {("0.1.0", "pairwise"): [1], ("0.2.0", "als"): [1], ("0.2.0", "softmax"): [1, 2]}


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """A function that unpacks the logs and one run's workdir, and returns that run's config."""
    monkeypatch.chdir(tmp_path)

    def unpack(release, name):
        with tarfile.open(Path(__file__).parent / "stored" / f"{release}.tar.xz") as archive:
            wanted = (m for m in archive if "/" not in m.name or m.name.split("/")[1] == name)
            archive.extractall(members=wanted, filter="data")
        return api.load_config(f"{name}.yaml")

    return unpack


def run_folder(config):
    return Path(config.workdir, config.name)


def stored_scores(name, version):
    return json.loads(Path("scores.json").read_text())[name][str(version)]


def assert_scores(config, expected, version=None, atol=1e-5):
    found = api.predict(config, pd.read_csv("rows.csv"), version)["score"]
    np.testing.assert_allclose(found, expected, atol=atol, equal_nan=False)


def plays(days):
    return pd.concat(pd.read_csv(f"day{day}-plays.csv") for day in days)


def assert_recommends_only_unseen(config, log):
    """Asked for the whole catalogue, each user gets all the songs that they have not had."""
    lists = api.recommend(config, log[["user"]].drop_duplicates(), k=200)
    unseen = {user: set(log["song"]) - set(songs) for user, songs in log.groupby("user")["song"]}
    assert {user: set(songs) for user, songs in lists.groupby("user")["song"]} == unseen


def states(config):
    return [(each["state"], each["parent"]) for each in api.status(config)["versions"]]


def model_files(config):
    return snapshot(run_folder(config) / "export") | snapshot(run_folder(config) / "checkpoints")


def delete_logs():
    for path in Path().glob("day*.csv"):
        path.unlink()


def read_records(config, split="*"):
    """The ids and values in WORKDIR/records, read as docs/data.md describes."""
    paths = sorted(map(str, Path(config.workdir, "records").glob(f"{split}-*.tfrecord")))
    ids, values = [], []
    for record in tf.data.TFRecordDataset(paths).as_numpy_iterator():
        features = tf.train.Example.FromString(record).features.feature
        block = {name: features[name].bytes_list.value[0] for name in features}
        ids.append(np.frombuffer(block["ids"], "<i4").reshape(len(block["label"]) // 4, -1))
        given = np.frombuffer(block["values"], "<f4") if "values" in block else np.float32(1)
        values.append(np.resize(given, ids[-1].shape))
    return np.concatenate(ids), np.concatenate(values)


@pytest.mark.parametrize(("release", "name"), PUBLISHED)
def test_versions_keep_their_states_and_scores_and_an_export_stands_alone(unpack, release, name):
    config, expected = unpack(release, name), PUBLISHED[release, name]
    models, everything = model_files(config), snapshot(".")
    for number in range(1, len(expected) + 1):
        assert_scores(config, stored_scores(name, number), number)
    assert states(config) == expected
    assert models.items() <= model_files(config).items()
    if release != "0.1.0" and name != "hashed":  # any command converts what 0.1.0 wrote
        assert snapshot(".") == everything

    served = len(expected)
    alone = shutil.copytree(run_folder(config) / f"export/{served}", f"models/{name}/{served}")
    shutil.rmtree("runs")
    for path in (f"{name}.yaml", "sites.csv"):
        os.remove(path)
    delete_logs()
    assert_scores(alone, stored_scores(name, served))


@pytest.mark.parametrize(("release", "name"), PUBLISHED)
def test_run_publishes_nothing_and_a_new_export_gives_the_same_scores(unpack, release, name):
    config, expected = unpack(release, name), PUBLISHED[release, name]
    models, folder = model_files(config), run_folder(config)
    metrics = json.loads((folder / "metrics.json").read_text())
    # 0.1.0 kept seen items in its lists. Leaving them out, as is now the default, is a new version.
    overrides = ["export.exclude_seen=false"] if name == "pairwise" else []
    for path in (f"{name}.yaml", folder / "config.yaml"):
        assert api.run(api.load_config(path, overrides)) == metrics
        assert states(config) == expected
    log = plays(PLAYED_DAYS[release, name]) if config.data.implicit else None
    delete_logs()
    assert Path(api.export(config)).name == str(len(expected) + 1)
    assert_scores(config, stored_scores(name, len(expected)))
    if log is not None:
        assert_recommends_only_unseen(config, log)
    assert models.items() <= model_files(config).items()


@pytest.mark.parametrize(("release", "name"), [("0.1.0", "hashed"), ("0.2.0", "clicks")])
def test_evaluate_and_load_model_agree_and_change_nothing(unpack, release, name):
    config = unpack(release, name)
    models, everything = model_files(config), snapshot(".")
    printed = CliRunner().invoke(app, ["status", f"{name}.yaml", "--json"])
    assert json.loads(printed.stdout)["served"] == 4
    assert listed_days(config) == [1, 2, 3]
    assert api.evaluate(config, "day4.csv")["auc"] > 0.7
    # The records are those of the last update, in another order.
    logits = api.load_model(config)(read_records(config))[:, 0]
    served = api.predict(config, pd.read_csv("day3.csv"))["score"]
    np.testing.assert_allclose(np.sort(expit(logits)), np.sort(served), atol=1e-5)
    assert models.items() <= model_files(config).items()
    if release != "0.1.0":
        assert snapshot(".") == everything


@pytest.mark.parametrize(
    ("release", "name", "days"),
    [
        ("0.1.0", "hashed", [1, 2, 3]),
        ("0.2.0", "clicks", [1, 2, 3]),
        ("0.2.0", "hashed", [1, 2, 3, 4]),
    ],
)
def test_update_rollback_and_prune_continue_the_history(unpack, monkeypatch, release, name, days):
    config, expected = unpack(release, name), PUBLISHED[release, name]
    metrics = json.loads((run_folder(config) / "metrics.json").read_text())
    assert api.update(config, ["day[123].csv"]) == metrics
    with pytest.raises(UserError, match="rolled back"):
        api.update(config, ["day8.csv"])
    assert states(config) == expected

    api.update(config, ["day3.csv", "day5.csv"])
    assert known_days(config) == listed_days(config) == [*days, 5]

    monkeypatch.setattr("time.sleep", lambda _: None)  # a rollback gives a server time to load
    for number in [*range(len(expected), 2, -1), 1]:  # version 2 was rolled back before
        assert api.rollback(config) == number
    assert_scores(config, stored_scores(name, 1))

    assert api.rollback(config, to=4) == 4
    gone = api.prune(config, keep=1)
    assert {2, 3} <= set(gone)
    assert [n for n, (state, _) in enumerate(states(config), 1) if state == "pruned"] == gone
    assert not any((run_folder(config) / f"export/{number}").exists() for number in gone)
    assert_scores(config, stored_scores(name, 4))


@pytest.mark.parametrize("release", RELEASES)
def test_an_update_continues_every_field_kind_and_the_tower(unpack, release):
    config = unpack(release, "deep")
    for day in (1, 2):  # learned files may be deleted
        os.remove(f"day{day}-rich.csv")
    metrics = api.update(config, ["day3-rich.csv"])
    assert listed_days(config) == [1, 2, 3]
    assert metrics["before_update"]["auc"] > 0.65
    assert metrics["test"]["auc"] > 0.65


@pytest.mark.parametrize(
    ("name", "log", "days"),
    [("table", "day3.csv", [1, 2, 3]), ("gibbs", "day2-rich.csv", [1, 2])],
)
def test_an_update_continues_other_models(unpack, name, log, days):
    config = unpack("0.2.0", name)
    api.update(config, [log])
    assert known_days(config) == listed_days(config) == days


@pytest.mark.parametrize(("release", "name"), [("0.1.0", "pairwise"), ("0.2.0", "softmax")])
def test_an_update_adds_to_the_catalogue_and_the_seen_items(unpack, release, name):
    days = [*PLAYED_DAYS[release, name], 3]
    api.update(config := unpack(release, name), ["day3-plays.csv"])
    assert listed_days(config) == days
    assert_recommends_only_unseen(config, plays(days))


def test_als_keeps_its_dim_on_a_smaller_day(unpack):
    config = unpack("0.2.0", "als")
    pd.read_csv("day2-plays.csv")[:150].to_csv("day2-plays.csv", index=False)
    api.update(config, ["day2-plays.csv"])
    assert [each["settings"]["model"]["dim"] for each in api.status(config)["versions"]] == [16, 16]
    assert listed_days(config) == [1, 2]
    assert_recommends_only_unseen(config, plays([1, 2]))


@pytest.mark.parametrize("release", RELEASES)
def test_a_run_that_was_only_trained_exports_without_its_logs(unpack, release):
    config, expected = unpack(release, "trained"), stored_scores("trained", 1)
    delete_logs()
    status = api.status(config)
    assert (status["served"], [each["state"] for each in status["trainings"]]) == (
        None,
        ["trained"],
    )
    logits = api.load_model(config)(read_records(config, "test"))[:, 0]
    np.testing.assert_allclose(expit(logits), expected, atol=1e-5)
    api.export(config)
    assert states(config) == ONE
    assert_scores(config, expected)


@pytest.mark.parametrize("release", RELEASES)
def test_records_train_without_their_logs(unpack, release):
    config = unpack(release, "preprocessed")
    delete_logs()
    assert len(api.train(config)) == 2
    assert api.evaluate(config)["test"]["auc"] > 0.7
    api.export(config)
    assert known_days(config) == [1]


def test_an_interrupted_training_resumes(unpack):
    config = unpack("0.2.0", "interrupted")
    assert [each["state"] for each in api.status(config)["trainings"]] == ["unfinished"]
    epochs, expected = api.train(config), pd.read_csv("resumed-epochs.csv")
    # Epochs that were trained again would have taken other times.
    np.testing.assert_allclose(epochs["seconds"].iloc[:2], expected["seconds"][:2])
    np.testing.assert_allclose(epochs["loss"], expected["loss"], atol=1e-4)
    api.export(config)
    assert_scores(config, stored_scores("interrupted", 1), atol=1e-4)


def test_a_pickled_classifier_scores_and_exports(unpack):
    unpack("0.2.0", "clicks")
    model = pickle.loads(Path("classifier.pickle").read_bytes())
    expected = stored_scores("classifier", 1)
    rows = pd.read_csv("rows.csv")[model.feature_names_in_]
    np.testing.assert_allclose(model.predict_proba(rows)[:, 1], expected, atol=1e-5)
    model.export("models/classifier/1")
    assert_scores("models/classifier/1", expected)


# Release 0.1.0 hashed its ids, and kept no ledger and no record of what its files held.


def test_a_restart_moves_a_hashed_run_to_keys_of_its_own(unpack):
    config = unpack("0.1.0", "hashed")
    keys = run_folder(config) / "keys.arrow"
    api.update(config, ["day4.csv"])
    assert not keys.exists()
    api.run(config, restart=True)
    assert keys.exists()
    api.update(config, ["day2.csv"])
    assert known_days(config) == listed_days(config) == [1, 2]
    assert_scores(config, stored_scores("hashed", 4), 4)


def test_touched_logs_are_not_learned_twice(unpack):
    config = unpack("0.1.0", "hashed")
    for day in (1, 2, 3):
        Path(f"day{day}.csv").touch()
    api.run(config)
    with suppress(UserError):  # skipped or refused
        api.update(config, ["day3.csv"])
    day_log(5).to_csv("day2.csv", mode="a", header=False, index=False)
    with pytest.raises(UserError, match=r"day2\.csv.*--force"):
        api.update(config, ["day2.csv"])
    assert states(config) == FOUR
    assert_scores(config, stored_scores("hashed", 4))


def test_the_first_update_after_the_upgrade_is_checked(unpack):
    config = unpack("0.1.0", "hashed")
    day_log(6).eval("click = 1 - click").to_csv("inverted.csv", index=False)
    with pytest.raises(UserError, match="scores: the labels disagree"):
        api.update(config, ["inverted.csv"])
    assert states(config) == FOUR
    api.export(config)
    assert_scores(config, stored_scores("hashed", 4), 5)


def test_a_log_that_grows_after_the_upgrade_is_learned_from_its_new_lines(unpack):
    api.run(config := unpack("0.1.0", "hashed"))
    day_log(5, rows=1500).to_csv("day3.csv", mode="a", header=False, index=False)
    assert api.update(config, ["day3.csv"])["before_update"]["rows"] == 1500


def test_a_copy_with_new_times_takes_no_unlearned_file_for_learned(unpack):
    config = unpack("0.1.0", "hashed")
    day_log(5).to_csv("day3.csv", index=False)
    for path in Path("runs").rglob("*"):
        os.utime(path)
    with pytest.raises(UserError, match=r"day3\.csv.*--force"):
        api.update(config, ["day3.csv"])
    api.update(config, ["day3.csv"], force=True)
    assert known_days(config) == [1, 2, 3, 5]


def test_a_workdir_opens_after_its_user_deleted_old_checkpoints(unpack):
    config = unpack("0.1.0", "hashed")
    served = json.loads((run_folder(config) / "model.json").read_text())["id"]
    for folder in (run_folder(config) / "checkpoints").iterdir():
        if folder.name != served:
            shutil.rmtree(folder)
    api.run(config)
    with pytest.raises(UserError, match="2 daily updates"):
        api.run(api.load_config("hashed.yaml", ["train.seed=1"]))
    api.update(config, ["day4.csv"])
    assert known_days(config) == [1, 2, 3, 4]
