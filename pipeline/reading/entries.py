"""From rows of keyed entries, as in JSON Lines, libsvm and libffm, to columns."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.reading.coded import coded
from pipeline.reading.spans import coded_spans


class Entries(NamedTuple):
    texts: pa.Array  # of the distinct entries
    indices: np.ndarray  # for each entry of the file, its text
    rows: np.ndarray  # and its row
    row_count: int

    @classmethod
    def of(cls, data: np.ndarray, spans: np.ndarray, row_count: int) -> "Entries":
        """`spans` holds the entries' starts, ends and rows."""
        found = coded_spans(data, spans[0], spans[1])
        return cls(found.dictionary, found.indices.to_numpy(), spans[2], row_count)

    def columns(
        self, keys: np.ndarray, values: pa.Array, absent: list[str], join: bool = False
    ) -> list[pa.Array]:
        """A column for each of `absent`, which is the cell of a row that has no such entry.

        Each of `texts` has a value, and a key that is its column or one past the last. Of a key
        that a row repeats, the last value counts, or with `join` all of them.
        """
        count, keys = len(absent), keys.astype(np.uint16)
        order = np.argsort(keys, kind="stable")
        bounds = np.searchsorted(keys[order], np.arange(count + 1))
        ranks = np.empty(len(keys), np.int32)
        ranks[order] = 1 + np.arange(len(keys)) - bounds[keys[order]]
        cells, own_keys = np.zeros((count + 1, self.row_count), np.int32), keys[self.indices]
        cells[own_keys, self.rows] = ranks[self.indices]
        repeated = join & (np.bincount(own_keys, minlength=count + 1) > (cells > 0).sum(axis=1))
        return [
            self.joined(values, own_keys == key)
            if repeated[key]
            else coded(pa.concat_arrays([pa.array([absent[key]]), values.take(own)]), cells[key])
            for key, own in enumerate(np.split(order, bounds[1:])[:count])
        ]

    def joined(self, values: pa.Array, chosen: np.ndarray) -> pa.Array:
        """For each row the values of its `chosen` entries, with spaces between."""
        offsets = np.searchsorted(self.rows[chosen], np.arange(self.row_count + 1, dtype=np.int32))
        lists = pa.ListArray.from_arrays(
            offsets.astype(np.int32), values.take(self.indices[chosen])
        )
        return pc.binary_join(lists, " ")
