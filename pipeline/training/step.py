"""The training step: gather a batch's rows, run the Keras head in XLA, update those rows."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from fm_layers.head import Gathered
from pipeline.model import Model, aligned_zeros
from pipeline.training import kernels
from pipeline.training.objectives import Batch, Objective
from pipeline.training.updates import Update, Updater


def gradient_function(model: Model, objective: Objective) -> Any:
    """A pure function from a batch's gathered rows and the dense vector to their gradients."""

    @tf.function(jit_compile=True, autograph=False)
    def gradients(
        weights: tf.Tensor,
        factors: tf.Tensor,
        values: tf.Tensor,
        targets: tf.Tensor,
        dense: tf.Tensor,
        seed: tf.Tensor,
    ) -> list[tf.Tensor]:
        parts, count = model.parts(dense), len(model.head.trainable_weights)
        inputs = [weights, factors, *parts[:count]]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            with model.bound_to(parts, seed) as scope:
                rows = Gathered(weights, factors, values if model.schema.has_values else None)
                loss = objective.loss(rows, *tf.unstack(targets))
                penalised = loss + sum(model.head.losses) * tf.reduce_sum(targets[1])
        found = tape.gradient(penalised, inputs, unconnected_gradients="zero")
        after = [scope.get_current_value(variable) for variable in model.variables[count:]]
        changes = [
            tf.reshape(new, [-1]) - old for new, old in zip(after, parts[count:], strict=True)
        ]
        flat = [
            tf.reshape(tf.convert_to_tensor(part), [-1]) for part in (*found[2:], *changes, loss)
        ]
        return [found[0], found[1], tf.concat(flat, 0)]

    return gradients


class Lane:
    """One thread's buffers. The inputs of the compiled function share their memory."""

    def __init__(self, model: Model, objective: Objective, gradients: Any) -> None:
        self.model, self.objective = model, objective
        shape = (objective.batch_rows, len(model.head.fields))
        cells, self.tables = shape[0] * shape[1], (model.weights, model.factors)
        self.gathered = [aligned_zeros((cells, table.shape[1])) for table in self.tables]
        self.compact = [aligned_zeros((cells, table.shape[1])) for table in self.tables]
        self.values, self.targets = aligned_zeros(shape), aligned_zeros((3, shape[0]))
        self.dense, self.seed = aligned_zeros(model.dense.shape), aligned_zeros((2,), np.int64)
        self.distinct, self.places = np.zeros((2, cells), np.int32)
        self.lookup = np.zeros(2 << cells.bit_length(), np.int32)
        self.counts, self.occurrences = (
            np.zeros((cells, 1), np.float32),
            np.zeros(shape, np.float32),
        )
        shaped = [array.reshape(*shape, array.shape[1]) for array in self.gathered]
        self.inputs = [*map(_share, [*shaped, self.values, self.targets, self.dense, self.seed])]
        self.gradients = gradients.get_concrete_function(*self.inputs)
        self.rows = self.distinct[:0]

    def load(self, batch: Batch | None, seed: int, step: int) -> None:
        """Take a batch and find its distinct rows. A worker that has run out passes None."""
        self.rows = self.distinct[:0]
        if batch is None:
            return
        count = kernels.find_distinct(batch.ids.ravel(), self.distinct, self.places, self.lookup)
        self.rows, self.targets[:], self.seed[:] = (
            self.distinct[:count],
            batch.targets,
            (seed, step << 40),
        )
        np.multiply(self.targets[1, :, None], self.objective.penalty_shares, out=self.occurrences)
        if batch.values is not None:
            self.values[:] = batch.values
            self.occurrences *= batch.values != 0
        kernels.sum_by_place(self.occurrences.reshape(-1, 1), self.places, self.counts[:count])

    def fetch(self) -> None:
        """Copy what this batch needs of the model."""
        for table, compact in zip(self.tables, self.compact, strict=True):
            kernels.fetch(table, self.rows, compact)
        self.dense[:] = self.model.dense

    def compute(self) -> Update:
        count = len(self.rows)
        sums = [compact[:count] for compact in self.compact]
        if not count:
            return Update(
                self.rows,
                self.counts[:0],
                sums[0],
                sums[1],
                np.zeros(len(self.dense) + 1, np.float32),
            )
        for compact, gathered in zip(self.compact, self.gathered, strict=True):
            kernels.expand(compact, self.places, gathered)
        *by_slot, dense = (np.asarray(memoryview(t)) for t in self.gradients(*self.inputs))
        for gradient, gathered, total in zip(by_slot, self.gathered, sums, strict=True):
            kernels.sum_by_place(gradient.reshape(gathered.shape), self.places, total)
        return Update(self.rows.copy(), self.counts[:count].copy(), sums[0], sums[1], dense)


def _share(array: np.ndarray) -> tf.Tensor:
    return (
        tf.experimental.dlpack.from_dlpack(array.__dlpack__()) if array.size else tf.constant(array)
    )


class Stepper:
    """Runs steps on several threads, with one result for one seed.

    The lanes take turns at the model, always in the same order: apply my last update, fetch my
    next rows. They compute at the same time. A gradient is therefore `threads - 1` steps old when
    it is applied, as in lock-free SGD, but nothing depends on timing.
    """

    def __init__(
        self,
        updater: Updater,
        objective: Objective,
        threads: int,
        combine: Callable[[Update], Update],
    ) -> None:
        self.updater, self.combine = updater, combine
        gradients = gradient_function(updater.model, objective)
        self.lanes = [Lane(updater.model, objective, gradients) for _ in range(threads)]

    def run(self, batch_at: Callable[[int], Batch | None], steps: int, seed: int) -> float:
        """Take `steps` steps and return the summed loss, each batch's from before its update."""
        count, losses, failed = len(self.lanes), [], threading.Event()
        turns = [threading.Semaphore(int(index == 0)) for index in range(count)]

        def work(index: int) -> None:
            lane, pending = self.lanes[index], None
            try:
                for step in range(index, steps + count, count):
                    if step < steps:
                        lane.load(batch_at(step), seed, step)
                    turns[index].acquire()
                    if failed.is_set():
                        return
                    if pending is not None:
                        update = self.combine(pending)
                        if update is not pending:
                            self.updater.start_rows(update.rows)
                        if len(update.rows):
                            self.updater.apply(update)
                        losses.append(float(update.dense[-1]))
                    if step < steps:
                        self.updater.start_rows(lane.rows)
                        lane.fetch()
                    turns[(index + 1) % count].release()
                    pending = lane.compute() if step < steps else None
            except BaseException:
                failed.set()
                for turn in turns:
                    turn.release()
                raise

        with ThreadPoolExecutor(count) as pool:
            list(pool.map(work, range(count)))
        return sum(losses)
