import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

from fm_layers import FM, DeepXFM, LambdaLoss, PairwiseLoss, robust_margin
from fm_layers.head import Gathered

lists = st.lists(st.integers(0, 3), min_size=2, max_size=7).filter(any)


def swap_weight(labels, scores, a, b):
    swapped = scores.copy()
    swapped[[a, b]] = scores[[b, a]]
    return abs(ndcg_score([2.0**labels - 1], [scores]) - ndcg_score([2.0**labels - 1], [swapped]))


@given(lists, st.integers(0, 100))
def test_losses_equal_a_loop_with_brute_force_swaps(labels, seed):
    labels, scores = np.array(labels), np.random.default_rng(seed).normal(size=len(labels))
    plain = weighted = 0
    for a, b in itertools.permutations(range(len(labels)), 2):
        if labels[a] > labels[b]:
            plain += np.logaddexp(0, scores[b] - scores[a])
            weighted += np.logaddexp(0, scores[b] - scores[a]) * swap_weight(labels, scores, a, b)
    padded = np.append(-1, labels)[None], np.append(9.0, scores)[None]
    for inputs in ((labels[None], scores[None]), padded):
        assert float(PairwiseLoss()(*inputs)) == pytest.approx(plain, abs=1e-4)
        assert float(LambdaLoss()(*inputs)) == pytest.approx(weighted, abs=1e-5)


@pytest.mark.parametrize("loss", [PairwiseLoss(), LambdaLoss()])
def test_packed_lists_equal_separate_ones(loss):
    labels, scores = tf.constant([2.0, 0, 1, 0, 1, 0]), tf.constant([0.1, 0.7, -1, 2, 0.3, 0.3])
    groups = tf.constant([0, 0, 0, 1, 1, 1])
    packed = loss.row_losses(labels, scores, groups[:, None] == groups)
    apart = loss.call(tf.reshape(labels, (2, 3)), tf.reshape(scores, (2, 3)))
    np.testing.assert_allclose(packed.numpy().reshape(2, 3).sum(1), apart, rtol=1e-6)


def test_lambda_loss_trains_and_reloads_under_stock_keras(tmp_path):
    ids = np.random.default_rng(0).integers(12, size=(200, 5, 2))
    labels = (ids[..., 0] % 3).astype("float32")
    model = DeepXFM(12, 2, 4, FM())
    model.compile(keras.optimizers.Adam(0.1), LambdaLoss())
    model.fit(ids, labels, epochs=8, verbose=0)
    model.save(tmp_path / "model.keras")
    scores = keras.models.load_model(tmp_path / "model.keras")(ids)
    assert ndcg_score(labels[labels.any(1)], scores[labels.any(1)]) > 0.95


@given(st.integers(0, 1000))
def test_robust_margin_bounds_every_corner_of_the_box(seed):
    random, eta, rho = np.random.default_rng(seed), 0.1, 0.3
    weights, factors = random.normal(size=4), random.normal(size=(4, 3))
    values = np.array([[1, 0.5, -2, 0]], "float32")  # the last slot is padding
    rows = Gathered(weights[None, :, None].astype("f"), factors[None].astype("f"), values)
    margin, moves = float(robust_margin(rows, eta, rho)[0]), []
    for signs in itertools.product([-1, 1], repeat=6):
        mu, sigma = eta * np.array(signs[:3]), rho * np.array(signs[3:])
        pairs = itertools.combinations(range(3), 2)
        moves.append(
            weights[:3] @ mu + sum(factors[i] @ factors[j] * sigma[i] * sigma[j] for i, j in pairs)
        )
    assert np.abs(moves).max() <= margin + 1e-5
    sizes = sum(abs(one) @ abs(other) for one, other in itertools.combinations(factors[:3], 2))
    assert margin == pytest.approx(eta * np.abs(weights[:3]).sum() + rho**2 * sizes, abs=1e-5)
    assert float(robust_margin(rows, eta, 0)[0]) == pytest.approx(eta * np.abs(weights[:3]).sum())
    assert float(robust_margin(rows, 0, 0)[0]) == 0
