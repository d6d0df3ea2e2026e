"""From rows of keyed entries, as in libsvm and libffm, to columns."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.reading.dictionaries import coded, distinct_of
from pipeline.reading.framing import Piece


class Entries(NamedTuple):
    texts: pa.Array  # of the distinct entries
    indices: np.ndarray  # for each entry of the file, its text
    rows: np.ndarray  # and its row
    row_count: int

    @classmethod
    def of(cls, piece: Piece, readable: np.ndarray) -> "Entries":
        """The words of those records, up to any `#`."""
        text = piece.text_of(readable)
        if (piece.data[: piece.bounds[-1]] == ord("#")).any():
            text = pc.list_element(pc.split_pattern(text, "#", max_splits=1), 0)
        words = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(text))
        texts, indices = distinct_of(words.values)
        rows = np.flatnonzero(readable).repeat(np.diff(words.offsets))
        kept = indices != pc.index(texts, "").as_py()  # a blank line splits into one empty word
        return cls(texts, indices[kept], rows[kept], len(readable))

    def columns(self, keys: np.ndarray, values: pa.Array, absent: list[str]) -> list[pa.Array]:
        """A column for each of `absent`, which is the cell of a row that has no such entry.

        Each of `texts` has a value, and a key that is its column or one past the last. Of a key
        that a row repeats, all values count.
        """
        count, keys = len(absent), keys.astype(np.uint16)
        order = np.argsort(keys, kind="stable")
        bounds = np.searchsorted(keys[order], np.arange(count + 1))
        ranks = np.empty(len(keys), np.int32)
        ranks[order] = 1 + np.arange(len(keys)) - bounds[keys[order]]
        cells, entry_keys = np.zeros((count + 1, self.row_count), np.int32), keys[self.indices]
        cells[entry_keys, self.rows] = ranks[self.indices]
        repeated = np.bincount(entry_keys, minlength=count + 1) > (cells > 0).sum(axis=1)
        return [
            self.joined(values, entry_keys == key, absent[key])
            if repeated[key]
            else coded(pa.concat_arrays([pa.array([absent[key]]), values.take(texts)]), cells[key])
            for key, texts in enumerate(np.split(order, bounds[1:])[:count])
        ]

    def joined(self, values: pa.Array, chosen: np.ndarray, absent: str = "") -> pa.Array:
        """For each row the values of its `chosen` entries, with spaces between."""
        offsets = np.searchsorted(self.rows[chosen], np.arange(self.row_count + 1, dtype=np.int32))
        lists = pa.ListArray.from_arrays(
            offsets.astype(np.int32), values.take(self.indices[chosen])
        )
        return pc.if_else(np.diff(offsets) > 0, pc.binary_join(lists, " "), absent)
