"""Checkpoint files, and a finished training. A training's folder holds:

schema.json, keys.arrow, config.yaml
catalogue.parquet, users.parquet, seen.parquet      with data.item
epoch-003-00000.npz     all state, as of that epoch and window
final.npz               in place of that, after Gibbs sampling or learning held-out rows too
trained.json            written last: the best epoch, and the history
"""

import copy
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from pydantic import AliasChoices, BaseModel, Field

from pipeline.errors import UserError
from pipeline.features.feedback import Feedback
from pipeline.features.schema import Schema
from pipeline.model.architecture import Architecture
from pipeline.model.model import Model
from pipeline.model.table import OPTIONAL
from pipeline.runs.layout import TRAINING_MARKER
from pipeline.runtime import files
from pipeline.runtime.threads import together

VERSION, CHECKPOINT_VERSION = 1, 2  # of trained.json, and of the .npz files
DAMAGE = OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile
FINAL = "final.npz"

Arrays = Mapping[str, np.ndarray]


class Progress(BaseModel):
    """Where training stands."""

    version: int = VERSION
    epoch: int = 0
    window: int = Field(default=0, validation_alias=AliasChoices("window", "stretch"))
    rows: int = 0  # so far in this epoch, as are the next two
    loss: float = 0.0
    seconds: float = 0.0
    history: list[dict[str, Any]] = []
    best: int = 0  # an index into the history
    label_range: tuple[float, float] = (0.0, 0.0)

    @property
    def file_name(self) -> str:
        return f"epoch-{self.epoch:03}-{self.window:05}.npz"

    @property
    def best_file_name(self) -> str:
        return Progress(epoch=self.best + 1).file_name


class DamagedCheckpoint(UserError):
    pass


def _named(model: Model, state: Arrays) -> Arrays:
    """The dense weights and `state`. Whatever lies as the weights do is split by their names."""
    parts, flat = dict(state), {"dense": (model.dense, 0)}
    if "waiting_dense" in parts:
        flat["waiting_dense"] = parts.pop("waiting_dense"), 0
    if "dense_state" in parts:  # Adam's two moments of all but the bias, and then its step count
        adam = parts.pop("dense_state")[0]
        means, squares = adam[:-1].reshape(2, -1)
        flat |= {"dense_means": (means, 1), "dense_squares": (squares, 1)}
        parts["dense_steps"] = adam[-1:]
    for key, (array, start) in flat.items():
        parts |= {f"{key}/{name}": view for name, view in model.by_name(array, start).items()}
    return parts


def save(path: str, progress: Progress, model: Model, state: Arrays) -> None:
    text = progress.model_copy(update={"version": CHECKPOINT_VERSION}).model_dump_json()
    small = {"progress": np.array(text), **_named(model, state)}
    with files.writing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in chain(small.items(), model.table.pieces()):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array)


class Snapshot:
    """A checkpoint in memory. Copying one there takes a tenth of the time of writing it."""

    def __init__(self, model: Model, state: Arrays) -> None:
        self.source, self.model, self.progress = (model, state), copy.copy(model), Progress()
        self.model.table, self.model.dense = model.table.blank(), model.dense.copy()
        self.state = {name: array.copy() for name, array in state.items()}

    def take(self, progress: Progress) -> None:
        def arrays(model: Model, state: Arrays) -> list[np.ndarray]:
            return [*model.table.arrays.values(), model.table.live, model.dense, *state.values()]

        pairs = zip(arrays(self.model, self.state), arrays(*self.source), strict=True)
        together(np.copyto, list(pairs), self.model.table.factors.size)
        self.progress = progress.model_copy()


def restore(
    path: str,
    model: Model,
    state: Arrays,
    skipping: tuple[str, ...] = (),
    renumbering: np.ndarray | None = None,
) -> Progress:
    """Fill the model and `state`, except arrays whose names start with one of `skipping`.

    The archive's checksums reveal any damage.
    """
    try:
        with files.on_disk(path) as file, np.lib.npyio.NpzFile(file) as archive:
            stored = json.loads(archive["progress"].item())
            if stored["version"] == 1:  # it has the dense weights end to end, in Keras's order
                arrays: Arrays = {"dense": model.dense, **state}
            else:
                files.check_version(stored["version"], CHECKPOINT_VERSION, path)
                arrays = _named(model, state)
            for name in (name for name in arrays if not name.startswith(skipping)):
                if name in archive or not name.startswith(OPTIONAL):
                    arrays[name][...] = archive[name]
            model.table.load(archive, skipping, renumbering)
    except DAMAGE as error:
        raise DamagedCheckpoint(f"the checkpoint {path} is damaged or missing ({error})") from None
    progress = Progress(**stored | {"version": VERSION})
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

    @property
    def has_learned_validation(self) -> bool:
        return "validation_rows_learned" in self.summary

    @property
    def validation(self) -> dict[str, Any]:
        """The metrics on the validation rows, from before any of those were learned."""
        progress = self.progress
        return dict(self.summary.get("sampled") or progress.history[progress.best]["validation"])

    @property
    def unseen_splits(self) -> list[str]:
        """Those on which the model can still be measured, up to an update's last pass."""
        return ["test"] if self.has_learned_validation else ["validation", "test"]

    @cached_property
    def summary(self) -> dict[str, Any]:
        return files.read_versioned(f"{self.folder}/{TRAINING_MARKER}", VERSION)

    @cached_property
    def progress(self) -> Progress:
        return Progress(**self.summary["progress"])

    @property
    def architecture(self) -> Architecture:
        return Architecture(**self.summary["architecture"])

    @cached_property
    def schema(self) -> Schema:
        return Schema.load(f"{self.folder}/schema.json")

    @property
    def checkpoint(self) -> str:
        final = (
            self.has_learned_held_out or self.has_learned_validation or "sampled" in self.summary
        )
        name = FINAL if final else self.progress.best_file_name
        return f"{self.folder}/{name}"

    @cached_property
    def model(self) -> Model:
        """The best state, ready to score."""
        architecture, schema, progress = self.architecture, self.schema, self.progress
        model = self.reusable or Model(architecture, schema, architecture.build_head(schema))
        model.table.drop_state()
        try:
            restore(self.checkpoint, model, {})
        except DamagedCheckpoint as error:
            raise UserError(
                f"{error}. Restore it, or delete {self.folder} to train again"
            ) from None
        model.feedback = model.feedback or Feedback.load(self.folder)
        model.recalibrate(*progress.history[progress.best].get("calibration", (1, 0)))
        return model
