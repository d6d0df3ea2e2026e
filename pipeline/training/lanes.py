"""One thread's part of a step: a batch's rows out of the table, through XLA, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fm_layers.head import Gathered, Summed
from pipeline.model import Model, aligned_zeros
from pipeline.training import kernels
from pipeline.training.objectives import Batch, Objective
from pipeline.training.updates import Update


class Lane:
    """Holds the buffers of a step. The inputs of the compiled function share their memory."""

    def __init__(self, model: Model, objective: Objective, gradients: Any = None) -> None:
        """Lanes after the first pass its `gradients`, so that XLA compiles once."""
        self.model, self.objective = model, objective
        shape = (objective.batch_rows, len(model.head.fields))
        cells = shape[0] * shape[1]
        self.places, self.values = np.zeros(shape, np.int32), aligned_zeros(shape)
        self.values[:] = 1
        self.lookup = np.zeros(2 << cells.bit_length(), np.int32)
        self.rows, self.counts = np.zeros(0, np.int32), np.zeros((0, 1), np.float32)
        self.weights = aligned_zeros((cells, model.weights.shape[1]))  # of the distinct rows
        self.factors = aligned_zeros((cells, model.factors.shape[1]))
        self.targets, self.dense = aligned_zeros((3, shape[0])), aligned_zeros(model.dense.shape)
        self.seed = aligned_zeros((2,), np.int64)
        self.for_head = self.make_buffers()
        self.inputs = [*map(_share, [self.targets, self.dense, self.seed, *self.for_head])]
        compiled = tf.function(self._gradients, jit_compile=True, autograph=False)
        self.gradients = gradients or compiled.get_concrete_function(*self.inputs)

    def make_buffers(self) -> list[np.ndarray]:
        """What the head is given."""
        by_slot = [
            aligned_zeros((*self.places.shape, part.shape[1]))
            for part in (self.weights, self.factors)
        ]
        return [*by_slot, self.values] if self.model.schema.has_values else by_slot

    def as_rows(
        self, tensors: Sequence[tf.Tensor]
    ) -> tuple[Gathered | Summed, Sequence[tf.Tensor]]:
        """The buffers as the head takes them, and those whose gradients are needed."""
        return Gathered(*tensors), tensors[:2]

    def forward(self) -> None:
        """Fill the head's buffers from the distinct rows."""
        for compact, by_slot in zip((self.weights, self.factors), self.for_head, strict=False):
            kernels.gather(compact, self.places.ravel(), by_slot.reshape(compact.shape), True)

    def backward(self, gradients: list[np.ndarray]) -> None:
        """Replace the distinct rows with their gradients."""
        for compact, by_slot in zip((self.weights, self.factors), gradients, strict=True):
            kernels.sum_by_place(
                by_slot.reshape(compact.shape), self.places.ravel(), compact[: len(self.rows)]
            )

    def load(self, batch: Batch | None, seed: int, step: int) -> None:
        """Take a batch and find its distinct rows. A worker that has run out passes None."""
        if batch is None:
            self.rows, self.counts = self.rows[:0], self.counts[:0]
            return
        self.targets[:], self.seed[:] = batch.targets, (seed, step << 40)
        if batch.values is not None:
            self.values[:] = batch.values
        self.rows = kernels.find_distinct(batch.ids.ravel(), self.places.ravel(), self.lookup)
        shares = self.objective.penalty_shares
        self.counts = kernels.count_uses(
            self.places, self.values, self.targets[1], shares, len(self.rows)
        )

    def fetch(self) -> None:
        """Copy what this batch needs of the model."""
        kernels.gather(self.model.weights, self.rows, self.weights, False)
        kernels.gather(self.model.factors, self.rows, self.factors, False)
        self.dense[:] = self.model.dense

    def compute(self) -> Update:
        count = len(self.rows)
        if count:
            self.forward()
            # Calling the function itself would check its arguments, and take twice as long.
            outputs = self.gradients.inference_fn.call_flat(
                *self.inputs, *self.gradients.captured_inputs
            )
            dense, *found = (np.asarray(memoryview(part)) for part in outputs)
            self.backward(found)
        else:
            dense = np.zeros(len(self.dense) + 1, np.float32)
        return Update(self.rows, self.counts, self.weights[:count], self.factors[:count], dense)

    def _gradients(
        self, targets: tf.Tensor, dense: tf.Tensor, seed: tf.Tensor, *buffers: tf.Tensor
    ) -> list[tf.Tensor]:
        """A pure function: `Update.dense`, then the gradients of the buffers."""
        model, (rows, watched) = self.model, self.as_rows(buffers)
        parts, count = model.parts(dense), len(model.head.trainable_weights)
        with tf.GradientTape() as tape:
            tape.watch([parts[:count], watched])
            with model.bound_to(parts, seed) as scope:
                loss = self.objective.loss(rows, *tf.unstack(targets))
                penalised = loss + sum(model.head.losses) * tf.reduce_sum(targets[1])
        of_dense, of_rows = tape.gradient(
            penalised, [parts[:count], watched], unconnected_gradients="zero"
        )
        changes = [
            tf.reshape(scope.get_current_value(variable), [-1]) - before
            for variable, before in zip(model.variables[count:], parts[count:], strict=True)
        ]
        return [tf.concat([*of_dense, *changes, [loss]], 0), *of_rows]


class SummingLane(Lane):
    """For a head that needs only each row's sums. No vector is then written out for each slot,
    and the whole step stays in the cache."""

    def make_buffers(self) -> list[np.ndarray]:
        self.spare = aligned_zeros(self.factors.shape)
        size, width = len(self.places), self.factors.shape[1]
        return [aligned_zeros((size,)), aligned_zeros((size, width)), aligned_zeros((size, width))]

    def as_rows(
        self, tensors: Sequence[tf.Tensor]
    ) -> tuple[Gathered | Summed, Sequence[tf.Tensor]]:
        return Summed(*tensors), tensors

    def forward(self) -> None:
        kernels.sum_slots(self.places, self.values, self.weights, self.factors, *self.for_head)

    def backward(self, gradients: list[np.ndarray]) -> None:
        self.factors, self.spare = self.spare, self.factors
        found = self.weights[: len(self.rows)], self.factors[: len(self.rows)]
        kernels.sum_slots_backward(self.places, self.values, self.spare, *found, *gradients)


def _share(array: np.ndarray) -> tf.Tensor:
    if not array.size:
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
