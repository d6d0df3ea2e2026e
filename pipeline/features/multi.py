"""Multi-valued fields, which have a list of optionally weighted categories per row."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pydantic

from pipeline.config import limits
from pipeline.config.section import require
from pipeline.features.categorical import Categorical
from pipeline.features.fingerprints import MISSING, as_tensor, fingerprint
from pipeline.features.keys import UNKNOWN
from pipeline.features.kind import Encoded
from pipeline.features.profiles import UNIT_MAGNITUDE, FieldProfile, magnitudes
from pipeline.features.schema import Field
from pipeline.reading import Column
from pipeline.reading.conversions import DECIMAL
from pipeline.reading.dictionaries import distinct_of
from pipeline.runtime.libraries import tf

MAX_WEIGHT = 1e6  # weights are clipped, so that their sums stay finite in float32
# Every row pays for every slot, so by default the rare longest lists are truncated.
LENGTH_QUANTILE = 0.999
MAX_SLOTS = 256
UNTRUNCATED_LENGTH = 16  # this many slots are cheap, so shorter lists are always kept whole
CACHED_VALUES = 1 << 17  # `tf.unique` is several times faster on inputs that fit the CPU cache


class Bag(NamedTuple):
    """A batch of lists in flattened (COO) form, ordered by row."""

    batch: Any  # the number of lists
    rows: Any  # (values,), as are the next two
    fingerprints: Any
    weights: Any

    @classmethod
    def of(cls, lists: pa.Array) -> Bag:
        rows = np.arange(len(lists)).repeat(np.diff(lists.offsets))
        return cls(len(lists), rows, *(part.to_numpy() for part in lists.flatten().flatten()))


class Multi(Categorical):
    """A list of categories. Each value takes one slot, and is encoded as in `Categorical`."""

    reads: ClassVar = "list"

    separator: Annotated[str, pydantic.Field(min_length=1)] = "|"
    weighted: bool = False
    pooling: Literal["sum", "mean"] = "mean"
    max_values: Annotated[int, pydantic.Field(ge=1, le=limits.SLOTS)] | None = None

    @pydantic.model_validator(mode="after")
    def _check_separator(self) -> Self:
        reason = "the separator of a weighted field cannot hold ':', which introduces the weight"
        require(not (self.weighted and ":" in self.separator), reason)
        return self

    order: ClassVar = 4
    family: ClassVar = None
    has_values: ClassVar = True

    def column_to_read(self, name: str) -> Column:
        return replace(super().column_to_read(name), separator=self.separator)

    def prepare(self, cells: tf.Tensor) -> Bag:
        """Split cells into values and weights, dropping empty values and those of weight 0."""
        indices, tokens, _ = tf.raw_ops.StringSplitV2(input=cells[0], sep=self.separator)
        weights = tf.ones_like(tokens, tf.float32)
        if self.weighted:
            names = tf.strings.regex_replace(tokens, rf":\s*{DECIMAL}\s*$", "", False)
            cut = tf.minimum(tf.strings.length(names) + 1, tf.strings.length(tokens))
            numbers = tf.strings.substr(tokens, cut, tf.fill(tf.shape(cut), -1))
            weights = tf.strings.to_number(tf.where(numbers == "", "1", numbers), tf.float64)
            weights = tf.cast(tf.clip_by_value(weights, -MAX_WEIGHT, MAX_WEIGHT), tf.float32)
            tokens = names
        hashes = fingerprint(tokens)
        kept = tf.where((hashes != MISSING) & (weights != 0))[:, 0]
        parts = (tf.gather(part, kept) for part in (indices[:, 0], hashes, weights))
        return Bag(tf.size(cells), *parts)

    def prepare_distinct(self, cells: pa.Array) -> pa.Array:
        """Prepare each distinct token once, since tokens repeat but whole lists rarely do."""
        lists = pc.split_pattern(cells, self.separator)
        tokens, indices = distinct_of(lists.values)
        _, kept, *parts = map(np.asarray, self.prepare(as_tensor(tokens)[None]))
        entries = pa.StructArray.from_arrays(parts, ["fingerprint", "weight"])
        entry_of = np.full(len(tokens), -1)
        entry_of[kept] = np.arange(len(kept))
        picks, offsets = entry_of[indices], lists.offsets.to_numpy()
        offsets = offsets - np.searchsorted(np.flatnonzero(picks < 0), offsets)
        return pa.LargeListArray.from_arrays(offsets, entries.take(picks[picks >= 0]))

    def profile(self, prepared: pa.Array, counts: np.ndarray, sample: np.ndarray) -> FieldProfile:
        bag = Bag.of(prepared)
        keys, numbers = distinct_of(pa.array(bag.fingerprints))
        pairs = np.sort(bag.rows << 32 | numbers)
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]  # a value counts once in a list
        sizes, used = np.bincount(pairs >> 32, minlength=len(prepared)), counts > 0
        lengths = np.bincount(sizes[used], counts[used], minlength=1)
        values = super().profile(keys, np.bincount(pairs & 0xFFFFFFFF, counts[pairs >> 32]), sample)
        totals: dict[str, Any] = {"rows": int(counts.sum()), "missing": int(lengths[0])}
        weights = magnitudes(bag.weights, counts[bag.rows]) if self.weighted else np.zeros(1)
        return replace(values, lengths=lengths, magnitudes=weights, **totals)

    def size(self, profile: FieldProfile) -> dict[str, Any]:
        usual = np.searchsorted(profile.lengths.cumsum(), LENGTH_QUANTILE * profile.lengths.sum())
        longest = len(profile.lengths) - 1
        # Weighted values are measurements, so truncating them loses more.
        limit = limits.SLOTS if self.weighted else MAX_SLOTS
        slots = int(np.clip(min(longest, max(usual, UNTRUNCATED_LENGTH)), 1, limit))
        sized = super().size(profile) | {"slots": self.max_values or slots}
        if self.weighted and self.pooling == "sum":
            median = np.searchsorted(profile.magnitudes.cumsum(), profile.magnitudes.sum() / 2)
            sized["scaling"] = {"typical": 2.0 ** (int(median) - UNIT_MAGNITUDE)}
        return sized

    def look_up(self, fields: list[Field], prepared: Bag) -> Encoded:
        ids = tf.reshape(super().look_up(fields, tf.expand_dims(prepared.fingerprints, 0))[0], [-1])
        ids = tf.cast(ids, tf.int64)
        if fields[0].key_set:
            # Distinct OOV values keep separate slots. Their temporary ids are negative as int32,
            # so the `maximum` below turns them back into the OOV id.
            ids = tf.where(ids == UNKNOWN, prepared.fingerprints % 2**31 + 2**31, ids)
        # Sum the weights of repeated ids, or an id would interact with itself.
        pairs, pair_of = tf.unique(tf.bitwise.left_shift(prepared.rows, 32) + ids)
        rows = tf.bitwise.right_shift(pairs, 32)
        ids = tf.maximum(tf.cast(pairs, tf.int32), UNKNOWN)
        lengths = tf.math.unsorted_segment_sum(tf.ones_like(rows), rows, prepared.batch)
        weights = tf.math.unsorted_segment_sum(prepared.weights, pair_of, tf.size(pairs))
        slots = tf.constant(np.arange(fields[0].slots)[:, None])
        picks = tf.where(slots < lengths, tf.cumsum(lengths, exclusive=True) + slots + 1, 0)
        ids, values = (tf.gather(tf.pad(part, [[1, 0]]), picks) for part in (ids, weights))
        if self.pooling == "mean":
            total = tf.reduce_sum(tf.cast(tf.abs(values), tf.float64), 0)
            values = tf.math.divide_no_nan(values, tf.cast(total, tf.float32))
        elif scaling := fields[0].scaling:  # a typical weight becomes 1, and huge ones grow slowly
            values = tf.asinh(tf.cast(values, tf.float64) / scaling["typical"]) / np.arcsinh(1)
            values = tf.cast(values, tf.float32)
        return ids, values

    def look_up_distinct(self, field: Field, prepared: pa.Array) -> Encoded:
        step = CACHED_VALUES // field.slots
        bags = (Bag.of(prepared[at : at + step]) for at in range(0, len(prepared) or 1, step))
        parts = [self.look_up([field], Bag(*map(tf.constant, bag))) for bag in bags]
        ids, values = (np.concatenate(part, axis=1) for part in zip(*parts, strict=True))
        return ids, values

    def example_cells(self, count: int) -> np.ndarray:
        return np.array([f"a{row}{self.separator}b{row}" for row in range(count)], object)

    def feature_spec(self) -> Any:
        return tf.io.VarLenFeature(tf.string)

    def from_example(self, parsed: Any) -> tf.Tensor:
        return tf.strings.reduce_join(tf.sparse.to_dense(parsed), 1, separator=self.separator)
