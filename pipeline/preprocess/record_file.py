"""Writing one file of records."""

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
    """One record file, and the sums that describe its labels."""

    split: str
    name: str
    index: list[list[int]]  # each block's offset, bytes and rows
    checksum: int
    sums: np.ndarray  # weighted, of 1, the label, its square, and whether it is positive
    label_range: tuple[float, float]
    binary: bool
    magnitudes: np.ndarray  # of the labels
    unknown: np.ndarray  # for each slot, how often it has its field's unknown row
    schema: str  # the digest of the one that it was written under


class RecordFile:
    """The file appears when `stack` closes, unless that is by an error."""

    def __init__(
        self, split: str, number: int, job: PreprocessJob, schema: Schema, stack: ExitStack
    ) -> None:
        self.split, self.name = split, f"{split}-{number:05}.tfrecord"
        self.schema, self.layout = schema, job.data.layout
        self.stream = stack.enter_context(files.writing(f"{job.staging}/{self.name}"))
        self.size = self.checksum = 0
        self.index: list[list[int]] = []
        self.targets: list[Rows] = []
        self.unwritten: list[Rows] = []
        unknown_ids = [f.offset + UNKNOWN if f.has_unknown_row else -1 for f in schema.fields]
        self.unknown_ids = np.array(unknown_ids, np.int32)[schema.slot_fields]
        self.unknown = np.zeros(len(self.unknown_ids), int)

    def add(self, rows: Rows, picks: np.ndarray) -> None:
        """Write these rows in blocks of one size, however they arrive."""
        size = records.block_rows(self.schema)
        waiting = sum(len(part["label"]) for part in self.unwritten)
        *closing, rest = np.split(picks, range(size - waiting, len(picks) + 1, size))
        for block_picks in closing:
            self.write(concatenate([*self.unwritten, take(rows, block_picks)]))
            self.unwritten = []
        if len(rest):
            self.unwritten.append(take(rows, rest))

    def write(self, block: Rows) -> None:
        data = records.serialize(block, self.schema, self.layout)
        self.stream.write(data)
        if (unknown := block["ids"] == self.unknown_ids).any():
            self.unknown += unknown.sum(axis=0)
        self.index.append([self.size, len(data), len(block["label"])])
        self.size, self.checksum = self.size + len(data), google_crc32c.extend(self.checksum, data)
        self.targets.append({name: block[name] for name in block.keys() & {"label", "weight"}})

    def finish(self) -> WrittenFile:
        if self.unwritten:
            self.write(concatenate(self.unwritten))
        targets = concatenate(self.targets)
        labels, weights = targets["label"].astype(float), targets.get("weight", 1.0)
        terms = np.stack([np.ones(len(labels)), labels, labels**2, labels > 0])
        sums, extremes = (terms * weights).sum(axis=1), (labels.min(), labels.max())
        binary = bool(np.isin(labels, (-1, 0, 1)).all())
        described = sums, extremes, binary, magnitudes(labels), self.unknown, self.schema.digest
        return WrittenFile(self.split, self.name, self.index, self.checksum, *described)
