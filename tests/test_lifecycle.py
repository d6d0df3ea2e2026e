"""Which rows a model has learned, and features in combination."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from days import day_log, write_days
from helpers import categorical, change, make_config, records_dir, run_dir, trained_of
from sklearn.metrics import log_loss, mean_absolute_error, r2_score, root_mean_squared_error
from test_recommending import implicit, plays

from pipeline import api
from pipeline.errors import AlreadyLearned, UserError
from pipeline.features.records import Records
from pipeline.lifecycle import steps
from pipeline.model import checkpoints
from pipeline.model.primitives import Kernel
from pipeline.runtime import process
from pipeline.runtime.cluster import Cluster
from pipeline.training.building import build_trainer
from pipeline.training.trainers.base import Trainer

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_days()
    return api.load_config("ads.yaml")


def test_a_checkpoint_refuses_to_be_measured_on_rows_that_it_has_learned(config):
    reported = api.run(config)
    model, records = trained_of(config).model, Records(records_dir(config))
    model.learned = set()
    checkpoints.restore(trained_of(config).checkpoint, checkpoints.State(model))
    for split in ("train", "validation"):
        with pytest.raises(AlreadyLearned, match=f"has learned the {split} rows"):
            config.task.predict(model, records, split)
    assert config.task.measure(config.task.predict(model, records, "test")) == reported["test"]
    api.preprocess(other_fields := change(config, fields__site=None))
    with pytest.raises(AlreadyLearned, match="has learned the validation rows"):
        config.task.predict(model, Records(records_dir(other_fields)), "validation")


def test_a_file_is_not_evaluated_by_a_version_that_has_learned_it(config):
    api.run(config)
    api.update(config, "day2.csv")
    os.rename("day2.csv", "renamed.csv")
    for model, path in [
        (config, "day1.csv"),
        (config, "renamed.csv"),
        ("runs/ads/export/2", "day1.csv"),
    ]:
        with pytest.raises(AlreadyLearned, match=f"has learned .*{path}"):
            api.evaluate(model, path)
    scores = api.predict(config, day_log(2), version=1)["score"]
    found = api.evaluate(config, "renamed.csv", version=1)
    assert found["logloss"] == pytest.approx(log_loss(day_log(2)["click"], scores), abs=1e-6)
    with pytest.raises(AlreadyLearned, match=r"has learned .*day3\.csv"):
        api.update(change(config, update__reference="day3.csv"), "day3.csv")


@pytest.mark.parametrize("key", ["init_from", "continue_from"])
def test_a_model_starts_from_before_its_parent_learned_the_validation_rows(config, key):
    parent = api.run(config)
    still = {"learning_rate": 1e-9, "l2": 0.0, "linear_l2": 0.0, "epochs": 1, key: run_dir(config)}
    child = api.run(change(config, name="child", train=still))
    assert child["validation"]["logloss"] == pytest.approx(
        parent["validation"]["logloss"], abs=1e-6
    )


def test_export_never_trains_and_the_commands_apart_equal_a_run(tmp_path, monkeypatch):
    whole = implicit(tmp_path, plays(900))
    reported, apart = api.run(whole), change(whole, name="apart")
    with monkeypatch.context() as patch:
        patch.setattr(steps, "refit", lambda plan: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            api.train(apart)
    with pytest.raises(UserError, match="yet to learn its held-out rows"):
        api.export(apart)
    api.train(apart)
    monkeypatch.setattr(Trainer, "__init__", lambda *_: pytest.fail("it trained"))
    assert api.evaluate(apart) == reported
    api.export(apart)
    pd.testing.assert_frame_equal(api.recommend(apart), api.recommend(whole))


def test_als_keeps_its_dim_through_an_update_and_is_named_everywhere(tmp_path):
    api.run(config := implicit(tmp_path, plays(1500)))
    plays(250, 1).to_csv(tmp_path / "next.csv", index=False)
    api.update(config, str(tmp_path / "next.csv"))
    versions = api.status(config)["versions"]
    assert [each["settings"]["model"]["dim"] for each in versions] == [32, 32]
    texts = [
        Path(run_dir(config), n).read_text()
        for n in ("config.yaml", "export/2/assets.extra/README.md")
    ]
    assert "als objective, als" in texts[1]
    assert "adagrad" not in "".join([*texts, json.dumps(versions)])


def test_item_vectors_publish_only_a_model_that_is_not_served(tmp_path):
    api.preprocess(config := implicit(tmp_path, plays(900)))
    api.train(config)
    for name in ("first", "again"):
        assert api.export(config, tmp_path / f"{name}.parquet").endswith("/export/1")
        assert len(pd.read_parquet(tmp_path / f"{name}.parquet")) == 100
    assert os.listdir(f"{run_dir(config)}/export") == ["1"]


@pytest.mark.parametrize("optimizer", ["adam", "ftrl", "discrete"])
def test_a_runs_own_config_means_the_defaults_under_another_optimizer(config, optimizer):
    api.run(config)
    changes = [f"train.optimizer={optimizer}", "name=other"]
    assert api.load_config("runs/ads/config.yaml", changes) == api.load_config("ads.yaml", changes)
    assert api.run(api.load_config("runs/ads/config.yaml", changes))["test"]["auc"] > 0.7


def test_an_edit_of_a_runs_config_holds_and_a_copy_keeps_every_value(config):
    api.run(config)
    settings = yaml.safe_load((own := Path("runs/ads/config.yaml")).read_text())
    Path("copy.yaml").write_text(own.read_text())
    assert api.load_config("copy.yaml").train.batch_size == settings["train"]["batch_size"]
    with pytest.raises(UserError, match="adam cannot learn its L2 strengths"):
        api.load_config("copy.yaml", ["train.optimizer=adam"])
    settings["train"]["learning_rate"] = 0.01
    own.write_text(yaml.safe_dump(settings))
    assert api.load_config(own) == change(config, train__learning_rate=0.01)


CUSTOM = """
import tensorflow as tf
from pipeline.tasks.metrics import mean_loss
from pipeline.training.objectives.base import Objective

