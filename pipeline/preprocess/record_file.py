"""Writes one TFRecord file, and collects statistics of its rows."""

from contextlib import ExitStack
from dataclasses import dataclass

import google_crc32c
import numpy as np

from pipeline.features import records
from pipeline.features.keys import UNKNOWN
from pipeline.features.profiles import magnitudes
from pipeline.features.records import Rows, concatenate, take
from pipeline.features.schema import Schema
from pipeline.preprocess.job import PreprocessJob
from pipeline.runtime import files


@dataclass(frozen=True)
class WrittenFile:
    """The index and the statistics of one record file."""

    split: str
    name: str
    index: list[list[int]]  # each block's offset, bytes and rows
    checksum: int
    sums: np.ndarray  # weighted sums of 1, label, label squared, and (label > 0)
    label_range: tuple[float, float]
    binary: bool
    magnitudes: np.ndarray  # log2 histogram of the labels
    oov_counts: np.ndarray  # per slot: the rows that have the out-of-vocabulary (OOV) id
    schema: str  # the digest of the schema that encoded the rows


class RecordFile:
    """A writer whose file appears atomically when `stack` closes without an error."""

    def __init__(
        self, split: str, number: int, job: PreprocessJob, schema: Schema, stack: ExitStack
    ) -> None:
        self.split, self.name = split, f"{split}-{number:05}.tfrecord"
        self.schema, self.layout = schema, job.data.layout
        self.stream = stack.enter_context(files.writing(f"{job.staging}/{self.name}"))
        self.size = self.checksum = 0
        self.index: list[list[int]] = []
        self.targets: list[Rows] = []
        self.pending: list[Rows] = []
        oov_ids = [f.offset + UNKNOWN if f.has_oov_id else -1 for f in schema.fields]
        self.oov_ids = np.array(oov_ids, np.int32)[schema.slot_fields]
        self.oov_counts = np.zeros(len(self.oov_ids), int)

    def add(self, rows: Rows, picks: np.ndarray) -> None:
        """Buffer the picked rows, and write each block as soon as it is full."""
        size = records.block_rows(self.schema)
        pending_rows = sum(len(part["label"]) for part in self.pending)
        *full_blocks, rest = np.split(picks, range(size - pending_rows, len(picks) + 1, size))
        for block_picks in full_blocks:
            self.write(concatenate([*self.pending, take(rows, block_picks)]))
            self.pending = []
        if len(rest):
            self.pending.append(take(rows, rest))

    def write(self, block: Rows) -> None:
        data = records.serialize(block, self.schema, self.layout)
        self.stream.write(data)
        is_oov = block["ids"] == self.oov_ids
        if is_oov.any():
            self.oov_counts += is_oov.sum(axis=0)
        self.index.append([self.size, len(data), len(block["label"])])
        self.size += len(data)
        self.checksum = google_crc32c.extend(self.checksum, data)
        self.targets.append({name: block[name] for name in block.keys() & {"label", "weight"}})

    def finish(self) -> WrittenFile:
        if self.pending:
            self.write(concatenate(self.pending))
        targets = concatenate(self.targets)
        labels, weights = targets["label"].astype(float), targets.get("weight", 1.0)
        terms = np.stack([np.ones(len(labels)), labels, labels**2, labels > 0])
        return WrittenFile(
            split=self.split,
            name=self.name,
            index=self.index,
            checksum=self.checksum,
            sums=(terms * weights).sum(axis=1),
            label_range=(labels.min(), labels.max()),
            binary=bool(np.isin(labels, (-1, 0, 1)).all()),
            magnitudes=magnitudes(labels),
            oov_counts=self.oov_counts,
            schema=self.schema.digest,
        )
