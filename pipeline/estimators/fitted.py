"""A trained model that is held in memory and leaves no files behind."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.features.encoder import Encoder
from pipeline.features.fingerprints import as_tensor, fingerprint
from pipeline.features.schema import Field
from pipeline.lifecycle import steps
from pipeline.lifecycle.check import find_leak, worse_than_baseline
from pipeline.lifecycle.plan import Plan, planning, update_config
from pipeline.model.checkpoints import Trained
from pipeline.model.model import Model
from pipeline.reading import Block, cells
from pipeline.reading.block import locate
from pipeline.reading.conversions import DECIMAL
from pipeline.reading.dictionaries import distinct_of
from pipeline.reading.parquet import leaves
from pipeline.runs.layout import EXPORT_MARKER
from pipeline.runs.ledger import Version
from pipeline.runs.run import Run
from pipeline.runtime import files
from pipeline.runtime.process import library_settings
from pipeline.serving.batch import Scorer
from pipeline.serving.signatures import explained
from pipeline.serving.writing import write_export

BATCH_ROWS = 1 << 16  # large, to spread the overhead of running the encoder eagerly


class Fitted(Scorer):
    """Scores with the same readers and encoder as an export, but eagerly, with no SavedModel."""

    is_incremental = False  # whether `partial_fit` made it

    def __init__(self, config: Config, table: pa.Table, earlier: "Fitted | None" = None) -> None:
        """Train the model, or update `earlier`. `table` holds the rows of the config's files."""
        if earlier:
            earlier.restore_run(config)
        with planning(config, build=True) as planner:
            if earlier:
                today = update_config(config, config.data.train)
                plan = planner.exclusive(partial(planner.update, today, force=True))
            else:
                plan = planner.exclusive(planner.plan)
            steps.train(plan)
            trained, self.config = plan.trained, config
            self.fault = find_leak(plan) or worse_than_baseline(plan)
            self.run_files = _needed_by_update(plan)
        names = files.children(trained.folder)
        needed = (n for n in names if n == trained.summary.checkpoint or not n.endswith(".npz"))
        self.stored = {name: files.read_bytes(f"{trained.folder}/{name}") for name in needed}
        metrics = {"validation": trained.summary.validation}
        self.entry = plan.entry.model_copy(update={"metrics": metrics, "inputs": []})
        self._set_model(trained.model)
        typed = self.read_table(table).table
        self.values = {
            f.name: _distinct(typed[f.name], f)
            for f in self.model.schema.fields
            if f.settings.reads in ("text", "list") and not f.settings.parts
        }
        for name, known in earlier.values.items() if earlier else ():
            self.values[name] = pa.concat_arrays([known, self.values[name]]).unique()

    def restore_run(self, config: Config) -> None:
        """Write this model's run into the config's empty workdir, to update it there."""
        run = Run.of(config)
        run.open_for_writing(config)
        run.save(self.entry.model_copy(update={"parent": None}))  # if `run_files` has no ledger
        for path, content in self.run_files.items():
            files.write_bytes(f"{config.workdir}/{path}", content)
        for name, content in self.stored.items():
            files.write_bytes(f"{run.folder.training(self.entry.id)}/{name}", content)
        with run.changing_versions() as versions:
            versions.versions = [Version(number=1, entry=self.entry.id, export={})]
            versions.served = 1

    def _set_model(self, model: Model) -> None:
        for key_set in model.schema.key_sets:
            key_set.hold()
        self.model = model
        self.about = {"batch_rows": BATCH_ROWS, "keys": {}, "primitives": []}
        self.encode = Encoder(model.schema)
        self.choose_columns(self.config, model.schema)

    def __getstate__(self) -> dict[str, Any]:
        names = ["config", "entry", "fault", "stored", "values"]
        # Only a model that is learning incrementally takes its training rows with it.
        names += ["run_files"] if self.is_incremental else []
        return {name: vars(self)[name] for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"run_files": {}, "is_incremental": "run_files" in state} | state)
        with self._on_disk() as trained:
            self._set_model(trained.model)

    @contextmanager
    def _on_disk(self) -> Iterator[Trained]:
        """Write the stored files to a temporary folder, and yield them as a training."""
        with library_settings(), TemporaryDirectory() as folder:
            for name, content in self.stored.items():
                files.write_bytes(f"{folder}/{self.entry.id}/{name}", content)
            yield Trained(f"{folder}/{self.entry.id}")

    def read_table(self, table: pa.Table) -> Block:
        known = leaves(table, [column.source for column in self.columns])
        positions = locate(self.columns, [leaf.name for leaf in known], "X")
        found = pa.table({source: known[at].cells for source, at in positions.items()})
        return cells.typed(Block(found, np.arange(len(table))), self.columns, self.data)

    def run(self, signature: str, table: pa.Table, step: int) -> dict[str, np.ndarray]:
        model, results = self.model, []
        for start in range(0, len(table), step):
            encoded = self.encode(self.tensors(table.slice(start, step)))
            rows = {name: part.numpy() for name, part in encoded.items()}
            if signature == "explain":
                model.update_head()
                results.append(
                    explained(model, model.schema.fields, encoded["ids"], model.gather(rows))
                )
            else:  # float64, since a float32 sigmoid's last bit depends on the row's position
                results.append({"score": model.link(model.logits(rows).astype(float))})
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def predict(self, table: pa.Table) -> np.ndarray:
        block = self.read_table(table)
        for row, reason in sorted(block.rejects.items()):
            raise UserError(f"cannot score row {row}: {reason}")
        if not len(table):
            return np.zeros(0)
        return self.scores(block.table)

    def vectors(self) -> pd.DataFrame:
        model = self.model
        names: dict[int, tuple[str, str]] = {}
        for field in model.schema.fields:
            texts = self.values.get(field.name)
            if texts is not None and field.key_set:
                ids = field.key_set.find(fingerprint(as_tensor(texts)).numpy())
                row_names = dict(zip(ids.tolist(), texts.to_pylist(), strict=True)) | {
                    1: "(unknown)"
                }
            else:
                row_names = dict(enumerate(field.settings.row_names(field), 1))
            names |= {
                field.offset + id_: (field.name, name)
                for id_, name in (row_names | {0: "(missing)"}).items()
            }
        ids = np.array([id_ for id_ in sorted(names) if model.table.live[id_]])
        weights, factors = model.values_of(ids)
        index = pd.MultiIndex.from_tuples([names[id_] for id_ in ids], names=["field", "value"])
        weight = (
            ["weight"] if weights.shape[1] == 1 else [f"weight{n}" for n in range(weights.shape[1])]
        )
        return pd.DataFrame(
            np.hstack([weights, factors]),
            index,
            [*weight, *(f"v{n}" for n in range(factors.shape[1]))],
        )

    def write(self, folder: str) -> None:
        """Export the model to a new folder."""
        if self.fault:
            raise UserError(f"the export is withheld: {self.fault}")
        if files.exists(folder) and (files.info(folder).is_file or files.children(folder)):
            raise UserError(
                f"{folder} is not empty. A version is never replaced: name a new folder"
            )
        with self._on_disk() as trained:
            staging = (
                files.temporary_path(folder)
                if files.is_local(folder)
                else f"{trained.folder}/export"
            )
            try:
                write_export(staging, self.config, self.entry, trained)
                files.publish(staging, files.absolute(folder), EXPORT_MARKER)
            finally:
                files.remove(staging)


def _needed_by_update(plan: Plan) -> dict[str, bytes]:
    """Return what the next update reads besides the model, by its path in the workdir."""
    run, workdir = plan.run, plan.run.folder.workdir
    window = run.window(plan.entry, plan.config.update)
    folders = [workdir.records(str(entry.records)) for entry in window]
    # The parent's model is the older version, against which the next update measures drift.
    folders += [plan.parent.folder] if plan.parent else []
    paths = [run.folder.entry(entry.id) for entry in run.lineage(plan.entry)]
    paths += [f"{folder}/{name}" for folder in folders for name in files.children(folder)]
    return {path.removeprefix(workdir.path): files.read_bytes(path) for path in paths}


def _distinct(column: pa.ChunkedArray, field: Field) -> pa.Array:
    """Return the distinct values of a text column, or the distinct tokens of a list column."""
    texts = distinct_of(column)[0]
    separator = field.settings.column_to_read(field.name).separator
    if field.settings.reads == "list":
        texts = pc.split_pattern(texts, separator).flatten()
        if getattr(field.settings, "weighted", False):
            texts = pc.replace_substring_regex(texts, f":{DECIMAL}$", "")
    return pc.utf8_trim_whitespace(texts).unique()
