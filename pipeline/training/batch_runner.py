"""One thread's part of a step: gather a batch's embeddings, and compute their gradients."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fm_layers.head import Gathered, Reduced
from pipeline.features import vector
from pipeline.model import kernels
from pipeline.model.primitives import Array, Slots
from pipeline.model.table import VALUES
from pipeline.runtime import xla
from pipeline.runtime.simd import aligned_zeros
from pipeline.training.objectives.base import Batch, Objective
from pipeline.training.updates import RowGradients, Updater

NOISE_ROWS = 4096  # drawn once and reused, which is faster than sampling; must be a power of two


class BatchRunner:
    """Holds one thread's buffers. `rows` are copies of the batch's distinct embedding rows."""

    def __init__(
        self, updater: Updater, objective: Objective, partitions: int, like: Any = None
    ) -> None:
        """`like` is an earlier runner, whose compiled function and noise this one shares."""
        model = self.model = updater.model
        self.updater, self.objective, self.partitions = updater, objective, partitions
        shape = (objective.batch_rows, len(model.head.fields))
        self.indices, self.values = np.zeros(shape, np.int32), aligned_zeros(shape)
        self.values[:] = 1
        self.marks = np.zeros(len(model.table), np.int32)
        self.places = list(vector.places(model.schema.fields))
        self.vectors = np.zeros((shape[0], model.schema.vector_length), np.float32)
        max_ids = min(self.indices.size + model.schema.vector_length, len(model.table))
        widths = {part: model.table.arrays[part].shape[1] for part in VALUES}
        self.rows = {part: aligned_zeros((max_ids, widths[part])) for part in VALUES}
        self.gradients = {part: aligned_zeros((max_ids, widths[part])) for part in VALUES}
        self.targets = aligned_zeros((len(objective.targets), shape[0]))
        self.dense, self.seed = aligned_zeros(model.dense.shape), aligned_zeros((2,), np.int64)
        self.reductions = None if objective.needs_slots else model.kernels(objective.primitives)
        self.kernels: Sequence[Any] = self.reductions or [GatherKernel(of, self) for of in VALUES]
        self.buffers = [aligned_zeros(k.shape(*shape, widths[k.of])) for k in self.kernels]
        inputs = [self.targets, self.dense, self.seed, *self.buffers]
        if model.schema.has_values and not self.reductions:
            inputs.append(self.values)
        self.call = xla.Call(like.call if like else self._gradients, inputs, model.device)
        self.noise: Array = like.noise if like else _noise(widths["factors"])

    def load(self, batch: Batch, seed: int, step: int) -> None:
        """Take a batch, and find its distinct ids."""
        self.seed[:] = seed, step << 40
        for buffer, name in zip(self.targets, self.objective.targets, strict=True):
            buffer[:] = batch.targets[name]
        if "values" in batch.rows:
            self.values[:] = batch.rows["values"]
        given, weights = batch.rows["ids"].ravel(), batch.targets["weight"]
        ids, bounds = kernels.find_distinct(
            given, self.indices.ravel(), self.marks, self.partitions
        )
        l2_scales = self.objective.slot_l2_scales
        uses = kernels.count_uses(self.indices, self.values, weights, l2_scales, len(ids))
        for slot, _, vector_ids in self.places:  # vector fields' ids go in the last partition
            self.vectors = batch.rows["vectors"]
            ids = np.append(ids, vector_ids)
            vector_uses = np.full(len(vector_ids), weights.sum() * l2_scales[slot], np.float32)
            uses = np.append(uses, vector_uses)
        self.ids, self.uses = ids, uses
        bounds[-1] = len(ids)
        self.spans = [slice(*pair) for pair in pairwise(bounds.tolist())]

    def fetch(self, partition: int) -> None:
        """Copy the batch's embedding rows from one table partition."""
        span = self.spans[partition]
        ids = self.ids[span]
        self.updater.start(ids)
        if self.updater.before_use:
            self.updater.before_use(ids)
        self.model.table.copy_into(ids, self.rows["weights"][span], self.rows["factors"][span])

    def compute(self) -> "Computed":
        """Run the forward and backward passes on the fetched rows."""
        count = len(self.ids)
        slots = self.indices, self.values
        rows = {part: self.rows[part][:count] for part in VALUES}
        row_gradients = {part: self.gradients[part][:count] for part in VALUES}
        l2, noise = self.updater.l2_and_noise(self.ids, self.uses)
        if self.updater.learned_l2.learns_factors:
            start = hash(tuple(self.seed.tolist())) % NOISE_ROWS
            kernels.add_noise(rows["factors"], noise, self.noise, start)
        for kernel, buffer in zip(self.kernels, self.buffers, strict=True):
            kernel.forward(slots, rows[kernel.of], self.dense, buffer)
        dense, *buffer_gradients = self.call()
        dense = dense.copy()  # kernels add to it
        for gradients in row_gradients.values():
            gradients.fill(0)
        for kernel, buffer_gradient in zip(self.kernels, buffer_gradients, strict=True):
            kernel.backward(
                slots,
                rows[kernel.of],
                self.dense,
                buffer_gradient,
                (row_gradients[kernel.of], dense),
            )
        whole = self.ids, self.uses, *l2, *row_gradients.values()
        return Computed(
            dense, [RowGradients(*(part[span] for part in whole)) for span in self.spans]
        )

    def _gradients(
        self, targets: tf.Tensor, dense: tf.Tensor, seed: tf.Tensor, *buffers: tf.Tensor
    ) -> list[tf.Tensor]:
        """The function that XLA compiles. Returns `Computed.dense` and the buffers' gradients."""
        model, watched = self.model, buffers[: len(self.kernels)]
        rows: Gathered | Reduced = (
            Reduced(zip((kernel.primitive for kernel in self.reductions), buffers, strict=True))
            if self.reductions
            else Gathered(*buffers)
        )
        parts, count = model.parts(dense), len(model.head.trainable_weights)
        named = dict(zip(self.objective.targets, tf.unstack(targets), strict=True))
        with tf.GradientTape() as tape:
            tape.watch([parts[:count], watched])
            with model.bound_to(parts, seed) as scope:
                loss = self.objective.loss(rows, named)
                regularized = loss + sum(model.head.losses) * tf.reduce_sum(named["weight"])
        dense_gradients, row_gradients = tape.gradient(
            regularized, [parts[:count], watched], unconnected_gradients="zero"
        )
        changes = [
            tf.reshape(scope.get_current_value(variable), [-1]) - before
            for variable, before in zip(model.variables[count:], parts[count:], strict=True)
        ]
        return [tf.concat([*dense_gradients, *changes, [loss]], 0), *row_gradients]


