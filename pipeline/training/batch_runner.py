"""One thread's part of a step: a batch's ids out of the table, through XLA, and back."""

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

NOISE_ROWS = 4096


class BatchRunner:
    """Holds the buffers of a step. `rows` are copies of its distinct ids' rows."""

    def __init__(
        self, updater: Updater, objective: Objective, shards: int, like: Any = None
    ) -> None:
        """Runners after the first are `like` it, and share what it has compiled and drawn."""
        model = self.model = updater.model
        self.updater, self.objective, self.shards = updater, objective, shards
        shape = (objective.batch_rows, len(model.head.fields))
        self.indices, self.values = np.zeros(shape, np.int32), aligned_zeros(shape)
        self.values[:] = 1
        self.marks = np.zeros(len(model.table), np.int32)
        self.places = list(vector.places(model.schema.fields))
        self.vectors = np.zeros((shape[0], model.schema.vector_length), np.float32)
        room = min(self.indices.size + model.schema.vector_length, len(model.table))
        widths = {part: model.table.arrays[part].shape[1] for part in VALUES}
        self.rows, self.gradients = (
            {part: aligned_zeros((room, widths[part])) for part in VALUES} for _ in range(2)
        )
        self.targets = aligned_zeros((len(objective.targets), shape[0]))
        self.dense, self.seed = aligned_zeros(model.dense.shape), aligned_zeros((2,), np.int64)
        self.reductions = None if objective.needs_slots else model.kernels(objective.primitives)
        self.kernels: Sequence[Any] = self.reductions or [EverySlot(of, self) for of in VALUES]
        self.buffers = [aligned_zeros(k.shape(*shape, widths[k.of])) for k in self.kernels]
        inputs = [self.targets, self.dense, self.seed, *self.buffers]
        inputs += [self.values] if model.schema.has_values and not self.reductions else []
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
        ids, bounds = kernels.find_distinct(given, self.indices.ravel(), self.marks, self.shards)
        penalties = self.objective.slot_penalties
        uses = kernels.count_uses(self.indices, self.values, weights, penalties, len(ids))
        for slot, _, more in self.places:  # these are in the last shard
            self.vectors, ids = batch.rows["vectors"], np.append(ids, more)
            uses = np.append(uses, np.full(len(more), weights.sum() * penalties[slot], np.float32))
        self.ids, self.uses, bounds[-1] = ids, uses, len(ids)
        self.spans = [slice(*pair) for pair in pairwise(bounds.tolist())]

    def fetch(self, shard: int) -> None:
        span = self.spans[shard]
        ids = self.ids[span]
        self.updater.start(ids)
        if self.updater.before_use:
            self.updater.before_use(ids)
        self.model.table.copy_into(ids, self.rows["weights"][span], self.rows["factors"][span])

    def compute(self) -> "Computed":
        count, slots = len(self.ids), (self.indices, self.values)
        rows, of_rows = (
            {of: each[of][:count] for of in each} for each in (self.rows, self.gradients)
        )
        penalties, noise = self.updater.penalties(self.ids, self.uses)
        if self.updater.learned_l2.learns_factors:
            start = hash(tuple(self.seed.tolist())) % NOISE_ROWS
            kernels.add_noise(rows["factors"], noise, self.noise, start)
        for kernel, buffer in zip(self.kernels, self.buffers, strict=True):
            kernel.forward(slots, rows[kernel.of], self.dense, buffer)
        dense, *of_buffers = self.call()
        dense = dense.copy()  # kernels add to it
        for gradients in of_rows.values():
            gradients.fill(0)
        for kernel, of_buffer in zip(self.kernels, of_buffers, strict=True):
            kernel.backward(
                slots, rows[kernel.of], self.dense, of_buffer, (of_rows[kernel.of], dense)
            )
        whole = self.ids, self.uses, *penalties, *of_rows.values()
        return Computed(
            dense, [RowGradients(*(part[span] for part in whole)) for span in self.spans]
        )

    def _gradients(
        self, targets: tf.Tensor, dense: tf.Tensor, seed: tf.Tensor, *buffers: tf.Tensor
    ) -> list[tf.Tensor]:
        """A pure function: `Computed.dense`, then the gradients of the buffers."""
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
                penalised = loss + sum(model.head.losses) * tf.reduce_sum(named["weight"])
        of_dense, of_rows = tape.gradient(
            penalised, [parts[:count], watched], unconnected_gradients="zero"
        )
        changes = [
            tf.reshape(scope.get_current_value(variable), [-1]) - before
            for variable, before in zip(model.variables[count:], parts[count:], strict=True)
        ]
        return [tf.concat([*of_dense, *changes, [loss]], 0), *of_rows]


class Computed(NamedTuple):
    dense: Array  # gradients, then changes to the untrained variables, then the loss
    shards: list[RowGradients]


class EverySlot(NamedTuple):
    """In a `Kernel`'s place, for a head that needs each slot's numbers."""

    of: str
    runner: BatchRunner

    def shape(self, rows: int, slots: int, width: int) -> tuple[int, ...]:
        return rows, slots, width

    def forward(self, slots: Slots, table: Array, dense: Array, out: Array) -> None:
        kernels.gather(table, slots[0].ravel(), out.reshape(slots[0].size, out.shape[2]), True)
        for slot, columns, _ in self.runner.places:
            out[:, slot] += self.runner.vectors[:, columns] @ self._maps(table)[columns]

    def backward(
        self, slots: Slots, table: Array, dense: Array, of_out: Array, into: tuple[Array, Array]
    ) -> None:
        by_slot = of_out.reshape(slots[0].size, of_out.shape[2])
        kernels.sum_by_index(by_slot, slots[0].ravel(), into[0])
        for slot, columns, _ in self.runner.places:
            self._maps(into[0])[columns] = self.runner.vectors[:, columns].T @ of_out[:, slot]

    def _maps(self, table: Array) -> Array:
        """The rows of the vectors' numbers, which follow the batch's distinct ids."""
        return table[len(table) - self.runner.vectors.shape[1] :]


def _noise(width: int) -> Array:
    return np.random.default_rng(0).standard_normal((NOISE_ROWS, width), np.float32)
