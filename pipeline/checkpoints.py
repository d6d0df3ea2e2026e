"""Checkpoint files, and a finished training. A training's folder holds:

schema.json, config.yaml
epoch-003-00000.npz     all state, as of that epoch and stretch
final.npz               in place of that, once an update has learned its held-out rows
trained.json            written last: the best epoch, and the history
"""

import json
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import BaseModel

from pipeline import files
from pipeline.errors import UserError
from pipeline.features.schema import Schema
from pipeline.model import Architecture, Model, build_head
from pipeline.runs.layout import TRAINING_MARKER

VERSION = 1
PIECE_FLOATS = 1 << 22
FINAL = "final.npz"

Arrays = Mapping[str, np.ndarray]


class Progress(BaseModel):
    """Where training stands."""

    version: int = VERSION
    epoch: int = 0
    stretch: int = 0
    rows: int = 0  # so far in this epoch, as are the next two
    loss: float = 0.0
    seconds: float = 0.0
    history: list[dict[str, Any]] = []
    best: int = 0  # an index into the history
    label_range: tuple[float, float] = (0.0, 0.0)

    @property
    def file_name(self) -> str:
        return f"epoch-{self.epoch:03}-{self.stretch:05}.npz"

    @property
    def best_file_name(self) -> str:
        return Progress(epoch=self.best + 1).file_name


class DamagedCheckpoint(UserError):
    pass


def _tables(model: Model, row_state: Arrays) -> Arrays:
    return {"weights": model.weights, "factors": model.factors, **row_state}


def save(
    path: str, progress: Progress, model: Model, row_state: Arrays, other_state: Arrays
) -> None:
    """Only rows that were ever used are stored, in pieces, so that memory does not double."""
    rows = np.flatnonzero(model.live).astype(np.int32)

    def entries() -> Iterator[tuple[str, np.ndarray]]:
        yield "progress", np.array(progress.model_dump_json())
        yield from {"rows": rows, "dense": model.dense, **other_state}.items()
        for name, table in _tables(model, row_state).items():
            step = PIECE_FLOATS // max(table.shape[1], 1)
            for start in range(0, len(rows), step):
                yield f"{name}/{start}", table.take(rows[start : start + step], 0)

    with files.writing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in entries():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array)


def restore(path: str, model: Model, row_state: Arrays, other_state: Arrays) -> Progress:
    """Fill the model and the given arrays. The archive's checksums reveal any damage."""
    tables = _tables(model, row_state)
    for table in tables.values():
        table[model.live] = 0
    model.live[:] = False
    try:
        with files.open_file(path) as file, np.lib.npyio.NpzFile(file) as archive:
            stored = json.loads(archive["progress"].item())
            files.check_version(stored["version"], VERSION, path)
            rows = archive["rows"]
            model.live[rows] = True
            for name, array in {"dense": model.dense, **other_state}.items():
                array[...] = archive[name]
            for name, table in tables.items():
                start = 0
                while start < len(rows):
                    piece = archive[f"{name}/{start}"]
                    table[rows[start : start + len(piece)]] = piece
                    start += len(piece)
    except (
        OSError,
        ValueError,
        KeyError,
        EOFError,
        NotImplementedError,
        zipfile.BadZipFile,
    ) as error:
        raise DamagedCheckpoint(f"the checkpoint {path} is damaged or missing ({error})") from None
    progress = Progress(**stored)
    model.label_range = progress.label_range
    return progress


@dataclass
class Trained:
    """A finished training."""

    folder: str
    reusable: Model | None = field(default=None, compare=False)  # already compiled and allocated

    @property
    def id(self) -> str:
        return self.folder.rpartition("/")[2]

    @property
    def finished(self) -> bool:
        return files.exists(f"{self.folder}/{TRAINING_MARKER}")

    def finish(self, summary: dict[str, Any]) -> None:
        files.write_json(f"{self.folder}/{TRAINING_MARKER}", {"version": VERSION} | summary)

    @property
    def has_learned_held_out(self) -> bool:
        return "held_out_rows_learned" in self.summary

    @cached_property
    def summary(self) -> dict[str, Any]:
        return files.read_versioned(f"{self.folder}/{TRAINING_MARKER}", VERSION)

    @cached_property
    def progress(self) -> Progress:
        return Progress(**self.summary["progress"])

    @property
    def architecture(self) -> Architecture:
        return Architecture(**self.summary["architecture"])

    @property
    def schema(self) -> Schema:
        return Schema.load(f"{self.folder}/schema.json")

    @property
    def checkpoint(self) -> str:
        name = FINAL if self.has_learned_held_out else self.progress.best_file_name
        return f"{self.folder}/{name}"

    @cached_property
    def model(self) -> Model:
        """The best state, ready to score."""
        architecture, schema, progress = self.architecture, self.schema, self.progress
        model = self.reusable or Model(architecture, schema, build_head(architecture, schema))
        try:
            restore(self.checkpoint, model, {}, {})
        except DamagedCheckpoint as error:
            raise UserError(
                f"{error}. Restore it, or delete {self.folder} to train again"
            ) from None
        model.recalibrate(*progress.history[progress.best].get("calibration", (1, 0)))
        return model
