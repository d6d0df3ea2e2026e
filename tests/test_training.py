import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import (
    categorical,
    change,
    make_config,
    read_split,
    records_dir,
    run_dir,
    trained_of,
    xor_log,
)
from sklearn.metrics import log_loss
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fm_layers
from pipeline import api
from pipeline.errors import Diverged, Interrupted, UserError
from pipeline.features.records import Records
from pipeline.runtime import files
from pipeline.runtime.cluster import Cluster
from pipeline.training import updates, windows
from pipeline.training.building import build_trainer

DEEP = {"layers": [8], "dropout": 0.2, "batch_norm": True}


@pytest.fixture(scope="module")
def base(ads, tmp_path_factory):
    config = make_config(tmp_path_factory.mktemp("training"), ads)
    api.preprocess(config)
    return config


@pytest.fixture
def config(base, request):
    return change(base, name="".join(filter(str.isalnum, request.node.name)))


def trainer_of(config):
    api.preprocess(config)
    records = Records(records_dir(config))
    return build_trainer(config, records)


def one_step(trainer, rows):
    batch = trainer.objective.batch(rows, np.arange(len(rows["label"])), (0,))
    return trainer.stepper.run(lambda _: batch, [0], seed=0)


def numbers(config):
    model = trained_of(config).model
    return [model.table.weights, model.table.factors, model.dense]


@pytest.mark.parametrize(
    ("interaction", "dim"),
    [("fwfm", 21), ("fm", 16), ("nfm", 5), ("ffm", 4), ("afm", 3), ("hofm", 2), ("fvfm", 3)],
)
def test_a_step_is_one_update_from_the_summed_gradient_and_touches_no_other_row(
    config, monkeypatch, interaction, dim
):
    monkeypatch.setattr(updates, "WARMUP_STEPS", 1)
    trainer = trainer_of(
        change(
            config,
            model={"interaction": interaction, "dim": dim, "init_scale": 0.1},
            train__l2=0.1,
            train__table_l2=5,
            train__learning_rate=0.2,
            train__batch_size=64,
        )
    )
    model, rows = trainer.model, {name: part[:50] for name, part in read_split(config).items()}
    trainer.updater.start(np.arange(len(model.table.live), dtype="int32"))
    reference, before = model.to_keras(), model.table.factors.copy()
    with tf.GradientTape() as tape:
        logits = reference((rows["ids"], rows["values"]))[:, 0]
        loss = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(rows["label"], logits))
    gradient = tf.convert_to_tensor(tape.gradient(loss, reference.factor_table.table)).numpy()
    counts = np.bincount(rows["ids"][rows["values"] != 0], minlength=len(before))
    assert one_step(trainer, rows) == pytest.approx(float(loss), rel=1e-5)
    step = 0.2 / np.sqrt(1 + (gradient**2).mean(1, keepdims=True))
    waited = (counts > 0) / np.ceil(trainer.records.rows("train") / 64)
    expected = (before - step * gradient) / (1 + step * (0.1 * counts + 5 * waited)[:, None])
    np.testing.assert_allclose(model.table.factors, expected, atol=1e-6)
    assert counts.max() > 1
    assert (model.table.factors[counts == 0] == before[counts == 0]).all()


def test_a_row_past_float32s_integers_trains_alone(tmp_path):
    fields = {"a": {"type": "categorical", "buckets": 2**24 + 10}, "b": {"type": "categorical"}}
    trainer = trainer_of(make_config(tmp_path, xor_log(), fields, model__interaction="none"))
    one_step(trainer, {"ids": np.array([[16_777_217, 0]], "int32"), "label": np.ones(1)})
    assert np.flatnonzero(trainer.model.table.weights).tolist() == [0, 16_777_217]


def test_weight_three_is_three_copies(config):
    rows = {name: part[:10] for name, part in read_split(config).items()}
    weighted, copied = trainer_of(config), trainer_of(config)
    loss = one_step(weighted, rows | {"weight": np.array([3.0] + [1] * 9)})
    picks = [0, 0, *range(10)]
    assert one_step(copied, {name: part[picks] for name, part in rows.items()}) == pytest.approx(
        loss
    )
    np.testing.assert_allclose(weighted.model.table.factors, copied.model.table.factors, atol=1e-8)
    np.testing.assert_allclose(weighted.model.table.weights, copied.model.table.weights, atol=1e-8)


