"""Load and run an exported SavedModel."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from pipeline import migrations
from pipeline.config import Config
from pipeline.config.inputs import Inputs
from pipeline.errors import UserError
from pipeline.features.schema import Schema
from pipeline.runs.run import Run
from pipeline.runtime import files


@dataclass(frozen=True)
class Export:
    """One SavedModel, run as TF Serving runs it: in a Session."""

    folder: str

    @classmethod
    def of(cls, config: Config, number: int | None = None) -> "Export":
        """Return a version of the run (default: the served one), or the folder given as config."""
        if config.source.export:
            if number is not None:
                raise UserError("an export's folder holds only one version. Leave out --version")
            return cls(config.source.export)
        run = Run.of(config)
        return cls(files.absolute(run.folder.export(run.version(number).number)))

    @cached_property
    def about(self) -> dict[str, Any]:
        """The export's metadata, from export.json."""
        return migrations.read(f"{self.folder}/assets.extra/export.json", "export")

    @cached_property
    def schema(self) -> Schema:
        return Schema.load(f"{self.folder}/assets.extra/schema.json")

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.schema.settings, self.about["keys"])

    @cached_property
    def loaded(self) -> tuple[tf.compat.v1.Session, Any]:
        """The Session and the MetaGraphDef."""
        session = tf.compat.v1.Session(graph=tf.Graph())
        with self.on_disk() as folder, session.graph.as_default():
            return session, tf.compat.v1.saved_model.load(session, ["serve"], folder)

    @property
    def module(self) -> Any:
        """The object that `tf.saved_model.load` returns."""
        return _load_module(self.folder, self.about["training"])

    @contextmanager
    def on_disk(self) -> Iterator[str]:
        """Yield a local folder for TensorFlow to load, downloading the export if needed."""
        with tempfile.TemporaryDirectory() as copy:
            if not files.is_local(self.folder):
                files.copy_folder(self.folder, copy)
            try:
                yield self.folder if files.is_local(self.folder) else copy
            except (OSError, tf.errors.OpError) as error:
                raise UserError(f"cannot load {self.folder}: {str(error)[:300]}") from None

    def run(self, signature: str, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        call, dtypes, outputs = self._calls.get(signature) or self._prepare(signature)
        results = call(*(np.asarray(inputs[name], dtype) for name, dtype in dtypes.items()))
        return dict(zip(outputs, results, strict=True))

    @cached_property
    def _calls(self) -> dict[str, Any]:
        return {}

    def _prepare(self, signature: str) -> Any:
        """Build and cache a signature's callable, input dtypes and output names."""
        session, meta_graph = self.loaded
        names = meta_graph.signature_def[signature]
        inputs, outputs = dict(names.inputs), dict(names.outputs)
        feed, fetch = ([tensor.name for tensor in each.values()] for each in (inputs, outputs))
        # For one row, the public API takes ten times as long as the graph itself.
        make_fast_callable = getattr(session, "_make_callable_from_options", None)
        call = (
            make_fast_callable(CallableOptions(feed=feed, fetch=fetch))
            if make_fast_callable
            else session.make_callable(fetch, feed)
        )
        dtypes = {name: tf.as_dtype(tensor.dtype).as_numpy_dtype for name, tensor in inputs.items()}
        return self._calls.setdefault(signature, (call, dtypes, list(outputs)))


@lru_cache(maxsize=4)
def _load_module(folder: str, training: str) -> Any:
    """Load a SavedModel. `training` is part of the cache key because folders can be reused."""
    with Export(folder).on_disk() as local:
        return tf.saved_model.load(local)
