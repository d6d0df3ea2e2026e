"""The items that can be recommended, already encoded."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.features.records import FEATURES, Rows, concatenate, features_of, take
from pipeline.runtime import files


@dataclass
class Catalogue:
    names: list[str]  # the cells of `data.item`
    keys: np.ndarray  # their fingerprints, sorted
    counts: np.ndarray  # training rows
    rows: Rows  # the features of the item side

    def __len__(self) -> int:
        return len(self.keys)

    def index_of(self, keys: np.ndarray) -> np.ndarray:
        """Each fingerprint's item, or -1."""
        indices = np.searchsorted(self.keys, keys).clip(max=len(self) - 1)
        return np.where(self.keys[indices] == keys, indices, -1)

    def paired_with(self, contexts: Rows, items: np.ndarray, columns: Rows) -> Rows:
        """Each row of `contexts` with each of its `items`, `(rows, count)`, in those `columns`."""
        rows = features_of(contexts, np.arange(len(items)).repeat(items.shape[1]))
        for name, part in self.rows.items():
            rows[name][:, columns[name]] = part[items.ravel()]
        return rows

    def added_to(self, older: "Catalogue") -> "Catalogue":
        """The items of both. One that is in both keeps its fields and count from this one."""
        keys, picks = np.unique(np.concatenate([self.keys, older.keys]), return_index=True)
        names, counts = self.names + older.names, np.concatenate([self.counts, older.counts])
        rows = take(concatenate([self.rows, older.rows]), picks)
        return Catalogue([names[pick] for pick in picks], keys, counts[picks], rows)

    def save(self, folder: str) -> None:
        columns = {
            "name": pa.array(self.names, pa.string()),
            "key": self.keys,
            "count": self.counts,
        }
        for name, matrix in self.rows.items():
            columns[name] = pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])
        with files.writing(f"{folder}/catalogue.parquet") as stream:
            pq.write_table(pa.table(columns), stream)

    @classmethod
    def load(cls, folder: str) -> "Catalogue":
        table = pq.read_table(files.open_file(f"{folder}/catalogue.parquet"))
        rows = {
            name: np.array(table[name].combine_chunks().flatten()).reshape(len(table), -1)
            for name in FEATURES
            if name in table.column_names
        }
        return cls(
            table["name"].to_pylist(), table["key"].to_numpy(), table["count"].to_numpy(), rows
        )
