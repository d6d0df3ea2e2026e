"""Synthetic logs on which default settings once published a useless model."""

import numpy as np
import pandas as pd
import pytest
from helpers import categorical, change, make_config, read_split, trained_of
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import log_loss, root_mean_squared_error

from pipeline import api
from pipeline.errors import UserError
from pipeline.training.trainers import gibbs

pytestmark = pytest.mark.usefixtures("no_report")
DEFAULT = {"model": {}, "train": {}}


def drawn(logits, seed=1):
    return 1 * (np.random.default_rng(seed).random(len(logits)) < expit(logits))


def results(config):
    api.preprocess(config)
    api.train(config)
    return api.evaluate(config)


def test_penalties_find_the_spread_of_each_fields_effects(tmp_path):
    random = np.random.default_rng(0)
    a, b = random.integers(300, size=(2, 30_000))
    y = random.normal(0, 1, 300)[a] + random.normal(0, 0.2, 300)[b] + random.normal(size=30_000)
    settings = {"model": {"interaction": "none"}, "train": {"objective": "squared", "patience": 10}}
    config = make_config(
        tmp_path, pd.DataFrame({"a": a, "b": b, "y": y}), categorical("a", "b"), "y", **settings
    )
    learned = results(config)["train"]["penalties"]
    spreads = [y.std() / learned[name]["weights"] ** 0.5 for name in "ab"]
    assert spreads == pytest.approx([1, 0.2], rel=0.1)
    assert (
        "penalties" not in results(change(config, train__linear_l2=0.0, train__epochs=1))["train"]
    )


@pytest.mark.parametrize("settings", [{}, {"interpolate": False}])
def test_the_rest_of_a_column_that_is_nearly_constant_counts(tmp_path, settings):
    random = np.random.default_rng(0)
    x = np.where(random.random(20_000) < 0.96, 1, random.random(20_000))
    log = pd.DataFrame({"x": x, "click": drawn(np.where(x < 1, 6 - 8 * x, -4))})
    api.run(config := make_config(tmp_path, log, {"x": {"type": "numeric"} | settings}, **DEFAULT))
    low, high, one = api.predict(config, pd.DataFrame({"x": [0.1, 0.9, 1]}))["score"]
    assert low > 0.9 > 0.6 > high > 0.1 > one


@pytest.mark.parametrize("count", [25, 50, 90, 150])
def test_many_flags_come_within_five_percent_of_ridge(tmp_path, count):
    random = np.random.default_rng(count)
    flags = 1 * (random.random((1500, count)) < 0.05)
    y = 50 + flags @ random.normal(0, 0.3, count) + random.normal(0, 0.2, 1500)
    log = pd.DataFrame(flags).add_prefix("f").assign(y=y)
    log[1000:].to_csv(tmp_path / "test.csv", index=False)
    settings = {
        "model": {},
        "train": {"objective": "squared"},
        "data__test": str(tmp_path / "test.csv"),
    }
    config = make_config(tmp_path, log[:1000], categorical(*log.columns[:-1]), "y", **settings)
    ridge = root_mean_squared_error(
        y[1000:], RidgeCV().fit(flags[:1000], y[:1000]).predict(flags[1000:])
    )
    assert results(config)["test"]["rmse"] < 1.05 * ridge


@pytest.mark.parametrize("seed", range(3))
def test_wide_unscaled_libsvm_is_neither_cut_nor_unstable(tmp_path, seed):
    x = np.random.default_rng(0).integers(1, 256, (2500, 300))
    y = drawn((x[:, -4:].sum(axis=1) - 512) / 60)
    for name, part in (("train", slice(2000)), ("test", slice(2000, None))):
        lines = (
            f"{label} " + " ".join(f"{i}:{v}" for i, v in enumerate(row))
            for label, row in zip(y[part], x[part], strict=True)
        )
        (tmp_path / f"{name}.libsvm").write_text("\n".join(lines))
    test = {"data__test": str(tmp_path / "test.libsvm"), "train__seed": seed}
    config = make_config(tmp_path, tmp_path / "train.libsvm", {}, "label", **DEFAULT, **test)
    linear = LogisticRegression().fit(x[:2000] / 255 - 0.5, y[:2000])
    assert results(config)["test"]["logloss"] < log_loss(
        y[2000:], linear.predict_proba(x[2000:] / 255 - 0.5)
    )


def test_a_sentinel_label_is_named_and_can_be_left_out(ads, tmp_path):
    log = ads.assign(y=ads["hour"] / 5 + 1)
    log.loc[7, "y"] = 9_999_999
    config = make_config(tmp_path, log, categorical("hour"), "y", train__objective="squared")
    with pytest.raises(UserError, match=r"9,999,999 in 1 of the rows.*label_range"):
        api.run(config)
    assert results(change(config, data__label_range=[0, 10]))["test"]["rmse"] < 0.2
    skewed = ads.assign(y=np.random.default_rng(0).lognormal(0, 2.5, len(ads)))
    config = make_config(tmp_path, skewed, categorical("hour"), "y", train__objective="squared")
    assert api.preprocess(config)["rows"]["written"] == len(ads)  # a long tail is no sentinel
    found = results(config)
    assert found["test"]["rmse"] < 1.02 * found["constant"]["test"]["rmse"]


@pytest.mark.parametrize(("group", "shared"), [("user", True), ("query", False)])
def test_users_are_split_within_and_queries_whole(ads, tmp_path, group, shared):
    api.preprocess(
        config := make_config(tmp_path, ads.assign(query=ads.index % 200), data__group=group)
    )
    train, test = (set(read_split(config, split)["group"]) for split in ("train", "test"))
    assert bool(train & test) == shared


