"""Encoded rows as TFRecords of `tf.train.Example`, and the manifest that indexes them."""

from __future__ import annotations

import copy
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import google_crc32c
import numpy as np
from pydantic import BaseModel

from pipeline.errors import UserError
from pipeline.features.schema import Schema
from pipeline.runs.ledger import InputFile
from pipeline.runtime import files
from pipeline.runtime.libraries import tf

VERSION = 3
SPLITS = ("train", "validation", "test")
INTAKE = "intake.json"

# `ids` and `values` are (rows, slots), `vectors` (rows, their lengths) and the others (rows,).
# Only `ids` and `label` are always present. `row` is the number by which a correction names a row.
Rows = dict[str, np.ndarray]
DTYPES = {"ids": "<i4", "group": "<i8", "item": "<i8", "row": "<i8"}
DTYPES |= dict.fromkeys(["values", "vectors", "label", "weight"], "<f4")
FEATURES = ("ids", "values", "vectors")
BLOCK_IDS = 1 << 16  # 256 KB: large enough to read efficiently, small enough to shuffle well
MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 16, 1024
HEADER_BYTES, CHECKSUM_BYTES = 12, 4  # of a TFRecord, whose header is a length and its checksum


class Targets(NamedTuple):
    """How a task's labels are read and stored."""

    binary: bool = False  # a label that is of neither class makes its row bad
    positives_only: bool = False  # rows are users' events, and any that is not positive is dropped


class Intake(BaseModel):
    """What became of the log's good rows, other than duplicates within it."""

    new: int = 0  # never received before
    repeated: int = 0  # received before, with the same label
    corrected: int = 0  # received before, with another label
    unmatched: int = 0  # late positives whose rows are unknown
    waiting: int = 0  # too young to learn, from this log and from earlier ones
    fault: str | None = None  # why the corrections look broken
    label_trend: tuple[float, float] | None = None  # oldest and newest rows' means, if they fall


def take(rows: Rows, which: np.ndarray | slice) -> Rows:
    return {name: column[which] for name, column in rows.items()}


def features_of(rows: Rows, picks: np.ndarray) -> Rows:
    """Return the picked rows with only their features, without labels or other targets."""
    return {name: rows[name].take(picks, 0) for name in FEATURES if name in rows}


def shuffled(rows: Rows, columns: Rows) -> Rows:
    """Return the features with `columns` permuted across rows, for permutation importance."""
    order = np.random.default_rng(0).permutation(len(rows["ids"]))
    permuted = features_of(rows, np.arange(len(order)))
    for name, part in permuted.items():
        part[:, columns[name]] = part[:, columns[name]][order]
    return permuted


def concatenate(parts: Sequence[Rows]) -> Rows:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def mean_label(split: dict) -> float:
    """Return the mean label from a split's part of the report. A class of -1 counts as 0."""
    return float(split["positive_share" if split["binary"] else "label_mean"])