class Cubic(Objective):
    own_metric = "cubic"
    row_losses = staticmethod(lambda scores, labels: abs(scores - labels) ** 3)

    @classmethod
    def metrics(cls, config):
        return ["cubic", "rmse", "mae", "r2", mean_loss("bias", lambda s, y: s - y)]

    def loss(self, rows, targets):
        return tf.reduce_sum(targets["weight"] * abs(self.score(rows) - targets["label"]) ** 3)

class Unnamed(Objective):
    row_losses, loss = staticmethod(Cubic.row_losses), Cubic.loss

class Misnamed(Cubic):
    metrics = classmethod(lambda cls, config: ["cubic", "mape"])
"""


def test_a_custom_objectives_metrics_are_what_their_names_say(config):
    Path("custom_objectives.py").write_text(CUSTOM)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(".")
        with pytest.raises(UserError, match="'mape', which has no definition"):
            change(config, train__objective="custom_objectives:Misnamed")
        unnamed = change(config, train__objective="custom_objectives:Unnamed")
        assert list(unnamed.task.metrics) == ["mean_loss", "auc"]
        config = change(config, train__objective="custom_objectives:Cubic", data__test="day2.csv")
        results, labels = api.run(config), day_log(2)["click"]
        found, constant = results["test"], results["constant"]["test"]["mean_score"]
        assert constant == pytest.approx(day_log(1)["click"].mean(), abs=0.02)
        scores = api.predict(config, day_log(2))["score"]
    expected = {
        "cubic": (abs(scores - labels) ** 3).mean(),
        "rmse": root_mean_squared_error(labels, scores),
        "mae": mean_absolute_error(labels, scores),
        "r2": r2_score(labels, scores),
        "bias": (scores - labels).mean(),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("before", ["tf.keras.layers.Dense(1)", "pass"])
def test_softmax_leaves_tf_keras_as_it_is(tmp_path, before):
    config = implicit(tmp_path, plays(900), train={"objective": "softmax", "epochs": 1})
    program = f"""
import sys, tensorflow as tf
from pipeline import api
{before}
api.preprocess(config := {config.model_dump()!r})
api.train(config)
assert "tensorflow_recommenders" in sys.modules
assert tf.keras.version().startswith("3.")
"""
    environment = {k: v for k, v in os.environ.items() if k != "TF_USE_LEGACY_KERAS"}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    "train", [{}, {"optimizer": "adam", "table_l2": 1.0}, {"optimizer": "ftrl"}]
)
def test_the_memory_check_counts_every_array_that_grows_with_the_table(tmp_path, train, workers):
    fields = categorical("site") | {"ad": {"type": "categorical", "buckets": 100_003}}
    config = make_config(tmp_path, day_log(1), fields, train=train | {"threads": 2})
    api.preprocess(config)
    trainer = build_trainer(config, Records(records_dir(config)), cluster=Cluster(workers))
    table, seen, pending, allocated = trainer.model.table, set(), [trainer], 0
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            if isinstance(each, np.ndarray):
                allocated += each.nbytes * (each.shape[:1] == (len(table),))
            elif isinstance(each, list | tuple | dict):
                pending += each.values() if isinstance(each, dict) else each
            elif type(each).__module__.startswith("pipeline."):
                pending += getattr(each, "__dict__", {}).values()
    floats = config.trainer.floats_per_id(config, (1, 4), workers)
    assert 4 * floats * len(table) == pytest.approx(allocated, rel=0.05)


@pytest.mark.parametrize(
    ("group", "limits"),
    [
        ("0::/", {"memory.max": "1000"}),
        ("0::/pod/job", {"pod/memory.max": "1000", "pod/job/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "1000"}),
        ("4:memory:/not/mounted", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_the_memory_limit_is_that_of_either_version_of_cgroups(tmp_path, group, limits):
    written = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in (written | {"proc/self/cgroup": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert process.memory_limit(tmp_path) == 1000


def test_an_export_whose_batch_scoring_is_wrong_is_not_published(config, monkeypatch):
    api.preprocess(config := change(config, model__interaction="ffm"))
    api.train(config)
    forward = Kernel.forward

    def wrong_for_an_export(kernel, slots, table, dense, out):
        forward(kernel, slots, table, dense, out)
        out += len(dense) == 0  # there it gets only its own weights, of which FFM has none

    monkeypatch.setattr(Kernel, "forward", wrong_for_an_export)
    with pytest.raises(UserError, match="its batch scores differ"):
        api.export(config)
