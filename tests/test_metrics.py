import itertools

import numpy as np
import pytest
from helpers import make_config
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import metrics as sk

from pipeline.evaluation.metrics import Scored, measure
from pipeline.evaluation.ranking import Lists
from pipeline.workflows.compare import difference

seeds = st.integers(0, 10_000)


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
    found = measure(
        Scored(logits, labels, weights), make_config(tmp_path_factory.getbasetemp(), "x.csv")
    )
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
    assert Lists(scores, labels, np.ones(60), groups).ndcg(k) == pytest.approx(np.mean(expected))


@given(seeds)
def test_gauc_averages_each_groups_auc(seed):
    scores, labels, weights, groups = tied_rows(seed)
    mixed = [own for own in groups == np.unique(groups)[:, None] if 0 < labels[own].mean() < 1]
    aucs = [sk.roc_auc_score(labels[own], scores[own], sample_weight=weights[own]) for own in mixed]
    expected = np.average(aucs, weights=[weights[own].sum() for own in mixed])
    assert Lists(scores, labels, weights, groups).auc() == pytest.approx(expected)


@given(seeds)
def test_mrr_is_the_mean_over_all_orders_of_ties(seed):
    scores, labels, _, _ = tied_rows(seed, count=10)
    scores, labels[[0, 9]], expected = scores // 2, 1, []
    for own in (slice(0, 5), slice(5, 10)):
        for order in itertools.permutations(range(5)):
            ranked = sorted(order, key=lambda row, own=own: -scores[own][row])
            expected.append(1 / (1 + labels[own][ranked].argmax()))
    assert Lists(scores, labels, np.ones(10), np.arange(10) // 5).mrr() == pytest.approx(
        np.mean(expected)
    )


def test_metrics_of_one_class_are_undefined():
    lists = Lists(np.arange(3.0), np.zeros(3), np.ones(3), np.zeros(3))
    assert (lists.auc(), lists.ndcg(10), lists.mrr()) == (None, None, None)


def test_the_interval_of_a_difference_is_the_paired_standard_error(tmp_path):
    random = np.random.default_rng(0)
    labels, (one, other) = random.integers(2, size=3000) * 1.0, random.normal(size=(2, 3000))
    scored = [Scored(logits, labels, np.ones(3000)) for logits in (one, other)]
    gap, half_width = difference(*scored, make_config(tmp_path, "x.csv"))
    gaps = np.logaddexp(0, one) - np.logaddexp(0, other) - labels * (one - other)
    assert gap == pytest.approx(gaps.mean())
    assert half_width == pytest.approx(1.96 * gaps.std() / 3000**0.5, rel=0.2)
