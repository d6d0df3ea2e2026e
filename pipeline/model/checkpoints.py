"""Checkpoint files, and a finished training. A training's folder holds:

schema.json, keys.arrow, config.yaml
catalogue.parquet, users.parquet, seen.parquet      with data.item
epoch-003-00000.npz     all state, as of that epoch and window
fitted.npz              replaces that file, if the trainer continued from its best epoch
refit-SPLIT.npz         after it has also learned that held-out split
scores-SPLIT.npz        its predictions on that split, from before
trained.json            written last: the history, and which checkpoint is the model
"""

import copy
import json
import zipfile
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from pydantic import BaseModel

from pipeline import migrations
from pipeline.errors import UserError
from pipeline.features.feedback import Feedback
from pipeline.features.records import Records
from pipeline.features.schema import Schema
from pipeline.model.architecture import Architecture
from pipeline.model.model import Model
from pipeline.model.table import VALUES
from pipeline.runs.layout import TRAINING_MARKER
from pipeline.runtime import files
from pipeline.runtime.threads import parallel_starmap

DAMAGE = OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile


class Progress(BaseModel):
    """Where training stands."""

    epoch: int = 0
    window: int = 0
    rows: int = 0  # so far in this epoch, as are the next two
    loss: float = 0.0
    seconds: float = 0.0
    history: list[dict[str, Any]] = []
    best: int = 0  # an index into the history
    label_range: tuple[float, float] = (0.0, 0.0)
    learned: list[str] = []  # the `Records.split_ids` of all rows that the model has learned

    @property
    def file_name(self) -> str:
        return f"epoch-{self.epoch:03}-{self.window:05}.npz"

    @property
    def best_file_name(self) -> str:
        return Progress(epoch=self.best + 1).file_name

    def of(self, model: Model) -> "Progress":
        """Return a copy with the model's `label_range` and `learned`."""
        known = {"label_range": model.label_range, "learned": sorted(model.learned)}
        return self.model_copy(update=known)


class DamagedCheckpoint(UserError):
    pass


