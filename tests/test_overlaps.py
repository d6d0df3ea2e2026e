"""Matching a new log's rows with an earlier one's, on synthetic logs whose overlap is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.preprocess.overlaps import Identities, are_corrections, match
from pipeline.preprocess.randomness import splitmix64

ROWS = 3000
SEEDS = st.integers(0, 2**32)


def draw(random, distinct, rows=ROWS):
    """Contents of skewed popularity, and labels that depend on them."""
    contents = (distinct * random.random(rows) ** 3).astype(int)
    return contents, 1.0 * (random.random(rows) < 0.1 + contents % 3 / 5)


def log(contents, labels, has_key=False):
    size = len(contents)
    return Identities(splitmix64(contents, 0), labels, np.zeros(size, int), np.full(size, has_key))


def pairs(new, old, has_time=False):
    found = match(new, old, np.ones(len(new.hashes), bool), has_time)
    return dict(zip(*(each.tolist() for each in found), strict=True))


@given(SEEDS, st.sampled_from([2, 10, 400, 5000, 100_000]), st.booleans(), st.booleans())
def test_rows_that_recur_by_chance_are_new(seed, distinct, is_sorted, has_time):
    random = np.random.default_rng(seed)
    days = [draw(random, distinct) for _ in range(2)]
    orders = [np.argsort(contents) if is_sorted else slice(None) for contents, _ in days]
    new, old = (log(c[order], y[order]) for (c, y), order in zip(days, orders, strict=True))
    assert pairs(new, old, has_time) == {}


@given(SEEDS, st.sampled_from([400, 5000, 10**12]), st.integers(40, ROWS), st.booleans())
def test_an_overlap_in_order_is_found_exactly(seed, distinct, shared, is_corrected):
    random = np.random.default_rng(seed)
    old, fresh = draw(random, distinct), draw(random, distinct)
    contents, labels = (np.append(a[-shared:], b) for a, b in zip(old, fresh, strict=True))
    labels = np.maximum(labels, is_corrected * (random.random(len(labels)) < 0.2))
    found = pairs(log(contents, labels), log(*old))
    assert found == {row: ROWS - shared + row for row in range(shared)}


@given(SEEDS, st.integers(1, ROWS), st.booleans())
def test_distinct_rows_are_found_in_any_order(seed, shared, has_key):
    random = np.random.default_rng(seed)
    labels, picks = 1.0 * (random.random(2 * ROWS) < 0.3), random.permutation(ROWS + shared)
    events = np.arange(ROWS - shared, 2 * ROWS)[picks]
    old = log(np.arange(ROWS), labels[:ROWS], has_key)
    found = pairs(log(events, labels[events], has_key), old, has_time=not has_key)
    assert found == {row: event for row, event in enumerate(events) if event < ROWS}


@given(SEEDS, st.sampled_from([400, 5000]))
def test_a_sorted_copy_is_found_although_its_rows_are_common(seed, distinct):
    contents, labels = draw(np.random.default_rng(seed), distinct)
    order = np.argsort(contents[10:]) + 10
    found = pairs(log(contents[order], labels[order]), log(contents, labels))
    assert len(set(found.values())) == len(order)
    assert all(labels[order[new]] == labels[old] for new, old in found.items())


@pytest.mark.parametrize("rate", [0.03, 0.3, 0.8])
@pytest.mark.parametrize("visits", [1, 3, 20])
def test_the_same_users_with_each_days_labels_are_new_rows(rate, visits):
    random = np.random.default_rng(0)
    users = np.arange(ROWS) % (ROWS // visits)
    chances = random.beta(4 * rate, 4 - 4 * rate, ROWS)[users] / 2 + rate / 2
    new, old = (log(users, 1.0 * (random.random(ROWS) < chances)) for _ in range(2))
    assert pairs(new, old) == {}


@pytest.mark.parametrize(
    ("change", "passes"),
    [
        (lambda y, late: np.maximum(y, late), True),
        (lambda y, late: y * ~late, True),
        (lambda y, late: np.where(np.arange(ROWS) % 50, y, 1 - y), True),
        (lambda y, late: 1 - y, False),
        (lambda y, late: 0 * y, False),
        (lambda y, late: 0 * y + 1, False),
        (lambda y, late: np.roll(y, 1), False),
    ],
)
def test_corrections_are_told_from_broken_labels(change, passes):
    labels, late = np.random.default_rng(0).random((2, ROWS)) < 0.3
    assert (
        are_corrections(1.0 * labels, np.arange(ROWS), 1.0 * change(1.0 * labels, late)) == passes
    )