class Computed(NamedTuple):
    """The result of one batch."""

    dense: Array  # gradients, then changes to the non-trainable variables, then the loss
    partitions: list[RowGradients]


class GatherKernel(NamedTuple):
    """Acts as a `Kernel` that only gathers, for a head that needs each slot's embedding."""

    of: str
    runner: BatchRunner

    def shape(self, rows: int, slots: int, width: int) -> tuple[int, ...]:
        return rows, slots, width

    def forward(self, slots: Slots, table: Array, dense: Array, out: Array) -> None:
        kernels.gather(table, slots[0].ravel(), out.reshape(slots[0].size, out.shape[2]), True)
        for slot, columns, _ in self.runner.places:
            out[:, slot] += self.runner.vectors[:, columns] @ self._projections(table)[columns]

    def backward(
        self,
        slots: Slots,
        table: Array,
        dense: Array,
        out_gradient: Array,
        into: tuple[Array, Array],
    ) -> None:
        by_slot = out_gradient.reshape(slots[0].size, out_gradient.shape[2])
        kernels.sum_by_index(by_slot, slots[0].ravel(), into[0])
        for slot, columns, _ in self.runner.places:
            self._projections(into[0])[columns] = (
                self.runner.vectors[:, columns].T @ out_gradient[:, slot]
            )

    def _projections(self, table: Array) -> Array:
        """The rows that project vector fields' components. They follow the batch's other ids."""
        return table[len(table) - self.runner.vectors.shape[1] :]


def _noise(width: int) -> Array:
    return np.random.default_rng(0).standard_normal((NOISE_ROWS, width), np.float32)