def block_rows(schema: Schema) -> int:
    """Return the number of rows in a block, the unit in which training reads and shuffles."""
    padded_width = 1 << (schema.width - 1).bit_length()  # the next power of two
    return int(np.clip(BLOCK_IDS // padded_width, MIN_BLOCK_ROWS, MAX_BLOCK_ROWS))


def serialize(block: Rows, schema: Schema, layout: str) -> bytes:
    """Serialize one block as TFRecords."""
    examples = [_pack(block)] if layout == "packed" else _one_per_row(block, schema)
    return b"".join(frame(example.SerializeToString(deterministic=True)) for example in examples)


@dataclass(frozen=True)
class BlockRange:
    """The location of one block in a record file."""

    file: str
    offset: int
    size: int
    rows: int


class Records:
    """A published records folder."""

    retrains = False  # whether an update learns them from scratch, in place of continuing a model
    retention = 1.0  # the share of their weight that earlier rows keep when these are learned

    def __init__(self, folder: str) -> None:
        self.folder = folder
        path = f"{folder}/manifest.json"
        if not files.exists(path):
            raise UserError(f"there are no records in {folder}. Run `xfm preprocess` first")
        self.manifest = files.read_versioned(path, VERSION)
        self.id: str = self.manifest["id"]
        self.renumbering: np.ndarray | None = None  # maps stored ids to a model's ids

    def under(self, schema: Schema) -> Records:
        """Return a view of the same rows, with ids mapped to another schema's vocabularies."""
        if self.renumbering is None and schema == self.schema:
            return self
        view = copy.copy(self)
        view.renumbering = self.schema.ids_in(schema)
        return view

    def renumbered(self, rows: Rows) -> Rows:
        return rows if self.renumbering is None else rows | {"ids": self.renumbering[rows["ids"]]}

    @cached_property
    def schema(self) -> Schema:
        schema = Schema.load(f"{self.folder}/schema.json")
        if files.digest(files.read_json(f"{self.folder}/schema.json")) != self.manifest["schema"]:
            raise self._damaged("schema.json is not the schema that they were written with")
        return schema

    @cached_property
    def report(self) -> dict:
        return dict(files.read_json(f"{self.folder}/report.json"))

    @cached_property
    def source(self) -> dict:
        """The settings that these records were built from, and when."""
        return dict(files.read_json(f"{self.folder}/source.json"))

    @cached_property
    def intake(self) -> Intake:
        path = f"{self.folder}/{INTAKE}"
        return Intake(**files.read_json(path)) if files.exists(path) else Intake()

    @property
    def unseen(self) -> Records:
        """The rows that the model which a training starts from has not learned."""
        return self

    @property
    def key(self) -> str:
        """The records' cache key, which is their folder's name in the workdir."""
        return self.folder.rpartition("/")[2]

    def parsed(self, inputs: list[InputFile]) -> list[InputFile]:
        """Return the input files with their parse results, and the current paths from `inputs`."""
        if not files.exists(path := f"{self.folder}/inputs.json"):
            return inputs
        stored = [InputFile(**file) for file in files.read_json(path)]
        for file, now in zip(stored, inputs, strict=False):
            file.path, file.from_workdir = now.path, now.from_workdir
            file.withheld_days = now.withheld_days
        return stored

    def rows(self, split: str) -> int:
        return int(self.report["splits"][split]["rows"])

    @property
    def held_out(self) -> list[str]:
        """The splits other than `train` that have rows."""
        return [split for split in SPLITS[1:] if self.rows(split)]

    def split_ids(self, split: str) -> set[str]:
        """Return identifiers of a split's rows. Records that share one have the same rows there."""
        return {f"{each}/{split}" for each in self._row_ids}

    @cached_property
    def _row_ids(self) -> list[str]:
        """One id from the stored bytes, and one from the inputs and splits, ignoring the fields."""
        given = self.parsed([])
        inputs = [(f.split, f.content, f.learned_lines, *sorted(f.withheld_days)) for f in given]
        known = inputs and all(content for _, content, *_ in inputs)
        return [self.id, files.digest(inputs, self.report["splits"])] if known else [self.id]

    def sample(self, split: str, limit: int) -> Rows:
        """Return at most `limit` evenly spaced rows of the split."""
        stride = -(-self.rows(split) // limit)
        seen = 0
        parts = []
        for rows in self.stream(split):
            parts.append(take(rows, np.arange(-seen % stride, len(rows["label"]), stride)))
            seen += len(rows["label"])
        return concatenate(parts)

    def blocks(self, split: str) -> list[BlockRange]:
        indexes = self.manifest["splits"][split].items()
        return [BlockRange(name, *block) for name, index in indexes for block in index]

    def read(self, blocks: Sequence[BlockRange]) -> Rows:
        return self.renumbered(concatenate([self._read_block(block) for block in blocks]))

    def stream(self, split: str, blocks_at_once: int = 32) -> Iterator[Rows]:
        blocks = self.blocks(split)
        for start in range(0, len(blocks), blocks_at_once):
            yield self.read(blocks[start : start + blocks_at_once])

    def _read_block(self, block: BlockRange) -> Rows:
        try:
            with files.open_file(f"{self.folder}/{block.file}") as file:
                examples = list(_unframe(file.read_at(block.size, block.offset), block.size))
        except (OSError, ValueError, struct.error) as error:
            raise self._damaged(f"{block.file}: {error}") from None
        if self.manifest["layout"] == "packed":
            return _unpack(examples[0], block.rows)
        return _parse_rows(examples, self.schema)

    def _damaged(self, reason: str) -> UserError:
        return UserError(
            f"the records in {self.folder} are damaged ({reason}). Delete that folder and run again"
        )


def _checksum(data: bytes) -> bytes:
    """Return TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(record: bytes) -> bytes:
    """Wrap a record in TFRecord framing."""
    # TensorFlow's reader cannot start at an offset, nor its writer report one.
    length = struct.pack("<Q", len(record))
    return b"".join([length, _checksum(length), record, _checksum(record)])


def _unframe(data: bytes, size: int) -> Iterator[bytes]:
    position = 0
    while position < size:
        start = position + HEADER_BYTES
        end = start + struct.unpack_from("<Q", data, position)[0]
        record = data[start:end]
        if data[end : end + CHECKSUM_BYTES] != _checksum(record):
            raise ValueError("a checksum does not match")
        yield record
        position = end + CHECKSUM_BYTES


def _pack(rows: Rows) -> tf.train.Example:
    """Store a whole block in one Example, with each column as raw bytes."""
    example = tf.train.Example()
    for name, column in rows.items():
        stored = np.asarray(column, DTYPES[name]).tobytes()
        example.features.feature[name].bytes_list.value.append(stored)
    return example


def _unpack(record: bytes, count: int) -> Rows:
    features = tf.train.Example.FromString(record).features.feature
    return {
        name: np.frombuffer(feature.bytes_list.value[0], DTYPES[name]).reshape(
            (count, -1) if name in FEATURES else count
        )
        for name, feature in features.items()
    }


def _named_features(schema: Schema) -> Iterator[tuple[str, str, slice]]:
    """Yield each feature of the one-Example-per-row layout: its name, column and slots."""
    start = 0
    for field in schema.fields:
        slots = slice(start, start + field.slots)
        start += field.slots
        yield field.name, "ids", slots
        if field.has_values:
            yield f"{field.name}/values", "values", slots
    yield "vectors/all", "vectors", slice(0, schema.vector_length)
    for name in ("label", "weight", "group", "item", "row"):
        yield f"_{name}", name, slice(0, 1)


def _one_per_row(rows: Rows, schema: Schema) -> list[tf.train.Example]:
    examples = [tf.train.Example() for _ in rows["label"]]
    maps = [example.features.feature for example in examples]
    for name, column, slots in _named_features(schema):
        if column in rows:
            kind = "float_list" if DTYPES[column] == "<f4" else "int64_list"
            cells = rows[column].reshape(len(examples), -1)[:, slots].tolist()
            for features, cell in zip(maps, cells, strict=True):
                getattr(features[name], kind).value.extend(cell)
    return examples


def _parse_rows(records: list[bytes], schema: Schema) -> Rows:
    present = tf.train.Example.FromString(records[0]).features.feature
    named = [feature for feature in _named_features(schema) if feature[0] in present]
    specs = {
        name: tf.io.FixedLenFeature(
            [slots.stop - slots.start], tf.float32 if DTYPES[column] == "<f4" else tf.int64
        )
        for name, column, slots in named
    }
    parsed = tf.io.parse_example(records, specs)
    rows = {}
    for name, column, slots in named:
        if name.startswith("_"):
            rows[column] = parsed[name].numpy()[:, 0]
            continue
        if column not in rows:
            width = schema.vector_length if column == "vectors" else len(schema.slot_fields)
            rows[column] = np.ones((len(records), width), DTYPES[column])
        rows[column][:, slots] = parsed[name]
    return rows