def test_counts_are_split_as_copies_and_class_weights_are_not(ads, tmp_path):
    counts = ads.groupby(["hour", "click"]).size().rename("n").reset_index().eval("n = 100 * n")
    api.preprocess(config := make_config(tmp_path, counts, categorical("hour"), data__weight="n"))
    weights = [read_split(config, split)["weight"] for split in ("train", "validation", "test")]
    np.testing.assert_equal(sum(weights), counts["n"].to_numpy())
    assert weights[2].sum() == pytest.approx(40_000, rel=0.02)
    report = api.preprocess(make_config(tmp_path, ads.eval("n = 1 + 9 * click"), data__weight="n"))
    assert report["rows"]["written"] == len(ads)


def test_validation_rows_are_learned_and_test_rows_are_not(tmp_path):
    log = pd.DataFrame(
        {"time": range(3000), "ad": np.arange(3000) // 300, "click": np.arange(3000) % 2}
    )
    log.loc[:2399, "click"] = 1 * (log["time"] % 10 < 3 + 4 * (log["ad"] % 2))
    log.loc[2400:, "click"] = 1 * (log["time"] % 10 > 0)
    config = make_config(tmp_path, log, categorical("ad"), data__time="time", **DEFAULT)
    measured = api.run(config)
    validation, test, stranger = api.predict(config, pd.DataFrame({"ad": [8, 9, 99]}))["score"]
    assert validation > 0.03 + test and test == stranger
    assert measured["validation"]["mean_score"] < validation - 0.03
    assert measured["constant"]["test"]["logloss"] == pytest.approx(np.log(2), abs=0.03)


def test_a_model_that_is_worse_than_a_constant_is_not_published(tmp_path, capsys):
    ad = np.arange(4000) % 10
    log = pd.DataFrame(
        {"time": range(4000), "ad": ad, "click": (ad % 2) ^ (np.arange(4000) >= 3200)}
    )
    with pytest.raises(UserError, match=r"worse than a constant: logloss on the test rows"):
        data = {"data__time": "time", "data__allow_leaks": ["ad"]}
        api.run(config := make_config(tmp_path, log, categorical("ad"), **data))
    assert api.status(config)["served"] is None
    api.run(make_config(tmp_path, log.assign(click=drawn(0.0 * ad)), categorical("ad")))
    assert "no better than a constant" in capsys.readouterr().out


def test_ranking_with_no_pair_is_refused(ads, tmp_path):
    config = make_config(tmp_path, ads, data__group="request", train__objective="lambda")
    with pytest.raises(UserError, match="no pair to rank"):
        api.run(config)


def planted(rows, values):
    random = np.random.default_rng(0)
    ids, vectors = random.integers(values, size=(4, rows)), random.normal(0, 0.8, (4, values, 3))
    e = np.take_along_axis(vectors - vectors.mean(1, keepdims=True), ids[..., None], 1)
    logits = (e.sum(0) ** 2 - (e**2).sum(0)).sum(1) / 2
    return pd.DataFrame(dict(zip("abcd", ids, strict=True))).assign(click=drawn(logits))


@pytest.mark.slow
def test_every_optimizer_finds_planted_pairs(tmp_path):
    config = make_config(tmp_path, planted(20_000, 20), categorical(*"abcd"), **DEFAULT)
    names = ["adagrad", "adam", "ftrl", "sketched_ftrl", "discrete"]
    aucs = {name: results(change(config, train__optimizer=name))["test"]["auc"] for name in names}
    assert min(aucs.values()) > aucs["adagrad"] - 0.03 > 0.85, aucs


def test_lambda_gets_past_its_opening_plateau(tmp_path):
    log = planted(20_000, 100).assign(query=np.arange(20_000) // 20)
    config = make_config(
        tmp_path,
        log,
        categorical(*"abcd"),
        data__group="query",
        model={},
        train={"objective": "lambda"},
    )
    assert results(config)["test"]["gauc"] > 0.78, trained_of(config).progress.history


def ratings(rows, seed):
    world, random = np.random.default_rng(0), np.random.default_rng(seed)
    tastes, traits = world.normal(0, 0.6, (2, 400, 3))
    user, film = (random.random((2, rows)) ** 2 * 400).astype(int)
    truth = 3 + (tastes[user] * traits[film]).sum(1) - 0.2 * np.log1p(film)
    return pd.DataFrame({"user": user, "film": film, "y": truth + random.normal(0, 0.6, rows)})


def test_gibbs_sampling_beats_descent_and_is_updated_as_any_fm(tmp_path):
    settings = {"model": {}, "train": {"objective": "squared"}}
    config = make_config(tmp_path, ratings(8000, 1), categorical("user", "film"), "y", **settings)
    plain, fresh = change(config, name="plain", train__gibbs_sweeps=0), ratings(20_000, 2)

    def error(config):
        return root_mean_squared_error(fresh["y"], api.predict(config, fresh)["score"])

    assert api.run(config)["validation"]["rmse"] < api.run(plain)["validation"]["rmse"]
    assert (sampled := error(config)) < error(plain) - 0.01
    ratings(2000, 3).to_csv(tmp_path / "next.csv", index=False)
    api.update(config, str(tmp_path / "next.csv"))
    assert error(config) < sampled


def test_a_gibbs_draw_has_the_mean_and_covariance_of_its_system():
    random = np.random.default_rng(0)
    root, pull = random.normal(size=(5, 9)), random.normal(size=5)
    system, draws = root @ root.T, np.eye(5)
    for noise in draws:
        gibbs._solve_with_noise(system.copy(), mean := pull.copy(), noise)
    np.testing.assert_allclose(mean, np.linalg.solve(system, pull))
    np.testing.assert_allclose((draws - mean).T @ (draws - mean), np.linalg.inv(system))
