"""The pipeline's in-memory model: a Keras head and an embedding table in NumPy."""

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

CACHE_FLOATS = 1 << 20  # 4 MiB: a batch's embeddings should stay in the CPU cache
# Small batches are dominated by the fixed cost of a call, and large ones give few updates.
MIN_BATCH, MAX_BATCH = 32, 1024
# With kernels and no tower a row costs so little that the fixed cost matters for longer.
MAX_KERNEL_BATCH = 2048
# Kernels do not materialize each slot's embedding, so this many times more rows fit in the cache.
KERNEL_CACHE_FACTOR = 4
# Every step visits all dense weights, so a batch may hold this many floats per dense weight.
FLOATS_PER_DENSE_WEIGHT = 4
# With fewer dense weights (no tower), the transfer to an accelerator takes longer than the math.
ACCELERATOR_MIN_WEIGHTS = 10_000


def _batch_size(rows: float, maximum: int) -> int:
    """Round down to a power of two between `MIN_BATCH` and `maximum`."""
    return int(np.clip(2 ** int(np.log2(rows)), MIN_BATCH, maximum))


class Model:
    """A head, its embedding table, and what is known about its training data.

    `dense` is the concatenation of the head's flattened variables, and `bounds` has their offsets.
    The first `trainable` entries are the trainable ones.
    """

    def __init__(self, architecture: Architecture, schema: Schema, head: fm_layers.Head) -> None:
        self.architecture, self.schema, self.head = architecture, schema, head
        self.table = Table(schema.table_rows, head.linear_width, head.factor_width)
        self.variables = head.trainable_weights + head.non_trainable_weights
        self.bounds = np.cumsum([0, *(int(np.prod(variable.shape)) for variable in self.variables)])
        self.trainable = int(self.bounds[len(head.trainable_weights)])
        self.dense = np.concatenate([variable.numpy().ravel() for variable in self.variables])
        self.feedback: Feedback | None = None  # set only if the config has `data.item`
        self.learned: set[str] = set()  # the `Records.split_ids` of the rows that it has learned
        self.label_range = (-np.inf, np.inf)
        # Training raises this to the mean sum of a row's squared values, if that is larger.
        self.row_width = float(head.field_count)
        self.overlap = 0.0  # the mean dot product of two rows' values
        row_floats = len(head.fields) * max(head.factor_width, 1)
        if isinstance(head.interaction, fm_layers.Interaction):
            row_floats = max(head.interaction.floats_per_row(head.factor_width), 1)
        budget = max(CACHE_FLOATS, FLOATS_PER_DENSE_WEIGHT * self.trainable)
        self.batch_limit = _batch_size(budget / row_floats, MAX_BATCH)  # rows, for the Keras head
        self.step_limit = self.batch_limit  # rows, for the kernels if the model has them
        self._kernels = self.kernels()
        self._forward = None
        if self._kernels:
            kernel_row_floats = len(head.fields) * (head.factor_width + 1)
            rows = KERNEL_CACHE_FACTOR * CACHE_FLOATS / kernel_row_floats
            self.step_limit = _batch_size(rows, MAX_BATCH if head.tower else MAX_KERNEL_BATCH)
        self.device = xla.accelerator() if self.trainable > ACCELERATOR_MIN_WEIGHTS else xla.CPU

    def require_held_out(self, records: Records, split: str) -> None:
        """Raise `AlreadyLearned` if the model was trained on this split. Call before evaluating."""
        if not self.learned.isdisjoint(records.split_ids(split)):
            raise AlreadyLearned(
                f"the model has learned the {split} rows, so metrics on them would be too "
                "optimistic. Evaluate it on rows that it was not trained on"
            )

    def view(self, variable: keras.Variable, flat: np.ndarray | None = None) -> np.ndarray:
        """Return a variable's slice of `dense`, or of an array `flat` with the same layout."""
        index = [id(known) for known in self.variables].index(id(variable))
        return (self.dense if flat is None else flat)[self.bounds[index] : self.bounds[index + 1]]

    @cached_property
    def dense_layout(self) -> dict[str, slice]:
        """The slice of `dense` that holds each of the head's weights, by weight name."""
        names = weight_names(self.head)
        spans = starmap(slice, pairwise(self.bounds))
        return {
            names[id(variable)]: span for variable, span in zip(self.variables, spans, strict=True)
        }

    def by_name(self, flat: np.ndarray, start: int = 0) -> dict[str, np.ndarray]:
        """Split an array with the layout of `dense[start:]` into views, keyed by weight name."""
        spans = ((name, s.start - start, s.stop - start) for name, s in self.dense_layout.items())
        return {name: flat[low:high] for name, low, high in spans if 0 <= low < len(flat)}

    def recalibrate(self, scale: float, offset: float) -> None:
        """Make every logit `scale * logit + offset`."""
        calibration = self.view(self.head.calibration)
        calibration[:] = calibration * scale + [0, offset]

    @property
    def parameters(self) -> int:
        """The number of trained parameters. Ids that never occurred in training do not count."""
        width = self.head.linear_width + self.head.factor_width
        return len(self.table.live_ids()) * width + self.trainable

    @cached_property
    def split(self) -> Split:
        """The head, split into its context side and its item side."""
        sides = [field.settings.side for field in self.schema.fields]
        return Split(self.head, [index for index, side in enumerate(sides) if side == "item"])

    @contextmanager
    def bound_to(
        self, parts: list[tf.Tensor], seed: tf.Tensor | None = None
    ) -> Iterator[keras.StatelessScope]:
        """Open a scope in which the head reads its weights from `parts` and updates no variable.

        With a `seed`, each random generator, such as a dropout layer's, gets a state of its own.
        """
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
        """Split a dense vector into one flat tensor per variable."""
        return tf.split(dense, np.diff(self.bounds))

    def update_head(self) -> fm_layers.Head:
        """Copy `dense` into the head's variables, and return the head."""
        for variable in self.variables:
            variable.assign(self.view(variable).reshape(variable.shape))
        return self.head

    def values_of(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Look up weights and factors as serving does, with the OOV embedding for untrained ids."""
        return self.table.values_of(self._served_ids(ids))

    def _served_ids(self, ids: np.ndarray) -> np.ndarray:
        """Replace each id that was never trained with its field's out-of-vocabulary id."""
        ids = np.array(ids, np.int32, order="C")
        unlearned = np.flatnonzero(~self.table.live.take(ids))
        if len(unlearned):
            ids.put(unlearned, self.schema.unknown_ids(ids.take(unlearned)))
        return ids

    def gather(self, rows: Rows, side: str | None = None) -> Gathered:
        """Look up the embeddings of whole rows, or of rows that hold only the fields of `side`."""
        fields = self.schema.side(side) if side else self.schema.fields
        return Gathered(*vector.gather(rows, fields, self.values_of))

    def item_vectors(self, rows: Rows) -> np.ndarray:
        """Compute the retrieval vectors of item-side rows. Call `update_head` first."""
        row_floats = rows["ids"].shape[1] * max(self.head.factor_width, 1)
        step = max(CACHE_FLOATS // row_floats, 1)
        parts = (take(rows, slice(at, at + step)) for at in range(0, len(rows["ids"]), step))
        return np.concatenate(
            [self.split.item_vectors(self.gather(part, "item")) for part in parts]
        )

    @cached_property
    def item_columns(self) -> Rows:
        return self.schema.columns(self.schema.side("item"))

    def kernels(self, more: Sequence[Primitive] = ()) -> list[Kernel] | None:
        """Return kernels for the head's primitives and `more`, or None if it needs every slot."""
        primitives = self.head.primitives
        if self.schema.vector_length or not primitives:
            return None
        positions = np.arange(len(self.dense))
        kernels = []
        for primitive in (*primitives, *more):
            spans = [self.view(variable, positions) for variable in primitive.variables]
            kernels.append(Kernel(primitive, np.concatenate(spans) if spans else np.empty(0, int)))
        return kernels

    def logits(self, rows: Rows) -> np.ndarray:
        """Score any number of encoded rows, in batches."""
        count, size = len(rows["ids"]), self.step_limit
        logits = np.empty(count, np.float32)
        dense = tf.constant(self.dense)
        for start in range(0, count, size):
            inputs = self._head_inputs(take(rows, slice(start, start + size)), size)
            self._forward = self._forward or xla.compile_for(self._score, [self.dense, *inputs])
            [batch_logits] = xla.run(self._forward, [dense, *map(tf.constant, inputs)], self.device)
            logits[start : start + size] = batch_logits[: count - start]
        return logits

    def _head_inputs(self, rows: Rows, size: int) -> list[np.ndarray]:
        """Return the head's inputs, padded to `size` rows so that XLA compiles only one shape."""
        count, slots = rows["ids"].shape
        if not self._kernels:
            gathered = self.gather(features_of(rows, np.arange(size).clip(max=count - 1)))
            return [part for part in gathered if part is not None]
        values = rows["values"] if "values" in rows else np.ones((count, slots))
        lookups = self._served_ids(rows["ids"]), np.ascontiguousarray(values, np.float32)
        tables = [self.table.arrays[kernel.of] for kernel in self._kernels]
        inputs = []
        for kernel, table in zip(self._kernels, tables, strict=True):
            inputs.append(np.zeros(kernel.shape(size, slots, table.shape[1]), np.float32))
            kernel.forward(lookups, table, self.dense, inputs[-1][:count])
        return inputs

    def _score(self, dense: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        with self.bound_to(self.parts(dense)):
            if not self._kernels:
                return [self.head.score(Gathered(*inputs))]
            primitives = (kernel.primitive for kernel in self._kernels)
            return [self.head.score(Reduced(zip(primitives, inputs, strict=True)))]

    def link(self, logits: tf.Tensor) -> tf.Tensor:
        """Apply the objective's link function, which turns logits into served scores."""
        return registry.objective(self.architecture.objective).link(logits, self.label_range)

    def to_keras(self) -> fm_layers.DeepXFM:
        """Convert to a Keras model that holds its own tables, for `predict`, `fit` and `save`."""
        if self.schema.vector_length:
            raise UserError(
                "a model with a vector field cannot be converted to Keras, because `DeepXFM` takes "
                "only ids and values. Use the exported SavedModel instead"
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
