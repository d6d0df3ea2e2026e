from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from pipeline.features.encoder import Encoder
from pipeline.features.fingerprints import MISSING, fingerprint
from pipeline.features.schema import Field, Schema


def field(kind, rows=1_000_003, slots=1, offset=0, name="f", boundaries=(), **settings):
    settings = {"type": kind, **settings}
    return Field(
        name=name, settings=settings, rows=rows, slots=slots, offset=offset, boundaries=boundaries
    )


def run(own, cells):
    rows = Encoder(Schema(fields=[own]))({own.name: tf.constant(cells)})
    return rows["ids"].numpy(), rows["values"].numpy() if "values" in rows else None


def hashes(*texts):
    return fingerprint(tf.constant(texts)).numpy().tolist()


def test_fingerprints_never_change():
    """Every stored model depends on these."""
    assert hashes("", "ad-1", "café", "😀", "x" * 1000) == [
        1936946117179621456,
        2514724137454418591,
        2156005646011579780,
        7642301103428097395,
        1913056456708076064,
    ]


def test_categories_are_text_as_written():
    texts = [
        "7",
        "007",
        "7.5",
        "0",
        "NA",
        "None",
        "null",
        "v7",
        "v7.0",
        "12345678901234567890",
        "12345678901234567891",
    ]
    assert len({MISSING, *hashes(*texts)}) == len(texts) + 1


@pytest.mark.parametrize(
    "same",
    [
        ("7", "7.0", "7.00", " 7 "),
        ("-3", "-3.0"),
        ("true", "True", "TRUE"),
        ("false", "False", "FALSE"),
        ("", " "),
    ],
)
def test_spellings_that_tools_rewrite_agree(same):
    assert len(set(hashes(*same))) == 1


@given(st.lists(st.text(), min_size=1), st.integers(2, 50))
def test_ids_stay_in_their_fields_own_rows(texts, rows):
    fields = [
        field("categorical", rows, name="a"),
        field("categorical", rows, offset=rows, name="b"),
    ]
    ids = Encoder(Schema(fields=fields))(dict.fromkeys("ab", tf.constant(texts)))["ids"].numpy()
    assert ((ids[:, 0] >= 0) & (ids[:, 0] < rows)).all()
    assert (ids[:, 1] == ids[:, 0] + rows).all()


@given(st.lists(st.floats(width=32), min_size=1))
def test_buckets_count_the_boundaries_below(numbers):
    ids, _ = run(field("numeric", rows=5, boundaries=[-1, 0, 2.5]), np.array(numbers, "f"))
    expected = [
        0 if x != x else 1 + sum(b < x for b in (-1, 0, 2.5))
        for x in numbers
        if not 0 < abs(x) < 1e-37
    ]
    assert ids[[not 0 < abs(x) < 1e-37 for x in numbers], 0].tolist() == expected


bags = st.lists(
    st.tuples(st.sampled_from(["a", "b", "c", "d:e", "é"]), st.integers(1, 4)), max_size=7
)


@given(st.lists(bags, min_size=1, max_size=5), st.sampled_from(["sum", "mean"]))
def test_lists_merge_repeats_keep_the_first_and_pad(cells, pooling):
    own = field("multi", slots=3, weighted=True, pooling=pooling)
    texts = [
        "|".join(token if weight == 1 else f"{token}:{weight}" for token, weight in cell) + "|"
        for cell in cells
    ]
    for cell, ids, values in zip(cells, *run(own, texts), strict=True):
        totals = Counter()
        for token, weight in cell:
            totals[1 + hashes(token)[0] % (own.table_rows - 1)] += weight
        kept = list(totals.items())[:3]
        scale = sum(weight for _, weight in kept) if pooling == "mean" else 1
        expected = [(row, weight / scale) for row, weight in kept] + [(0, 0)] * (3 - len(kept))
        np.testing.assert_allclose(np.column_stack([ids, values]), expected, rtol=1e-6)


def test_values_that_share_a_row_are_merged_too():
    ids, values = run(field("multi", rows=2, slots=3, pooling="sum"), ["a|b|c"])
    assert (ids.tolist(), values.tolist()) == ([[1, 0, 0]], [[3, 0, 0]])