def test_ftrl_at_batch_size_one_is_the_published_update(config):
    rule = {"alpha": 0.1, "beta": 1.0, "l1": 0.01, "l2": 0.5}
    trainer = trainer_of(
        change(
            config,
            train__optimizer="ftrl",
            train__batch_size=1,
            train__ftrl={"weights": rule, "factors": rule},
            model__init_scale=0.1,
        )
    )
    model, rows = trainer.model, {name: part[:150] for name, part in read_split(config).items()}
    trainer.updater.start(np.arange(len(model.table.live), dtype="int32"))
    offset = model.view(model.head.calibration)[1]
    start = np.pad(
        np.hstack([model.table.weights, model.table.factors]).astype(float), [(0, 1), (0, 0)]
    )  # then w0
    z, q = -start * (0.5 + 1 / 0.1) - np.sign(start) * 0.01, np.zeros_like(start)

    def solve():
        return np.where(
            abs(z) <= 0.01, 0, -(z - np.sign(z) * 0.01) / (0.5 + (1 + np.sqrt(q)) / 0.1)
        )

    for ids, x, y in zip(rows["ids"], rows["values"], 2 * rows["label"] - 1, strict=True):
        ids, x, t = ids[x != 0], x[x != 0], solve()
        e = t[ids, 1:] * x[:, None]
        score = offset + t[-1, 0] + t[ids, 0] @ x + np.triu(e @ e.T, 1).sum()
        u = np.zeros_like(t)
        u[-1, 0], u[ids, 0], u[ids, 1:] = 1, x, x[:, None] * (e.sum(0) - e)
        u *= -y / (1 + np.exp(y * score))
        z += u - t * (np.sqrt(q + u**2) - np.sqrt(q)) / 0.1
        q += u**2
    trainer.stepper.run(
        lambda step: trainer.objective.batch(rows, np.array([step]), (0,)), range(150), seed=0
    )
    np.testing.assert_allclose(
        np.hstack([model.table.weights, model.table.factors]), solve()[:-1], atol=1e-5
    )


@pytest.mark.parametrize("optimizer", ["adagrad", "adam", "ftrl", "sketched_ftrl", "discrete"])
def test_every_optimizer_learns_xor_with_its_defaults(tmp_path, optimizer):
    dim = 2 if optimizer == "discrete" else None
    config = make_config(
        tmp_path, xor_log(), categorical("a", "b"), train={"optimizer": optimizer}, model__dim=dim
    )
    api.preprocess(config)
    history = api.train(config)
    assert history["validation.logloss"].min() < 0.04


def test_one_seed_gives_one_result(config):
    runs = [
        change(config, name=f"seed{i}", train__seed=seed, model__deep=DEEP, train__threads=3)
        for i, seed in enumerate([1, 1, 2])
    ]
    for run in runs:
        api.train(run)
    np.testing.assert_equal(numbers(runs[0]), numbers(runs[1]))
    assert not np.array_equal(numbers(runs[0])[1], numbers(runs[2])[1])


@pytest.mark.parametrize("changes", [{"train__table_l2": 1}, {"train__optimizer": "ftrl"}])
def test_the_shards_change_nothing(config, changes):
    sharded, whole = (trainer_of(change(config, train__threads=5, **changes)) for _ in range(2))
    for part in (whole.stepper, *whole.stepper.runners):
        part.partitions = 1
    assert list(sharded.epoch(0, 0)) == list(whole.epoch(0, 0))
    np.testing.assert_allclose(sharded.model.table.factors, whole.model.table.factors, atol=1e-7)


def test_a_subclass_with_its_own_equation_inherits_no_primitives():
    class Doubled(fm_layers.FM):
        def score(self, embeddings, training=False):
            return 2 * super().score(embeddings)

    assert fm_layers.Head([0, 1], 2, fm_layers.FM()).primitives
    assert fm_layers.Head([0, 1], 2, Doubled()).primitives is None


def test_the_average_is_of_the_epochs_models_and_leaves_training_alone(config):
    plain, averaged = (trainer_of(change(config, train__average=weight)) for weight in (0, 0.4))
    expected = 0
    for epoch, past in enumerate([0, 1 / 3, 0.4]):
        assert list(plain.epoch(epoch, 0)) == list(averaged.epoch(epoch, 0))
        expected = past * expected + (1 - past) * plain.model.table.factors
        np.testing.assert_allclose(averaged.model.table.factors, expected, atol=1e-6)


