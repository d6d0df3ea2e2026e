"""`keys.arrow`: each field's vocabulary of fingerprints ("keys"), with their counts.

The file is next to its `schema.json`, and has one record batch per field. A batch starts with the
keys in the vocabulary, in ascending order, and the n-th has the id n + 2. They are followed by the
"waiting" keys, which are counted but have not reached `min_count`.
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
# Ids within a field: 0 is missing, 1 is out of vocabulary (OOV), and the vocabulary starts at 2.
UNKNOWN, FIRST_VOCABULARY_ID = 1, 2
# `last_seen` and `since` (when the key joined the vocabulary) are training numbers: 0 is the first
# training, and 1 is its first update.
COLUMNS = pa.schema(
    {"key": pa.int64(), "count": pa.int32(), "last_seen": pa.int32(), "since": pa.int32()}
)

Counts = dict[str, np.ndarray]


class KeySet(BaseModel):
    """One field's vocabulary: a batch of `keys.arrow`, which is read on first use."""

    batch: int
    admitted: int  # the size of the vocabulary
    day: int  # the number of the training that wrote it
    digest: str = ""  # of the whole file
    path: str = Field(default="", exclude=True)
    held: Any = Field(default=None, exclude=True)  # the in-memory copy made by `hold`

    def hold(self) -> None:
        """Copy the vocabulary into memory, so that it outlives the file."""
        self.held = self._batch().take(np.arange(self.admitted))

    def _batch(self) -> pa.RecordBatch:
        return (
            _read(self.path, self.digest).get_batch(self.batch) if self.held is None else self.held
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KeySet) and self.model_dump() == other.model_dump()

    def counts(self, waiting: bool = False) -> Counts:
        """Return the columns of the keys in the vocabulary, or of the waiting keys."""
        batch = self._batch()
        return columns_of(batch[self.admitted :] if waiting else batch[: self.admitted])

    @property
    def keys(self) -> np.ndarray:
        return self.counts()["key"]

    def find(self, fingerprints: np.ndarray, absent: int = UNKNOWN) -> np.ndarray:
        """Return each fingerprint's id within the field, or `absent` if it is OOV."""
        if not len(keys := self.keys):
            return np.full(fingerprints.shape, absent)
        ranks = np.searchsorted(keys, fingerprints)
        return np.where(
            keys.take(ranks, mode="clip") == fingerprints, ranks + FIRST_VOCABULARY_ID, absent
        )


def columns_of(table: pa.Table | pa.RecordBatch) -> Counts:
    return {name: table[name].to_numpy() for name in table.column_names}


def beside(schema_path: str) -> str:
    """Return the path of the `keys.arrow` that belongs to a `schema.json`."""
    return posixpath.join(posixpath.dirname(files.absolute(schema_path)), FILE_NAME)


def write(path: str, fields: Iterable[pa.Table]) -> str:
    """Write one batch per field, and return the file's digest."""
    with files.writing(path) as stream, pa.ipc.new_file(stream, COLUMNS) as writer:
        for table in fields:
            writer.write_batch(pa.record_batch([c.combine_chunks() for c in table], COLUMNS))
    return xxhash.xxh3_64_hexdigest(files.read_mapped(path))


@lru_cache(maxsize=3)
def _read(path: str, digest: str) -> pa.ipc.RecordBatchFileReader:
    if files.exists(path):
        data = files.read_mapped(path)
        if xxhash.xxh3_64_hexdigest(data) == digest:
            return pa.ipc.open_file(data)
    raise UserError(
        f"{path} is missing, damaged or from another schema. Copy the {FILE_NAME} that is next to "
        "the schema.json in the run's folder"
    )
