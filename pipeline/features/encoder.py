"""Raw value to (id, value), in TensorFlow ops: run by Beam, and saved in every export.

There are two halves. `fingerprint` and `tokenize` turn text into 64-bit numbers and need no
schema, so preprocessing can profile their results. `place` turns those into table rows.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import tensorflow as tf

from pipeline.config import FieldConfig
from pipeline.features.schema import Field
from pipeline.reading.cells import DECIMAL

MAX_WEIGHT = 1e6
# Fingerprints of "", "true" and "false", and of the spellings that pandas and Excel give them.
MISSING = 1936946117179621456
BOOLEANS = {
    8572766038233537570: (7628988648237865897, 3964145480367437481),
    3372626016653902757: (2584949074918387455, 351036175681170151),
}


class Bag(NamedTuple):
    """The values of a multi-valued field, row after row."""

    batch: tf.Tensor | int
    rows: tf.Tensor  # (values,), as are the next two
    fingerprints: tf.Tensor
    weights: tf.Tensor


def text_tensor(text: pa.Array) -> tf.Tensor:
    """Cut from Arrow's buffer by TensorFlow, with no Python object for each string."""
    _, offsets, data = text.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset)
    return tf.raw_ops.Substr(input=data.to_pybytes(), pos=bounds[:-1], len=np.diff(bounds))


def fingerprint(text: tf.Tensor) -> tf.Tensor:
    """FarmHash of the text as written, except that ` 7`, `7.0` and `7` agree, as do `True`,
    `TRUE` and `true`: tools rewrite those without being asked."""
    plain = tf.strings.regex_replace(
        tf.strings.strip(text), r"^(0|-?[1-9]\d*)\.0+$", r"\1", replace_global=False
    )
    hashes = tf.strings.to_hash_bucket_fast(plain, 2**63 - 1)
    for lower, (title, upper) in BOOLEANS.items():
        hashes = tf.where(
            (hashes == title) | (hashes == upper), tf.constant(lower, tf.int64), hashes
        )
    return hashes


def tokenize(text: tf.Tensor, settings: FieldConfig) -> Bag:
    """Split `(batch,)` cells, leaving out values that are empty or have the weight 0."""
    places, tokens, _ = tf.raw_ops.StringSplitV2(input=text, sep=settings.separator)
    weights = tf.ones_like(tokens, tf.float32)
    if settings.weighted:
        names = tf.strings.regex_replace(tokens, rf":\s*{DECIMAL}\s*$", "", replace_global=False)
        cut = tf.minimum(tf.strings.length(names) + 1, tf.strings.length(tokens))
        numbers = tf.strings.substr(tokens, cut, tf.fill(tf.shape(cut), -1))
        weights = tf.strings.to_number(tf.where(numbers == "", "1", numbers), tf.float64)
        weights = tf.cast(tf.clip_by_value(weights, -MAX_WEIGHT, MAX_WEIGHT), tf.float32)
        tokens = names
    hashes = fingerprint(tokens)
    kept = tf.where((hashes != MISSING) & (weights != 0))[:, 0]
    return Bag(tf.size(text), *(tf.gather(part, kept) for part in (places[:, 0], hashes, weights)))


def squash(numbers: tf.Tensor) -> tf.Tensor:
    """sign(x) log(1 + |x|), which tames counts before they are scaled.

    In float32 the last bit would depend on a number's place in its batch.
    """
    numbers = tf.cast(numbers, tf.float64)
    return tf.sign(numbers) * tf.math.log1p(tf.abs(numbers))


def _runs(fields: Sequence[Field]) -> list[list[Field]]:
    """Neighbouring fields that one set of ops can encode together."""
    alone = ("listed", "multi")
    together = groupby(fields, lambda field: field.name if field.kind in alone else (field.kind,))
    return [list(run) for _, run in together]