def test_robust_fm_at_radius_zero_is_fm(config):
    config = change(config, train__learn_validation=False)
    robust = change(
        config, name="robust", train__robust={"linear_radius": 0, "pair_radius": 0}, train__epochs=1
    )
    for run in (robust, plain := change(config, train__epochs=1)):
        api.train(run)
    np.testing.assert_allclose(numbers(robust)[1], numbers(plain)[1], atol=1e-6)


def test_the_best_epoch_is_kept_and_logged(config):
    config = change(config, model__dim=32, train={"l2": 0, "learning_rate": 0.4, "patience": 2})
    history = api.train(config)["validation.logloss"]
    assert len(history) == history.idxmin() + 2 < 20
    assert api.evaluate(config)["validation"]["logloss"] == pytest.approx(history.min())
    events = EventAccumulator(str(next(Path(run_dir(config), "tensorboard").iterdir()))).Reload()
    np.testing.assert_allclose(
        [event.value for event in events.Scalars("validation/logloss")], history, rtol=1e-6
    )


def clicks(rows, rate_logit):
    random = np.random.default_rng(0)
    a, b = random.integers(20, size=(2, rows))
    chance = 1 / (1 + np.exp(-rate_logit - (a - 9.5) / 8))
    return pd.DataFrame({"a": a, "b": b, "click": (random.random(rows) < chance) * 1}), chance