class State:
    """What a checkpoint holds: a model, and the arrays that training's components declare.

    An array that is not `inherited` starts from zero in a training that continues this one.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.table_arrays = model, list(VALUES)
        self.arrays: dict[str, np.ndarray] = {}
        self.not_inherited: set[str] = set()
        self.add_dense("dense", model.dense)
        self.required = set(self.arrays)

    def add(self, name: str, array: np.ndarray, inherited: bool = True) -> np.ndarray:
        self.arrays[name] = array
        self.not_inherited |= set() if inherited else {name}
        return array

    def add_dense(
        self, name: str, flat: np.ndarray, start: int = 0, inherited: bool = True
    ) -> None:
        """Register a flat array laid out like `model.dense[start:]`, as one entry per weight."""
        for weight, view in self.model.by_name(flat, start).items():
            self.add(f"{name}/{weight}", view, inherited)

    def add_per_id(
        self, name: str, width: int, dtype: type = np.float32, inherited: bool = True
    ) -> np.ndarray:
        """Add a zeroed `(ids, width)` array, whose rows move when the ids are renumbered."""
        self.table_arrays.append(name)
        self.not_inherited |= set() if inherited else {name}
        return self.model.table.add(name, width, dtype)


def save(path: str, progress: Progress, state: State) -> None:
    about = progress.of(state.model).model_dump() | {"version": migrations.VERSIONS["checkpoint"]}
    small = {"progress": np.array(json.dumps(about)), **state.arrays}
    with files.writing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in chain(small.items(), state.model.table.pieces()):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array)


def check(path: str) -> None:
    """Read a checkpoint back, before the one that it replaces is deleted."""
    with files.on_disk(path) as file, zipfile.ZipFile(file) as archive:
        if archive.testzip():
            raise DamagedCheckpoint(f"the checkpoint {path} was not written whole")


class Snapshot:
    """A checkpoint in memory. Copying one there takes a tenth of the time of writing it."""

    def __init__(self, source: State) -> None:
        self.source, self.state, self.progress = source, copy.copy(source), Progress()
        self.state.arrays = {name: array.copy() for name, array in source.arrays.items()}
        self.state.model = copy.copy(source.model)
        self.state.model.table = source.model.table.blank()

    def take(self, progress: Progress) -> None:
        def arrays(state: State) -> list[np.ndarray]:
            table = state.model.table
            return [*table.arrays.values(), table.live, *state.arrays.values()]

        pairs = zip(arrays(self.state), arrays(self.source), strict=True)
        parallel_starmap(np.copyto, list(pairs), self.source.model.table.factors.size)
        self.progress, self.state.model.learned = progress.model_copy(), self.source.model.learned


def restore(path: str, state: State, renumbering: np.ndarray | None = None) -> Progress:
    """Fill the state. A component's array that the checkpoint lacks stays zero.

    Args:
        path: the checkpoint. The archive's checksums reveal any damage.
        state: what to fill.
        renumbering: maps stored ids to new ids. Given only when a new training inherits the state.
    """
    model, skipped = state.model, set() if renumbering is None else state.not_inherited
    try:
        with files.on_disk(path) as file, np.lib.npyio.NpzFile(file) as archive:
            stored = migrations.checkpoint(archive, path, model.dense_layout)
            progress = Progress(**json.loads(stored["progress"].item()))
            for name in (state.arrays.keys() & stored.keys() | state.required) - skipped:
                state.arrays[name][...] = stored[name]
            model.table.load(stored, set(state.table_arrays) - skipped, renumbering)
    except DAMAGE as error:
        raise DamagedCheckpoint(f"the checkpoint {path} is damaged or missing ({error})") from None
    model.label_range, model.learned = progress.label_range, set(progress.learned)
    return progress


class Summary(BaseModel):
    """`trained.json`."""

    version: int = migrations.VERSIONS["training"]
    architecture: Architecture
    progress: Progress  # at the end of fitting
    validation: dict[str, Any]  # the validation metrics, before any refit
    fitted: str | None  # file name of the checkpoint before any refit, or None if not kept
    checkpoint: str  # file name of the current model's checkpoint
    learned: list[str]  # as in `Progress`, for that checkpoint
    refitted: list[str] = []  # the held-out splits that it has learned since
    pending: list[list[str]] = []  # the refits still to do, each as a list of splits


@dataclass
class Trained:
    """A finished training, and the records that it was trained on if those are still there."""

    folder: str
    records: Records | None = None

    @property
    def id(self) -> str:
        return self.folder.rpartition("/")[2]

    @property
    def finished(self) -> bool:
        return files.exists(f"{self.folder}/{TRAINING_MARKER}")

    @cached_property
    def summary(self) -> Summary:
        return Summary(**migrations.read(f"{self.folder}/{TRAINING_MARKER}", "training"))

    def save(self, summary: Summary) -> None:
        files.write_json(f"{self.folder}/{TRAINING_MARKER}", summary.model_dump())
        self.summary = summary

    @property
    def progress(self) -> Progress:
        return self.summary.progress

    @property
    def checkpoint(self) -> str:
        return f"{self.folder}/{self.summary.checkpoint}"

    @cached_property
    def schema(self) -> Schema:
        return Schema.load(f"{self.folder}/schema.json")

    @property
    def learned(self) -> set[str]:
        splits = ["train", *self.summary.refitted]
        own = (self.records.split_ids(split) for split in splits if self.records)
        return set(self.summary.learned).union(*own)

    def has_learned(self, records: Records, split: str) -> bool:
        return not self.learned.isdisjoint(records.split_ids(split))

    def before(self, records: Records, split: str) -> "Trained | None":
        """The latest stored model of this training that has not learned those rows."""
        if not self.has_learned(records, split):
            return self
        if not (self.summary.fitted and self.summary.refitted):
            return None
        earlier, learned = replace(self), self.progress.learned
        changes = {"checkpoint": self.summary.fitted, "learned": learned, "refitted": []}
        earlier.summary = self.summary.model_copy(update=changes)
        return earlier.before(records, split)

    @cached_property
    def model(self) -> Model:
        """The model, restored from its checkpoint and calibrated."""
        architecture, schema = self.summary.architecture, self.schema
        model = Model(architecture, schema, architecture.build_head(schema))
        try:
            restore(self.checkpoint, State(model))
        except DamagedCheckpoint as error:
            raise UserError(
                f"{error}. Restore it, or delete {self.folder} to train again"
            ) from None
        model.feedback = Feedback.load(self.folder)
        return self.adopt(model)

    def adopt(self, model: Model) -> Model:
        """Calibrate `model`, which has the checkpoint's weights, and cache it as `self.model`."""
        model.recalibrate(*self.progress.history[self.progress.best].get("calibration", (1, 0)))
        model.learned, self.model = self.learned, model
        return model
