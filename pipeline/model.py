"""A model as the pipeline holds it: the Keras head, and its numbers in NumPy arrays."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from pydantic import BaseModel

import fm_layers
from fm_layers.head import Gathered
from fm_layers.splitting import Split
from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.features.records import Rows
from pipeline.features.schema import Schema

CACHE_FLOATS = 1 << 20  # a batch's embeddings should stay in the processor's cache


class Architecture(BaseModel):
    """A config's model with every default filled in, as it is stored beside checkpoints."""

    layer: str | None
    options: dict[str, Any]
    dim: int
    linear: str
    tower: dict[str, Any] | None
    objective: str
    optimizer: str

    @classmethod
    def of(cls, config: Config) -> "Architecture":
        model, train = config.model, config.train
        layer, dim = model.entry.layer, model.dim or model.entry.dim
        if train.optimizer == "sketched_ftrl":
            layer, dim = "fm_layers:SignedFM", 2 * dim
        return cls(
            layer=layer,
            options=model.options,
            dim=dim,
            linear=model.linear,
            tower=model.deep.model_dump() if model.deep else None,
            objective=train.objective,
            optimizer=train.optimizer,
        )

    def layers(self) -> tuple[keras.layers.Layer | None, fm_layers.Tower | None]:
        """A new interaction and tower."""
        tower = fm_layers.Tower(**self.tower) if self.tower else None
        if self.layer is None:
            return None, tower
        try:
            found = pkgutil.resolve_name(self.layer)
            if not (isinstance(found, type) and issubclass(found, keras.layers.Layer)):
                raise TypeError("it is not a Keras layer")
            return found(**self.options), tower
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise UserError(f"cannot use the interaction {self.layer}: {error}") from None


def build_head(architecture: Architecture, schema: Schema, seed: int = 0) -> fm_layers.Head:
    keras.utils.set_random_seed(seed)
    head = fm_layers.Head(
        schema.slot_fields, architecture.dim, *architecture.layers(), architecture.linear
    )
    head.build()
    return head


class Model:
    """`weights` and `factors` are the two tables; a row that was never trained is zero.

    `dense` holds the head's variables end to end, the trainable ones first.
    """

    def __init__(self, architecture: Architecture, schema: Schema, head: fm_layers.Head) -> None:
        self.architecture, self.schema, self.head = architecture, schema, head
        self.weights = aligned_zeros((schema.table_rows, head.linear_width))
        self.factors = aligned_zeros((schema.table_rows, head.factor_width))
        self.live = np.zeros(schema.table_rows, bool)
        self.variables = head.trainable_weights + head.non_trainable_weights
        self.bounds = np.cumsum([0, *(int(np.prod(variable.shape)) for variable in self.variables)])
        self.trainable = int(self.bounds[len(head.trainable_weights)])
        self.dense = np.concatenate([variable.numpy().ravel() for variable in self.variables])
        self.label_range = (-np.inf, np.inf)
        row_floats = len(head.fields) * max(head.factor_width, 1)
        if isinstance(head.interaction, fm_layers.Interaction):
            row_floats = max(head.interaction.floats_per_row(head.factor_width), 1)
        # Every step goes over all dense weights, so with many of those a larger batch is faster.
        floats = max(CACHE_FLOATS, 4 * self.trainable)
        self.batch_limit = int(np.clip(2 ** int(np.log2(floats / row_floats)), 32, 1024))

    def view(self, variable: keras.Variable) -> np.ndarray:
        """The part of `dense` that is this variable of the head."""
        index = [id(known) for known in self.variables].index(id(variable))
        return self.dense[self.bounds[index] : self.bounds[index + 1]]

    def recalibrate(self, scale: float, offset: float) -> None:
        """Make every logit `scale * logit + offset`."""
        calibration = self.view(self.head.calibration)
        calibration[:] = calibration * scale + [0, offset]

    @property
    def parameters(self) -> int:
        """Trained numbers: rows that no training value reached do not count."""
        return (
            int(self.live.sum()) * (self.weights.shape[1] + self.factors.shape[1]) + self.trainable
        )

    def nonzero_rows(self) -> np.ndarray:
        return np.flatnonzero(self.weights.any(axis=1) | self.factors.any(axis=1))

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

    def gather(self, rows: Rows) -> Gathered:
        ids = rows["ids"]
        return Gathered(self.weights.take(ids, 0), self.factors.take(ids, 0), rows.get("values"))

    def logits(self, rows: Rows) -> np.ndarray:
        count, size = len(rows["ids"]), self.batch_limit
        logits, dense = np.empty(count, np.float32), tf.constant(self.dense)
        for start in range(0, count, size):
            # The last batch is filled up, so that XLA compiles for one shape.
            picks = np.arange(start, start + size).clip(max=count - 1)
            batch: Rows = {
                name: rows[name].take(picks, 0) for name in ("ids", "values") if name in rows
            }
            found = self._forward(dense, *self.gather(batch))
            logits[start : start + size] = found.numpy()[: count - start]
        return logits

    @cached_property
    def _forward(self) -> Any:
        @tf.function(jit_compile=True, autograph=False)
        def forward(dense: tf.Tensor, *rows: tf.Tensor) -> tf.Tensor:
            with self.bound_to(self.parts(dense)):
                return self.head(*rows)

        return forward

    def link(self, logits: tf.Tensor) -> tf.Tensor:
        """From logit to score: a probability, a label within the training range, or unchanged."""
        if self.architecture.objective == "logistic":
            return tf.sigmoid(logits)
        if self.architecture.objective == "squared":
            return tf.clip_by_value(logits, *self.label_range)
        return tf.identity(logits)

    def to_keras(self) -> fm_layers.DeepXFM:
        """The same model with its tables inside, for `predict`, `fit` and `save`."""
        spec = self.architecture
        model = fm_layers.DeepXFM(
            len(self.live), self.head.fields, spec.dim, *spec.layers(), spec.linear
        )
        model.build()
        model.head.set_weights(self.update_head().get_weights())
        model.linear_table.set_weights([self.weights])
        model.factor_table.set_weights([self.factors])
        return model


def aligned_zeros(shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """Zeros that start on a cache line, as XLA needs and as keeps table rows in few lines."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
