"""The encoded items that can be recommended, and the encoded users that are known."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.features.records import FEATURES, Rows, concatenate, features_of, take
from pipeline.runtime import files

ITEMS, USERS = "catalogue.parquet", "users.parquet"


@dataclass
class Catalogue:
    """Items or users ("members") with their encoded features, sorted by fingerprint."""

    names: pa.Array  # the cells of `data.item` or `data.group`
    keys: np.ndarray  # their fingerprints, sorted
    counts: np.ndarray  # the number of training rows of each
    rows: Rows  # their item or context features; undefined for a member whose name is ""
    listed: np.ndarray  # false for an item that a side table no longer has

    @classmethod
    def of_keys(cls, keys: np.ndarray, rows: Rows) -> "Catalogue":
        """Return a catalogue of members that have no names or counts."""
        count = len(keys)
        return cls(pa.repeat("", count), keys, np.zeros(count, int), rows, np.ones(count, bool))

    def __len__(self) -> int:
        return len(self.keys)

    def index_of(self, keys: np.ndarray) -> np.ndarray:
        """Return each fingerprint's index, or -1 if it is absent."""
        if not len(self):
            return np.full(len(keys), -1)
        indices = np.searchsorted(self.keys, keys).clip(max=len(self) - 1)
        return np.where(self.keys[indices] == keys, indices, -1)

    def only(self, picks: np.ndarray) -> "Catalogue":
        """Return the members at these indices."""
        parts = self.keys[picks], self.counts[picks], take(self.rows, picks), self.listed[picks]
        return Catalogue(self.names.take(picks), *parts)

    def paired_with(self, contexts: Rows, items: np.ndarray, columns: Rows) -> Rows:
        """Return a row of features for each pair of a context and one of its items.

        `items` has the shape `(contexts, count)`. `columns` locates the item features in a row.
        """
        rows = features_of(contexts, np.arange(len(items)).repeat(items.shape[1]))
        for name, part in self.rows.items():
            rows[name][:, columns[name]] = part[items.ravel()]
        return rows

    def renumbered(self, ids: np.ndarray) -> "Catalogue":
        """Return a copy in which each feature id `i` is replaced by `ids[i]`."""
        return replace(self, rows=self.rows | {"ids": ids[self.rows["ids"]]}) if self.rows else self

    def added_to(self, older: "Catalogue") -> "Catalogue":
        """Return the union, with counts summed. For a shared member, this one's features win."""
        if not (len(older) and len(self)):
            return self if len(self) else older
        arrays = (
            [getattr(c, name) for c in (self, older)] for name in ("keys", "counts", "listed")
        )
        keys, counts, listed = map(np.concatenate, arrays)
        names = pa.concat_arrays([self.names, older.names])
        rows = concatenate([self.rows, older.rows or take(self.rows, np.zeros(len(older), int))])
        _, picks, positions = np.unique(keys, return_index=True, return_inverse=True)
        both = Catalogue(names, keys, counts, rows, listed).only(picks)
        return replace(both, counts=np.bincount(positions, counts).astype(int))

    def save(self, path: str) -> None:
        columns = {
            "name": self.names,
            "key": self.keys,
            "count": self.counts,
            "listed": self.listed,
        }
        for name, matrix in self.rows.items():
            columns[name] = pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])
        with files.writing(path) as stream:
            pq.write_table(pa.table(columns), stream)

    @classmethod
    def load(cls, path: str) -> "Catalogue":
        """Read a catalogue, or return an empty one if the file does not exist."""
        if not files.exists(path):
            return cls.of_keys(np.zeros(0, np.int64), {})
        table = pq.read_table(files.open_file(path))
        columns = {name: table[name].combine_chunks() for name in table.column_names}
        rows = {
            name: np.array(columns[name].flatten()).reshape(
                len(table), columns[name].type.list_size
            )
            for name in FEATURES
            if name in columns
        }
        listed = np.array(columns.get("listed", np.ones(len(table), bool)))
        return cls(
            columns["name"], np.array(columns["key"]), np.array(columns["count"]), rows, listed
        )