def encode(
    fields: Sequence[Field], raw: Mapping[str, tf.Tensor], shape: tf.Tensor | None = None
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """One vector per field -> ids and values, `(batch, slots)`. No values means all are 1.

    With `shape`, each field is instead a matrix of that shape, read row by row.
    """
    parts = []
    for run in _runs(fields):
        settings = run[0].settings
        cells = _stack([raw[field.name] for field in run], shape)
        if settings.type == "multi":
            cells = tokenize(cells[0], settings)
        parts.append(place(run, fingerprint(cells) if settings.type == "categorical" else cells))
    offsets = [field.offset for field in fields for _ in range(field.slots)]
    ids = tf.transpose(tf.concat([tf.cast(ids, tf.int32) for ids, _ in parts], 0)) + offsets
    if all(values is None for _, values in parts):
        return ids, None
    filled = [tf.ones_like(ids, tf.float32) if values is None else values for ids, values in parts]
    return ids, tf.transpose(tf.concat(filled, 0))


def _stack(inputs: list[tf.Tensor], shape: tf.Tensor | None) -> tf.Tensor:
    """`(fields, batch)`. A server does not check the shapes that it feeds, so the graph does."""
    rank = 1 if shape is None else 2
    cells = tf.raw_ops.EnsureShape(input=tf.stack(inputs), shape=[len(inputs), *[None] * rank])
    if shape is None:
        return cells
    message = "item fields must be shaped [B, N] and context fields [B]"
    check = tf.raw_ops.Assert(condition=tf.reduce_all(tf.shape(cells)[1:] == shape), data=[message])
    with tf.control_dependencies([check]):
        return tf.reshape(cells, [len(inputs), -1])


def place(run: list[Field], cells: tf.Tensor | Bag) -> tuple[tf.Tensor, tf.Tensor | None]:
    """A `Bag` or `(fields, batch)` -> rows within the field, and values, `(slots, batch)`."""
    return _PLACE[run[0].kind](run, cells)


def _hashed(fields: list[Field], hashes: tf.Tensor) -> tuple[tf.Tensor, None]:
    buckets = np.array([[field.rows - 1] for field in fields], np.int64)
    return (hashes % buckets + 1) * tf.cast(hashes != MISSING, tf.int64), None


def _listed(fields: list[Field], hashes: tf.Tensor) -> tuple[tf.Tensor, None]:
    """Row 1 is shared by every value that is not in the vocabulary."""
    known = tf.constant(np.array([[*(fields[0].vocabulary or []), 2**63 - 1]]))
    places = tf.raw_ops.LowerBound(sorted_inputs=known, values=hashes, out_type=tf.int64)
    rows = tf.where(tf.gather(known[0], places) == hashes, places + 2, 1)
    return rows * tf.cast(hashes != MISSING, tf.int64), None


def _bucketed(fields: list[Field], numbers: tf.Tensor) -> tuple[tf.Tensor, None]:
    boundaries = np.full((len(fields), max(field.rows for field in fields)), np.inf, np.float32)
    for row, field in zip(boundaries, fields, strict=True):
        row[: len(field.boundaries)] = field.boundaries
    below = tf.raw_ops.LowerBound(sorted_inputs=boundaries, values=numbers)
    return tf.where(tf.math.is_nan(numbers), 0, below + 1), None


def _scaled(fields: list[Field], numbers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    scalings = [list(dict(field.scaling or {}).values()) for field in fields]
    low, high, center, spread = np.array(scalings).T[..., None]
    missing = tf.math.is_nan(numbers)
    scaled = (tf.minimum(tf.maximum(squash(numbers), low), high) - center) / spread
    return tf.where(missing, 0, 1), tf.where(missing, 1.0, tf.cast(scaled, tf.float32))


def _multi(fields: list[Field], bag: Bag) -> tuple[tf.Tensor, tf.Tensor]:
    field = fields[0]
    locate = _hashed if field.vocabulary is None else _listed
    table_rows = tf.reshape(locate(fields, tf.expand_dims(bag.fingerprints, 0))[0], [-1])
    # Values that share a table row add their weights, or the row would be paired with itself.
    pairs, pair_of = tf.unique(tf.bitwise.left_shift(bag.rows, 32) + table_rows)
    rows, table_rows = tf.bitwise.right_shift(pairs, 32), tf.cast(pairs, tf.int32)
    lengths = tf.math.unsorted_segment_sum(tf.ones_like(rows), rows, bag.batch)
    weights = tf.math.unsorted_segment_sum(bag.weights, pair_of, tf.size(pairs))
    slots = tf.constant(np.arange(field.slots)[:, None])
    picks = tf.where(slots < lengths, tf.cumsum(lengths, exclusive=True) + slots + 1, 0)
    ids, values = (tf.gather(tf.pad(part, [[1, 0]]), picks) for part in (table_rows, weights))
    if field.settings.pooling == "mean":
        total = tf.reduce_sum(tf.cast(tf.abs(values), tf.float64), 0)
        values = tf.math.divide_no_nan(values, tf.cast(total, tf.float32))
    return ids, values


_PLACE = {
    "hashed": _hashed,
    "listed": _listed,
    "bucketed": _bucketed,
    "scaled": _scaled,
    "multi": _multi,
}
