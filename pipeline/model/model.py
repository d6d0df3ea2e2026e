"""A model as the pipeline holds it: the Keras head, and its table."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise, starmap

import keras
import numpy as np
import tensorflow as tf

import fm_layers
from fm_layers.head import Gathered, Reduced
from fm_layers.primitives import Primitive
from fm_layers.splitting import Split
from pipeline.config import registry
from pipeline.errors import AlreadyLearned, UserError
from pipeline.features import vector
from pipeline.features.feedback import Feedback
from pipeline.features.records import Records, Rows, features_of, take
from pipeline.features.schema import Schema
from pipeline.model.architecture import Architecture, weight_names
from pipeline.model.primitives import Kernel
from pipeline.model.table import Table
from pipeline.runtime import xla
from pipeline.runtime.process import seeded

CACHE_FLOATS = 1 << 20  # a batch's embeddings should stay in the processor's cache


class Model:
    """`dense` holds the head's variables end to end, the trainable ones first."""

    def __init__(self, architecture: Architecture, schema: Schema, head: fm_layers.Head) -> None:
        self.architecture, self.schema, self.head = architecture, schema, head
        self.table = Table(schema.table_rows, head.linear_width, head.factor_width)
        self.variables = head.trainable_weights + head.non_trainable_weights
        self.bounds = np.cumsum([0, *(int(np.prod(variable.shape)) for variable in self.variables)])
        self.trainable = int(self.bounds[len(head.trainable_weights)])
        self.dense = np.concatenate([variable.numpy().ravel() for variable in self.variables])
        self.feedback: Feedback | None = None  # with `data.item`
        self.learned: set[str] = set()  # the `Records.split_ids` of the rows that it has learned
        self.label_range = (-np.inf, np.inf)
        self.row_width = float(head.field_count)  # or the sum of a row's squared values, if more
        self.overlap = 0.0  # the mean dot product of two rows' values
        row_floats = len(head.fields) * max(head.factor_width, 1)
        if isinstance(head.interaction, fm_layers.Interaction):
            row_floats = max(head.interaction.floats_per_row(head.factor_width), 1)
        # Every step goes over all dense weights, so with many of those a larger batch is faster.
        floats = max(CACHE_FLOATS, 4 * self.trainable)
        self.batch_limit = int(np.clip(2 ** int(np.log2(floats / row_floats)), 32, 1024))
        self._kernels, self._forward, self.step_limit = self.kernels(), None, self.batch_limit
        if self._kernels:  # no slot's vector is written out, so more rows fit
            fitting = 2 ** int(
                np.log2(4 * CACHE_FLOATS / (len(head.fields) * (head.factor_width + 1)))
            )
            self.step_limit = int(np.clip(fitting, 32, 1024 if head.tower else 2048))
        # Anything less than a tower's products takes longer to send than to compute.
        self.device = xla.accelerator() if self.trainable > 10_000 else xla.CPU

    def require_held_out(self, records: Records, split: str) -> None:
        """Every evaluation of records begins here."""
        if not self.learned.isdisjoint(records.split_ids(split)):
            raise AlreadyLearned(
                f"the model has learned the {split} rows, so they cannot measure it"
            )

    def view(self, variable: keras.Variable, flat: np.ndarray | None = None) -> np.ndarray:
        """The part of `dense`, or of an array like it, that is this variable of the head."""
        index = [id(known) for known in self.variables].index(id(variable))
        return (self.dense if flat is None else flat)[self.bounds[index] : self.bounds[index + 1]]

    @cached_property
    def dense_layout(self) -> dict[str, slice]:
        """Where each of the head's weights is in `dense`, by its name."""
        names, spans = weight_names(self.head), starmap(slice, pairwise(self.bounds))
        return {
            names[id(variable)]: span for variable, span in zip(self.variables, spans, strict=True)
        }

    def by_name(self, flat: np.ndarray, start: int = 0) -> dict[str, np.ndarray]:
        """Views of an array that is laid out as `dense[start:]` is, under the weights' names."""
        spans = ((name, s.start - start, s.stop - start) for name, s in self.dense_layout.items())
        return {name: flat[low:high] for name, low, high in spans if 0 <= low < len(flat)}

    def recalibrate(self, scale: float, offset: float) -> None:
        """Make every logit `scale * logit + offset`."""
        calibration = self.view(self.head.calibration)
        calibration[:] = calibration * scale + [0, offset]

    @property
    def parameters(self) -> int:
        """Trained numbers: rows that no training value reached do not count."""
        width = self.head.linear_width + self.head.factor_width
        return len(self.table.live_ids()) * width + self.trainable

    @cached_property
    def split(self) -> Split:
        sides = [field.settings.side for field in self.schema.fields]
        return Split(self.head, [index for index, side in enumerate(sides) if side == "item"])

    @contextmanager
    def bound_to(
        self, parts: list[tf.Tensor], seed: tf.Tensor | None = None
    ) -> Iterator[keras.StatelessScope]:
        """Inside, the head computes from `parts` of a dense vector and changes no variable."""
        mapping = [
            (v, tf.reshape(part, v.shape)) for v, part in zip(self.variables, parts, strict=True)
        ]
        if seed is not None:
            weights = set(map(id, self.variables))
            generators = [
                variable for variable in self.head.variables if id(variable) not in weights
            ]
            for index, state in enumerate(generators):
                mapping.append((state, tf.cast(seed + np.array([0, index << 32]), state.dtype)))
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            yield scope

    def parts(self, dense: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(dense, np.diff(self.bounds))

    def update_head(self) -> fm_layers.Head:
        """The head, with `dense` copied into its variables."""
        for variable in self.variables:
            variable.assign(self.view(variable).reshape(variable.shape))
        return self.head

    def values_of(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Weights and factors as they are served."""
        return self.table.values_of(self._as_served(ids))

    def _as_served(self, ids: np.ndarray) -> np.ndarray:
        """A value that was never learned is unknown."""
        ids = np.array(ids, np.int32, order="C")
        if len(unlearned := np.flatnonzero(~self.table.live.take(ids))):
            ids.put(unlearned, self.schema.unknown_ids(ids.take(unlearned)))
        return ids

    def gather(self, rows: Rows, side: str | None = None) -> Gathered:
        """Whole rows, or those of one side."""
        fields = self.schema.side(side) if side else self.schema.fields
        return Gathered(*vector.gather(rows, fields, self.values_of))

    def item_vectors(self, rows: Rows) -> np.ndarray:
        """For rows of the item side, once the head is updated."""
        step = max(CACHE_FLOATS // (rows["ids"].shape[1] * max(self.head.factor_width, 1)), 1)
        parts = (take(rows, slice(at, at + step)) for at in range(0, len(rows["ids"]), step))
        return np.concatenate(
            [self.split.item_vectors(self.gather(part, "item")) for part in parts]
        )

    @cached_property
    def item_columns(self) -> Rows:
        return self.schema.columns(self.schema.side("item"))

    def kernels(self, more: Sequence[Primitive] = ()) -> list[Kernel] | None:
        """For the head's primitives and these, if those are all that it needs."""
        if self.schema.vector_length or not (primitives := self.head.primitives):
            return None
        places = np.arange(len(self.dense))
        return [
            Kernel(
                each, np.concatenate([places[:0], *(self.view(v, places) for v in each.variables)])
            )
            for each in (*primitives, *more)
        ]

    def logits(self, rows: Rows) -> np.ndarray:
        count, size = len(rows["ids"]), self.step_limit
        logits, dense = np.empty(count, np.float32), tf.constant(self.dense)
        for start in range(0, count, size):
            inputs = self._head_inputs(take(rows, slice(start, start + size)), size)
            self._forward = self._forward or xla.compile_for(self._score, [self.dense, *inputs])
            [found] = xla.run(self._forward, [dense, *map(tf.constant, inputs)], self.device)
            logits[start : start + size] = found[: count - start]
        return logits

    def _head_inputs(self, rows: Rows, size: int) -> list[np.ndarray]:
        """Filled up to `size` rows, so that XLA compiles for one shape."""
        count, slots = rows["ids"].shape
        if not self._kernels:
            gathered = self.gather(features_of(rows, np.arange(size).clip(max=count - 1)))
            return [part for part in gathered if part is not None]
        values = rows["values"] if "values" in rows else np.ones((count, slots))
        given = self._as_served(rows["ids"]), np.ascontiguousarray(values, np.float32)
        tables = [self.table.arrays[kernel.of] for kernel in self._kernels]
        inputs = []
        for kernel, table in zip(self._kernels, tables, strict=True):
            inputs.append(np.zeros(kernel.shape(size, slots, table.shape[1]), np.float32))
            kernel.forward(given, table, self.dense, inputs[-1][:count])
        return inputs

    def _score(self, dense: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        pairs = zip((kernel.primitive for kernel in self._kernels or ()), inputs, strict=True)
        with self.bound_to(self.parts(dense)):
            return [self.head.score(Reduced(pairs) if self._kernels else Gathered(*inputs))]

    def link(self, logits: tf.Tensor) -> tf.Tensor:
        """From logit to served score."""
        return registry.objective(self.architecture.objective).link(logits, self.label_range)

    def to_keras(self) -> fm_layers.DeepXFM:
        """The same model with its tables inside, for `predict`, `fit` and `save`."""
        if self.schema.vector_length:
            raise UserError(
                "a model with a vector field has no form that takes only ids and values"
            )
        spec = self.architecture
        with seeded(0):
            layout = len(self.table), self.head.fields, spec.dim
            model = fm_layers.DeepXFM(*layout, *spec.layers(), spec.linear)
            model.build()
        model.head.set_weights(self.update_head().get_weights())
        weights, factors = self.values_of(np.arange(len(self.table)))
        model.linear_table.set_weights([weights])
        model.factor_table.set_weights([factors])
        return model
