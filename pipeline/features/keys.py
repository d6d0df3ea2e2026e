"""`keys.arrow`: the fingerprints that own a table row, and what is known of each.

The file lies beside its `schema.json`, and has a record batch for each field. A batch starts with
the admitted keys in rising order: the n-th has the id n + 2. Keys that wait for a row follow.
"""

import posixpath
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from pydantic import BaseModel, Field

from pipeline.errors import UserError
from pipeline.runtime import files

FILE_NAME = "keys.arrow"
UNKNOWN, FIRST_OWNED = 1, 2  # ids within a field; 0 means missing
# A day is a training: 0 is the first, and 1 its first update. `since` is when the key got its row.
COLUMNS = pa.schema(
    {"key": pa.int64(), "count": pa.int32(), "last_seen": pa.int32(), "since": pa.int32()}
)

Counts = dict[str, np.ndarray]


class KeySet(BaseModel):
    """One field's batch. The file is read when it is first needed."""

    batch: int
    admitted: int
    day: int
    digest: str = ""  # of the whole file
    path: str = Field(default="", exclude=True)
    held: Any = Field(default=None, exclude=True)  # the batch, once it must outlast the file

    def hold(self) -> None:
        self.held = self._batch().take(np.arange(self.admitted))

    def _batch(self) -> pa.RecordBatch:
        return (
            _read(self.path, self.digest).get_batch(self.batch) if self.held is None else self.held
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeySet) and self.model_dump() == other.model_dump()

    def counts(self, waiting: bool = False) -> Counts:
        """The columns of the admitted keys, or of the others."""
        batch = self._batch()
        return columns_of(batch[self.admitted :] if waiting else batch[: self.admitted])

    @property
    def keys(self) -> np.ndarray:
        return self.counts()["key"]

    def find(self, fingerprints: np.ndarray, absent: int = UNKNOWN) -> np.ndarray:
        """Each one's id within the field."""
        if not len(keys := self.keys):
            return np.full(fingerprints.shape, absent)
        ranks = np.searchsorted(keys, fingerprints)
        return np.where(keys.take(ranks, mode="clip") == fingerprints, ranks + FIRST_OWNED, absent)


def columns_of(table: pa.Table | pa.RecordBatch) -> Counts:
    return {name: table[name].to_numpy() for name in table.column_names}


def beside(schema_path: str) -> str:
    return posixpath.join(posixpath.dirname(files.absolute(schema_path)), FILE_NAME)


def write(path: str, fields: Iterable[pa.Table]) -> str:
    """Returns the file's digest."""
    with files.writing(path) as stream, pa.ipc.new_file(stream, COLUMNS) as writer:
        for table in fields:
            writer.write_batch(pa.record_batch([c.combine_chunks() for c in table], COLUMNS))
    return xxhash.xxh3_64_hexdigest(files.mapped(path))


@lru_cache(maxsize=3)
def _read(path: str, digest: str) -> pa.ipc.RecordBatchFileReader:
    if not files.exists(path) or xxhash.xxh3_64_hexdigest(data := files.mapped(path)) != digest:
        raise UserError(
            f"{path} is missing, damaged or of another schema. A schema.json needs the {FILE_NAME} "
            "that was beside it in the run's folder"
        )
    return pa.ipc.open_file(data)
