"""One thread's part of a step: a batch's ids out of the table, through XLA, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fm_layers.head import Gathered, Summed
from pipeline.features import vector
from pipeline.model import kernels
from pipeline.model.model import Model
from pipeline.model.table import aligned_zeros
from pipeline.runtime.libraries import direct_call
from pipeline.training.objectives.base import Batch, Objective
from pipeline.training.priors import Priors
from pipeline.training.updates import Update

NOISE_ROWS = 4096


class BatchRunner:
    """Holds the buffers of a step. The inputs of the compiled function are views of them."""

    def __init__(
        self, model: Model, objective: Objective, priors: Priors, gradients: Any = None
    ) -> None:
        """Runners after the first pass its `gradients`, so that XLA compiles once."""
        self.model, self.objective, self.priors = model, objective, priors
        shape = (objective.batch_rows, len(model.head.fields))
        cells = shape[0] * shape[1]
        self.indices, self.values = np.zeros(shape, np.int32), aligned_zeros(shape)
        self.values[:] = 1
        self.lookup = np.zeros(2 << cells.bit_length(), np.int32)
        self.ids, self.uses = np.zeros(0, np.int32), np.zeros((0, 1), np.float32)
        self.places, room = (
            list(vector.places(model.schema.fields)),
            cells + model.schema.vector_length,
        )
        self.weights = aligned_zeros((room, model.head.linear_width))  # of the distinct ids
        self.factors = aligned_zeros((room, model.head.factor_width))
        self.vectors = np.zeros((shape[0], model.schema.vector_length), np.float32)
        shape_of_noise = NOISE_ROWS, model.head.factor_width
        self.noise = np.random.default_rng(0).standard_normal(shape_of_noise, np.float32)
        self.targets = aligned_zeros((len(objective.targets), shape[0]))
        self.dense = aligned_zeros(model.dense.shape)
        self.seed = aligned_zeros((2,), np.int64)
        self.for_head = self.make_buffers()
        self.inputs = [*map(_as_tensor, [self.targets, self.dense, self.seed, *self.for_head])]
        compiled = tf.function(self._gradients, jit_compile=True, autograph=False)
        self.gradients = gradients or direct_call(compiled.get_concrete_function(*self.inputs))

    def make_buffers(self) -> list[np.ndarray]:
        """What the head is given."""
        by_slot = [
            aligned_zeros((*self.indices.shape, part.shape[1]))
            for part in (self.weights, self.factors)
        ]
        return [*by_slot, self.values] if self.model.schema.has_values else by_slot

    def as_rows(
        self, tensors: Sequence[tf.Tensor]
    ) -> tuple[Gathered | Summed, Sequence[tf.Tensor]]:
        """The buffers as the head takes them, and those whose gradients are needed."""
        return Gathered(*tensors), tensors[:2]

    def forward(self) -> None:
        """Fill the head's buffers from the distinct ids."""
        for compact, by_slot in zip((self.weights, self.factors), self.for_head, strict=False):
            kernels.gather(compact, self.indices.ravel(), _as_matrix(by_slot), True)
            for slot, columns, _ in self.places:
                by_slot[:, slot] += self.vectors[:, columns] @ self._maps(compact)[columns]

    def _maps(self, compact: np.ndarray) -> np.ndarray:
        """The rows of the vectors' numbers, which follow the batch's distinct ids."""
        return compact[len(self.ids) - self.vectors.shape[1] : len(self.ids)]

    def backward(self, gradients: list[np.ndarray]) -> None:
        """Replace the distinct ids with their gradients."""
        for compact, by_slot in zip((self.weights, self.factors), gradients, strict=True):
            kernels.sum_by_index(
                _as_matrix(by_slot), self.indices.ravel(), compact[: len(self.ids)]
            )
            for slot, columns, _ in self.places:
                self._maps(compact)[columns] = self.vectors[:, columns].T @ by_slot[:, slot]

    def load(self, batch: Batch | None, seed: int, step: int) -> None:
        """Take a batch and find its distinct ids. A worker that has run out passes None."""
        if batch is None:
            self.ids, self.uses = self.ids[:0], self.uses[:0]
            return
        self.seed[:] = seed, step << 40
        for buffer, name in zip(self.targets, self.objective.targets, strict=True):
            buffer[:] = batch.targets[name]
        if "values" in batch.rows:
            self.values[:] = batch.rows["values"]
        self.ids = kernels.find_distinct(
            batch.rows["ids"].ravel(), self.indices.ravel(), self.lookup
        )
        weights, penalties = batch.targets["weight"], self.objective.slot_penalties
        self.uses = kernels.count_uses(self.indices, self.values, weights, penalties, len(self.ids))
        for slot, _, ids in self.places:
            self.vectors, uses = batch.rows["vectors"], weights.sum() * penalties[slot]
            self.ids = np.append(self.ids, ids)
            self.uses = np.vstack([self.uses, np.full((len(ids), 1), uses, np.float32)])

    def fetch(self) -> None:
        """Copy what this batch needs of the model."""
        self.model.table.copy_into(self.ids, self.weights, self.factors)
        self.dense[:] = self.model.dense

    def compute(self) -> Update:
        count = len(self.ids)
        if count:
            if 1 in self.priors.parts:
                scales = self.priors.by_id[:, 2][self.ids]
                start = hash(tuple(self.seed.tolist())) % NOISE_ROWS
                kernels.add_noise(self.factors, scales, self.noise, start)
            self.forward()
            outputs = self.gradients(*self.inputs)
            dense, *of_buffers = (np.asarray(memoryview(part)) for part in outputs)
            self.backward(of_buffers)
        else:
            dense = np.zeros(len(self.dense) + 1, np.float32)
        return Update(self.ids, self.uses, self.weights[:count], self.factors[:count], dense)

    def _gradients(
        self, targets: tf.Tensor, dense: tf.Tensor, seed: tf.Tensor, *buffers: tf.Tensor
    ) -> list[tf.Tensor]:
        """A pure function: `Update.dense`, then the gradients of the buffers."""
        model, (rows, watched) = self.model, self.as_rows(buffers)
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


class SummingRunner(BatchRunner):
    """For a head that needs only each row's sums. No vector is then written out for each slot,
    and the whole step stays in the cache."""

    def make_buffers(self) -> list[np.ndarray]:
        self.spare = aligned_zeros(self.factors.shape)
        size, width = len(self.indices), self.factors.shape[1]
        return [aligned_zeros((size,)), aligned_zeros((size, width)), aligned_zeros((size, width))]

    def as_rows(
        self, tensors: Sequence[tf.Tensor]
    ) -> tuple[Gathered | Summed, Sequence[tf.Tensor]]:
        return Summed(*tensors), tensors

    def forward(self) -> None:
        kernels.sum_slots(self.indices, self.values, self.weights, self.factors, (*self.for_head,))

    def backward(self, gradients: list[np.ndarray]) -> None:
        self.factors, self.spare = self.spare, self.factors
        of_ids = self.weights[: len(self.ids)], self.factors[: len(self.ids)]
        kernels.sum_slots_backward(self.indices, self.values, self.spare, (*gradients,), of_ids)


def _as_matrix(by_slot: np.ndarray) -> np.ndarray:
    return by_slot.reshape(by_slot.shape[0] * by_slot.shape[1], by_slot.shape[2])


def _as_tensor(array: np.ndarray) -> tf.Tensor:
    """With the array's own memory."""
    if not array.size:
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
