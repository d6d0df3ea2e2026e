import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fm_layers import SignedFM
from pipeline.config import TrainConfig
from pipeline.training.optimizers.adagrad import AdaGrad
from pipeline.training.optimizers.adam import Adam
from pipeline.training.trainers.discrete import DiscreteFM
from pipeline.training.trainers.sketched_ftrl import Sketches, shrink


@given(st.integers(1, 40), st.sampled_from([AdaGrad, Adam]))
def test_row_optimizers_follow_their_equations(width, kind):
    random, optimizer = (
        np.random.default_rng(width),
        kind(TrainConfig(learning_rate=0.1), "weights"),
    )
    table = random.normal(size=(6, width)).astype("f")
    state = np.zeros((6, optimizer.state_width(width)), "f")
    expected, total, mean, square, steps = table.astype(float), *np.zeros((4, 6, width))
    for _ in range(4):
        rows = random.choice(5, 3, replace=False).astype("int32")
        gradients, counts = random.normal(size=(3, width)).astype("f"), np.array([1, 2, 5], "f")
        optimizer.apply(table, state, rows, gradients, 0.03 * counts)
        for row, g, count in zip(rows, gradients, counts, strict=True):
            if kind is AdaGrad:
                total[row] += np.mean(g**2)
                rate = 0.1 / np.sqrt(1 + total[row])
                expected[row] = (expected[row] - rate * g) / (1 + rate * 0.03 * count)
                continue
            g = g + 0.03 * count * expected[row]
            steps[row] += 1
            mean[row], square[row] = 0.9 * mean[row] + 0.1 * g, 0.999 * square[row] + 0.001 * g**2
            adam = (
                mean[row]
                / (1 - 0.9 ** steps[row])
                / (np.sqrt(square[row]) + 1e-7)
                * np.sqrt(1 - 0.999 ** steps[row])
            )
            expected[row] -= 0.1 * adam
    np.testing.assert_allclose(table, expected, atol=1e-4)
    assert (table[5] == expected[5]).all()


@given(st.integers(0, 1000), st.integers(2, 6))
def test_shrinking_keeps_the_largest_directions_of_the_difference(seed, rank):
    sketches = np.random.default_rng(seed).normal(size=(2, 30, 2 * rank))
    sketches[1] += 5 * sketches[0]

    def spectrum():
        return np.linalg.eigvalsh(sketches[0] @ sketches[0].T - sketches[1] @ sketches[1].T)

    expected = spectrum()
    expected[rank:-rank] = 0
    assert shrink(sketches) == [rank, rank]
    assert not sketches[..., rank:].any()
    np.testing.assert_allclose(spectrum(), expected, atol=1e-8)


def sparse_rows(count, features, seed=0):
    random = np.random.default_rng(seed)
    ids = np.array([random.choice(features, 3, replace=False) for _ in range(count)])
    return ids, random.normal(size=ids.shape), random.choice([-1.0, 1.0], count)


@pytest.mark.parametrize("logistic", [True, False])
def test_a_large_sketch_is_the_exact_learner(logistic):
    ids, values, labels = sparse_rows(300, 6)
    solver = Sketches(6, rank=9, rate=0.01, logistic=logistic)
    loss = solver.learn(ids, values, labels, np.ones(300))
    dense = np.ones((300, 7)) * (np.arange(7) == 6)
    np.put_along_axis(dense, ids, values, axis=1)
    linear, matrix, expected = np.zeros(7), np.zeros((7, 7)), 0
    for a, y in zip(dense, labels, strict=True):
        score = linear @ a + a @ matrix @ a
        expected += np.logaddexp(0, -y * score) if logistic else (score - y) ** 2 / 2
        g = -y / (1 + np.exp(y * score)) if logistic else score - y
        linear, matrix = linear - 0.01 * g * a, matrix - 0.01 * g * np.outer(a, a)
    assert loss == pytest.approx(expected)
    bias, weights, factors = solver.as_signed_fm()
    served = bias + dense[:, :6] @ weights + SignedFM()(factors[ids] * values[..., None])[:, 0]
    np.testing.assert_allclose(served, dense @ linear + (dense @ matrix * dense).sum(1), atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_no_step_of_discrete_fm_raises_its_objective(seed):
    ids, values, labels = sparse_rows(400, 20, seed)
    weights = np.random.default_rng(seed).uniform(0.5, 2, 400)
    solver = DiscreteFM((ids, values, labels, weights), bits=8, balance=2.0, seed=seed)
    solver.start(rounds=2)

    def objective():
        factors = np.sqrt(solver.numbers[1]) * solver.codes[ids] * values[..., None]
        pairs = sum(
            (factors[:, i] * factors[:, j]).sum(1) for i, j in itertools.combinations(range(3), 2)
        )
        scores = solver.numbers[0] + (solver.weights[ids] * values).sum(1) + pairs
        distance = np.sum((solver.codes - solver.targets) ** 2)
        return (
            weights @ (labels - scores) ** 2
            + solver.weights @ solver.weights
            + solver.beta * distance
        )

    found = [objective()]
    for step in [solver.update_codes, solver.update_targets, solver.update_weights] * 4:
        step()
        found.append(objective())
    assert np.diff(found).max() < 1e-4
    assert found[-1] < 0.95 * found[0]
    assert set(solver.codes.ravel()) == {-1, 1}


@pytest.mark.parametrize("rank", [8, 3])
def test_targets_are_balanced_and_uncorrelated(rank):
    solver = DiscreteFM((*sparse_rows(200, 20), np.ones(200)), bits=8, balance=1.0)
    solver.codes[:] = np.sign(solver.codes[:, np.arange(8) % rank])
    solver.update_targets()
    np.testing.assert_allclose(solver.targets.sum(0), 0, atol=1e-8)
    np.testing.assert_allclose(solver.targets.T @ solver.targets, 20 * np.eye(8), atol=1e-8)
    sizes = np.linalg.svd(solver.codes - solver.codes.mean(0), compute_uv=False)
    assert np.sum(solver.codes * solver.targets) == pytest.approx(20**0.5 * sizes.sum())
