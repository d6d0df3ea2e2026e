"""The numbered versions of a run."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from pipeline import files
from pipeline.errors import UserError
from pipeline.features.schema import Schema

VERSION = 1
MARKER = "saved_model.pb"


def versions(run_dir: str) -> list[int]:
    folder = f"{run_dir}/export"
    numbers = (name for name in files.children(folder) if name.isdecimal())
    return sorted(int(name) for name in numbers if files.exists(f"{folder}/{name}/{MARKER}"))


def claim_version(run_dir: str) -> int:
    """A number that was never used, even by a version that has since been deleted.

    A server that failed to load a number never tries it again.
    """
    path = f"{run_dir}/last_version.json"
    used = [int(name) for name in files.children(f"{run_dir}/export") if name.isdecimal()]
    number = max([*used, files.read_json(path) if files.exists(path) else 0]) + 1
    files.write_json(path, number)
    return number


@dataclass(frozen=True)
class Export:
    """One SavedModel, run as TF Serving runs it: in a Session."""

    folder: str

    @classmethod
    def newest(cls, run_dir: str) -> "Export":
        if not (numbers := versions(run_dir)):
            raise UserError(f"{run_dir} has no export. Run `xfm run` or `xfm export` first")
        return cls.numbered(run_dir, numbers[-1])

    @classmethod
    def numbered(cls, run_dir: str, number: int) -> "Export":
        if number not in (numbers := versions(run_dir)):
            raise UserError(f"{run_dir} has no version {number}. It has: {numbers}")
        return cls(files.absolute(f"{run_dir}/export/{number}"))

    @property
    def number(self) -> int:
        return int(self.folder.rpartition("/")[2])

    @cached_property
    def about(self) -> dict[str, Any]:
        return files.read_versioned(f"{self.folder}/assets.extra/export.json", VERSION)

    @cached_property
    def schema(self) -> Schema:
        return Schema.load(f"{self.folder}/assets.extra/schema.json")

    @cached_property
    def loaded(self) -> tuple[tf.compat.v1.Session, Any]:
        """The Session and the MetaGraphDef."""
        session = tf.compat.v1.Session(graph=tf.Graph())
        with self.on_disk() as folder, session.graph.as_default():
            return session, tf.compat.v1.saved_model.load(session, ["serve"], folder)

    @contextmanager
    def on_disk(self) -> Iterator[str]:
        """A local folder for TensorFlow to load."""
        with tempfile.TemporaryDirectory() as copy:
            if not files.is_local(self.folder):
                files.copy_folder(self.folder, copy)
            try:
                yield self.folder if files.is_local(self.folder) else copy
            except (OSError, tf.errors.OpError) as error:
                raise UserError(f"cannot load {self.folder}: {str(error)[:300]}") from None

    def run(self, signature: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        session, meta_graph = self.loaded
        names = meta_graph.signature_def[signature]
        feeds = {tensor.name: inputs[name] for name, tensor in names.inputs.items()}
        return dict(
            session.run({name: tensor.name for name, tensor in names.outputs.items()}, feeds)
        )