def test_a_log_sorted_by_label_trains_as_well_as_a_shuffled_one(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BLOCKS", 32)
    (log, chance), losses = clicks(120_000, -1), []
    log[:10_000].to_csv(tmp_path / "held.csv", index=False)
    for name, rows in {"mixed": log[10_000:], "sorted": log[10_000:].sort_values("click")}.items():
        config = make_config(
            tmp_path / name,
            rows,
            categorical("a", "b"),
            data__validation=str(tmp_path / "held.csv"),
        )
        api.preprocess(config)
        losses.append(api.train(config)["validation.logloss"].min())
    assert losses[1] < losses[0] + 0.002
    assert losses[0] < log_loss(log["click"][:10_000], chance[:10_000]) + 0.002


def test_sampled_negatives_are_served_at_the_true_rate(tmp_path):
    log, chance = clicks(100_000, -4.15)
    config = make_config(tmp_path, log, categorical("a", "b"), data__keep_negatives=0.1, train={})
    found = api.run(config)
    assert chance.mean() == pytest.approx(0.02, abs=0.001)
    assert Records(records_dir(config)).report["splits"]["train"]["positive_share"] > 0.15
    assert api.predict(config, log)["score"].mean() == pytest.approx(chance.mean(), rel=0.1)
    assert found["test"]["mean_score"] == pytest.approx(chance.mean(), rel=0.1)


def test_extreme_values_and_huge_labels_train_finitely(tmp_path):
    counts = np.resize([0, -1, 31835, 1e30, 1e300, np.inf, -np.inf, np.nan], 2000)
    log = pd.DataFrame(
        {
            "a": counts,
            "b": counts,
            "tags": np.where(np.isnan(counts), "", "x:2|y"),
            "click": 1e6 + 1e5 * (counts > 1),
        }
    )
    fields = {
        "a": {"type": "numeric"},
        "b": {"type": "numeric", "encoding": "value"},
        "tags": {"type": "multi", "weighted": True},
    }
    leaks = {"data__allow_leaks": ["a", "b"]}
    config = make_config(tmp_path, log, fields, train={"objective": "squared"}, **leaks)
    assert api.run(config)["test"]["rmse"] < 100
    assert api.predict(config, log)["score"].between(1e6, 1.1e6).all()


def test_divergence_stops_the_run_and_exports_nothing(config):
    with pytest.raises(Diverged, match=r"train\.learning_rate"):
        api.run(change(config, train__learning_rate=1e6))
    assert not Path(run_dir(config), "export").exists()


def test_one_class_and_a_table_too_large_are_refused(ads, tmp_path):
    with pytest.raises(UserError, match="nothing to learn"):
        api.run(make_config(tmp_path, ads.assign(click=0)))
    with pytest.raises(UserError, match=r"the table needs 16\.\d* TB"):
        api.run(make_config(tmp_path, ads, fields__user__buckets=2_000_000_000, model__dim=1024))


def test_the_sketchs_limit_is_checked_up_front(tmp_path):
    log = pd.DataFrame({"a": np.arange(40_000), "click": np.arange(40_000) % 2})
    with pytest.raises(UserError, match="up to 20,000 features"):
        api.run(make_config(tmp_path, log, categorical("a"), train__optimizer="sketched_ftrl"))


def interrupt(config, monkeypatch, after):
    """Train until a SIGTERM arrives, after that many windows."""
    shares = iter(range(10_000))

    def share(cluster, value):
        if value is False and next(shares) == after:
            os.kill(os.getpid(), signal.SIGTERM)
        return [value]

    with monkeypatch.context() as patch:
        patch.setattr(Cluster, "all_gather", share)
        with pytest.raises(Interrupted):
            api.train(config)
    return sorted(Path(run_dir(config)).glob("checkpoints/*/epoch-*"))


@pytest.mark.parametrize(
    "changes",
    [
        {
            "model__deep": DEEP,
            "train__optimizer": "adam",
            "train__average": 0.5,
            "train__table_l2": 1,
        },
        {"train__optimizer": "sketched_ftrl"},
        {"train__optimizer": "discrete"},
    ],
)
def test_an_interrupted_run_ends_exactly_as_an_uninterrupted_one(
    config, monkeypatch, capsys, changes
):
    monkeypatch.setattr(windows, "WINDOW_BLOCKS", 1)
    config = change(config, train__epochs=3, **changes)
    api.train(whole := change(config, name=config.name + "whole"))
    interrupt(config, monkeypatch, after=2 if "discrete" in changes.values() else 6)
    api.train(config)
    assert "resuming" in capsys.readouterr().out
    np.testing.assert_equal(numbers(config), numbers(whole))


def test_a_truncated_checkpoint_is_never_a_silent_fresh_start(config, monkeypatch, capsys):
    monkeypatch.setattr(windows, "WINDOW_BLOCKS", 1)
    api.train(whole := change(config, name="untouched"))
    older, newer = interrupt(config, monkeypatch, after=6)
    good = older.read_bytes()
    for path in (older, newer):
        path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(UserError, match="is damaged"):
        api.train(config)
    older.write_bytes(good)
    api.train(config)
    assert "trying the one before" in capsys.readouterr().out
    np.testing.assert_equal(numbers(config), numbers(whole))


def test_a_full_disk_loses_no_checkpoint(config, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BLOCKS", 1)
    saved = interrupt(config, monkeypatch, after=1)

    def full(*_):
        raise OSError(28, "full")

    with monkeypatch.context() as patch:
        patch.setattr(np.lib.format, "write_array", full)
        with pytest.raises(UserError, match="No space left on device"):
            api.train(config)
    assert sorted(Path(run_dir(config)).glob("checkpoints/*/*.npz")) == saved
    assert len(api.train(config)) == 2


def test_a_changed_config_neither_continues_nor_destroys_a_run(config, capsys):
    first = api.run(config)
    other = change(config, train__learning_rate=0.01)
    with pytest.raises(UserError, match="xfm train"):
        api.export(other)
    assert api.run(other) != first
    assert "resuming" not in capsys.readouterr().out
    assert api.run(config) == first
    assert "epoch" not in capsys.readouterr().out


def test_two_runs_cannot_share_a_folder(config):
    with files.locked(run_dir(config)), pytest.raises(UserError, match="another run is using"):
        api.train(config)


@pytest.fixture(scope="module")
def fm(ads, tmp_path_factory):
    """Its clicks come from a pair of fields alone, so that all it learns is in its factors."""
    user, ad = (ads[name].str[-1].astype(int) % 2 for name in ("user", "ad"))
    log = ads.assign(click=user ^ ad ^ (ads.index % 10 == 0))
    train = {"epochs": 5, "learn_validation": False}
    api.preprocess(config := make_config(tmp_path_factory.mktemp("fm"), log, train=train))
    return config


@pytest.mark.parametrize(("interaction", "gap"), [("afm", 0.06), ("ffm", 1e-5), ("fwfm", 1e-5)])
def test_a_run_can_start_from_a_trained_fm(fm, interaction, gap):
    """AFM's attention starts at random, so it keeps most of the FM's gain and not all."""
    loss = api.train(fm)["validation.logloss"].min()
    assert loss < np.log(2) - 0.28
    still = {
        "learning_rate": 1e-9,
        "dense_learning_rate": 1e-9,
        "epochs": 1,
        "init_from": run_dir(fm),
    }
    config = change(fm, name=interaction, model__interaction=interaction, train=still)
    assert api.train(config)["validation.logloss"][1] == pytest.approx(loss, abs=gap)
    with pytest.raises(UserError, match="needs a plain FM with dim 5"):
        api.train(change(config, model__dim=5))
