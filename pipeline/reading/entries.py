"""Pivot rows of `key:value` entries, as in libsvm and libffm, into columns."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.reading.dictionaries import dictionary_array, distinct_of
from pipeline.reading.framing import Piece


class Entries(NamedTuple):
    """The whitespace-separated entries of a piece of text, dictionary-encoded."""

    texts: pa.Array  # the distinct entries
    indices: np.ndarray  # each entry's index into `texts`
    rows: np.ndarray  # each entry's row
    row_count: int

    @classmethod
    def of(cls, piece: Piece, readable: np.ndarray) -> "Entries":
        """Split the `readable` records into entries, ignoring `#` comments."""
        text = piece.text_of(readable)
        if (piece.data[: piece.bounds[-1]] == ord("#")).any():
            text = pc.list_element(pc.split_pattern(text, "#", max_splits=1), 0)
        words = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(text))
        texts, indices = distinct_of(words.values)
        rows = np.flatnonzero(readable).repeat(np.diff(words.offsets))
        kept = indices != pc.index(texts, "").as_py()  # a blank line splits into one empty word
        return cls(texts, indices[kept], rows[kept], len(readable))

    def columns(self, keys: np.ndarray, values: pa.Array, absent: list[str]) -> list[pa.Array]:
        """Build one column per key. If a row repeats a key, its values are joined by spaces.

        Args:
            keys: the column index for each of `texts`, or `len(absent)` to ignore it.
            values: the value for each of `texts`.
            absent: for each column, the value of rows that have no entry for it.
        """
        count, keys = len(absent), keys.astype(np.uint16)
        order = np.argsort(keys, kind="stable")
        bounds = np.searchsorted(keys[order], np.arange(count + 1))
        # Each value's index in its column's dictionary, where 0 is the `absent` value.
        ranks = np.empty(len(keys), np.int32)
        ranks[order] = 1 + np.arange(len(keys)) - bounds[keys[order]]
        entry_keys = keys[self.indices]
        cells = np.zeros((count + 1, self.row_count), np.int32)
        cells[entry_keys, self.rows] = ranks[self.indices]
        repeated = np.bincount(entry_keys, minlength=count + 1) > (cells > 0).sum(axis=1)
        return [
            self.joined(values, entry_keys == key, absent[key])
            if repeated[key]
            else dictionary_array(
                pa.concat_arrays([pa.array([absent[key]]), values.take(texts)]), cells[key]
            )
            for key, texts in enumerate(np.split(order, bounds[1:])[:count])
        ]

    def joined(self, values: pa.Array, chosen: np.ndarray, absent: str = "") -> pa.Array:
        """Join the values of each row's `chosen` entries with spaces."""
        offsets = np.searchsorted(self.rows[chosen], np.arange(self.row_count + 1, dtype=np.int32))
        lists = pa.ListArray.from_arrays(
            offsets.astype(np.int32), values.take(self.indices[chosen])
        )
        return pc.if_else(np.diff(offsets) > 0, pc.binary_join(lists, " "), absent)
