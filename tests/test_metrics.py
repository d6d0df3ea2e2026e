import itertools

import numpy as np
import pytest
from helpers import make_config
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import metrics as sk

from pipeline.evaluation.comparison import Comparison
from pipeline.tasks.list_metrics import AUC, group_metrics
from pipeline.tasks.metrics import LOG_LOSS, MAE, R2, RMSE, Predictions

seeds = st.integers(0, 10_000)


def of_lists(name, *rows, k=10):
    return group_metrics(k)[name](Predictions(*rows))


def tied_rows(seed, count=60, grades=2):
    random = np.random.default_rng(seed)
    scores, labels = random.integers(5, size=count) - 12.0, random.integers(grades, size=count)
    return (
        scores,
        labels.astype(float),
        random.uniform(0.1, 3, count),
        random.integers(12, size=count),
    )


@given(seeds)
def test_pointwise_metrics_equal_scikit_learn_with_ties_weights_and_tiny_scores(
    tmp_path_factory, seed
):
    logits, labels, weights, _ = tied_rows(seed)
    task = make_config(tmp_path_factory.getbasetemp(), "x.csv").task
    found = task.measure(rows := Predictions(logits, labels, weights))
    for metric, reference in (
        (RMSE, sk.root_mean_squared_error),
        (MAE, sk.mean_absolute_error),
        (R2, sk.r2_score),
    ):
        assert metric(rows) == pytest.approx(reference(labels, logits, sample_weight=weights))
    assert found["mean_score"] < 0.005
    assert found["auc"] == pytest.approx(sk.roc_auc_score(labels, logits, sample_weight=weights))
    assert found["logloss"] == pytest.approx(
        sk.log_loss(labels, expit(logits), sample_weight=weights)
    )


@given(seeds, st.integers(1, 6))
def test_ndcg_equals_scikit_learn(seed, k):
    scores, labels, _, groups = tied_rows(seed, grades=3)
    expected = [
        sk.ndcg_score([2 ** labels[own] - 1], [scores[own]], k=k) if own.sum() > 1 else 1
        for own in groups == np.unique(groups)[:, None]
        if labels[own].any()
    ]
    assert of_lists("ndcg", scores, labels, np.ones(60), groups, k=k) == pytest.approx(
        np.mean(expected)
    )


@given(seeds)
def test_gauc_averages_each_groups_auc(seed):
    scores, labels, weights, groups = tied_rows(seed)
    mixed = [own for own in groups == np.unique(groups)[:, None] if 0 < labels[own].mean() < 1]
    aucs = [sk.roc_auc_score(labels[own], scores[own], sample_weight=weights[own]) for own in mixed]
    expected = np.average(aucs, weights=[weights[own].sum() for own in mixed])
    assert of_lists("gauc", scores, labels, weights, groups) == pytest.approx(expected)


@given(seeds)
def test_mrr_is_the_mean_over_all_orders_of_ties(seed):
    scores, labels, _, _ = tied_rows(seed, count=10)
    scores, labels[[0, 9]], expected = scores // 2, 1, []
    for own in (slice(0, 5), slice(5, 10)):
        for order in itertools.permutations(range(5)):
            ranked = sorted(order, key=lambda row, own=own: -scores[own][row])
            expected.append(1 / (1 + labels[own][ranked].argmax()))
    assert of_lists("mrr", scores, labels, np.ones(10), np.arange(10) // 5) == pytest.approx(
        np.mean(expected)
    )


def test_metrics_of_one_class_are_undefined():
    rows = np.arange(3.0), np.zeros(3), np.ones(3), np.zeros(3)
    assert [of_lists(name, *rows) for name in ("gauc", "ndcg", "mrr")] == [None] * 3


@pytest.mark.parametrize(
    "metric", [LOG_LOSS, RMSE, AUC, *group_metrics(5).values()], ids=lambda metric: metric.name
)
@pytest.mark.parametrize("grouped", [True, False], ids=["shared effects", "independent rows"])
def test_a_comparisons_standard_error_is_the_spread_over_fresh_samples(metric, grouped):
    random, groups = np.random.default_rng(0), np.arange(1500) // 10

    def comparison():
        shared = random.normal(size=150)[groups] * grouped
        truth, weights = random.normal(size=1500) + shared, random.uniform(0.5, 2, 1500)
        labels = 1.0 * (random.random(1500) < expit(truth))
        models = truth - shared + random.normal(0, 0.5, 1500), truth + random.normal(0, 1, 1500)
        return Comparison(metric, *(Predictions(m, labels, weights, groups) for m in models))

    samples = [comparison() for _ in range(200)]
    spread = np.std([each.gain for each in samples])
    assert np.mean([each.margin_of_error(1) for each in samples]) == pytest.approx(spread, rel=0.15)


def test_a_comparison_needs_a_gap_beyond_noise_and_tolerance():
    labels, ones = np.random.default_rng(0).normal(size=400), np.ones(400)
    good, bad = (Predictions(labels * share, labels, ones) for share in (0.9, 0.5))
    assert Comparison(RMSE, bad, good).is_worse(3)
    assert not Comparison(RMSE, bad, good).is_worse(3, tolerance=0.5)
    assert not Comparison(RMSE, good, bad).is_worse(0)
    assert not Comparison(RMSE, bad.take([0, 1]), good.take([0, 1])).is_worse(3)
    assert Comparison(RMSE, Predictions(labels * np.nan, labels, ones), good).is_worse(3)
