"""Bayesian FM: the mean of Gibbs samples, cut down to one ordinary FM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse
from threadpoolctl import threadpool_limits

from pipeline.evaluation.comparison import Comparison
from pipeline.features.records import concatenate
from pipeline.runtime.console import say
from pipeline.runtime.libraries import numba_kernel
from pipeline.training.trainers.base import HeldOut
from pipeline.training.trainers.sgd import SGD

if TYPE_CHECKING:
    from pipeline.model.model import Model

MAX_WORK = 2e9  # slots times dim^2 in a sweep, which is then under a second
BURN_IN = 10
DESCENT_SHARE = 0.3  # of the result: the two kinds of fit err in different ways
SIGMAS = 2  # by which sampling may trail the best epoch, which the validation rows chose

Array = np.ndarray


class Gibbs(SGD):
    """Gradient descent, followed by Gibbs sampling if the model is a small plain FM.

    The checkpoint also holds the weights from before sampling, from which a refit goes on.
    """

    def prepare(self) -> None:
        super().prepare()
        config, records, model, train = self.config, self.records, self.model, self.config.train
        is_plain = config.model.is_plain_fm and train.objective == "squared"
        is_plain = is_plain and not (train.continue_from or records.schema.vector_length)
        work = records.rows("train") * len(model.head.fields) * max(model.head.dim, 16) ** 2
        is_wanted = train.gibbs_sweeps and len(train.learned_penalties or ()) == 2
        self.applies = is_plain and is_wanted and work <= MAX_WORK and records.rows("validation")
        self.is_sampled = self.state.add("gibbs_is_sampled", np.zeros(1, bool), inherited=False)
        self.sampled = (
            [model.table.weights, model.table.factors, model.dense] if self.applies else []
        )
        self.unsampled = [
            self.state.add(f"gibbs_unsampled_{number}", np.zeros_like(array), inherited=False)
            for number, array in enumerate(self.sampled)
        ]

    def improve_best_epoch(self) -> dict[str, Any] | None:
        if not self.applies:
            return None
        task = self.config.task
        before = task.predict(self.model, self.records, "validation")
        self._sample(["train"])
        after = task.predict(self.model, self.records, "validation")
        if (result := Comparison(task.monitor, after, before)).is_worse(SIGMAS):
            self._undo_sampling()
            return None
        say(
            "train", f"Gibbs sampling took validation {task.monitor.name} to {result.candidate:.4f}"
        )
        return dict(task.measure(after))

    def _refit(self, held_out: HeldOut, epoch: int, joint_epochs: int) -> None:
        if was_sampled := self.is_sampled[0]:
            self._undo_sampling()
        super()._refit(held_out, epoch, joint_epochs)
        if was_sampled:
            self._sample(["train", *held_out.splits])

    def _undo_sampling(self) -> None:
        for array, kept in zip(self.sampled, self.unsampled, strict=True):
            array[:] = kept
        self.is_sampled[0] = False

    def _sample(self, splits: Sequence[str]) -> None:
        for array, kept in zip(self.sampled, self.unsampled, strict=True):
            kept[:] = array
        self.is_sampled[0] = True
        rows = concatenate([part for split in splits for part in self.records.stream(split)])
        sample(self.model, rows, self.config.train.gibbs_sweeps, self.config.train.seed)


@threadpool_limits.wrap(1)
def sample(model: Model, rows: dict[str, Array], sweeps: int, seed: int) -> None:
    """Replace the model with the posterior mean on those rows, starting from it.

    The mean of the samples' V V' has a high rank, so its largest directions are kept.
    """
    chain, dim = Chain(model, rows, seed), model.head.dim
    descent = chain.numbers.copy()
    weights, factors = np.zeros_like(descent[:, :1]), descent[:, :0]
    for _ in range(BURN_IN):
        chain.sweep()
    for _ in range(sweeps):
        means = chain.sweep()
        weights += means[:, :1]
        factors = _largest(np.hstack([factors, means[:, 1:]]), chain.counts, 2 * dim)
    share = (1 - DESCENT_SHARE) / sweeps
    weights = weights * share + descent[:, :1] * DESCENT_SHARE
    factors = np.hstack([factors * share**0.5, descent[:, 1:] * DESCENT_SHARE**0.5])
    if not np.isfinite(factors).all():
        return
    ids = np.flatnonzero(model.table.live | (chain.counts > 0))
    model.table.assign(ids, weights[ids], _largest(factors, chain.counts, dim)[ids])
    model.view(model.head.bias)[:] += np.average(_errors(model, rows), weights=chain.row_weights)


def _errors(model: Model, rows: dict[str, Array]) -> Array:
    """In the labels' standard deviations."""
    return (rows["label"] - model.logits(rows)) / model.view(model.head.calibration)[0]


def _largest(factors: Array, counts: Array, rank: int) -> Array:
    """Factors of that rank with the nearest products, where common ids count for more."""
    _, directions = np.linalg.eigh(np.nan_to_num(factors.T @ (factors * counts[:, None])))
    return factors @ directions[:, -rank:]


class Chain:
    """An id's weight and factors have a normal prior, with a precision for each field and column.

    Its mean is in proportion to the id's log count, since popular things are rated differently.
    Freudenthaler, Schmidt-Thieme and Rendle 2011, "Bayesian Factorization Machines".
    """

    def __init__(self, model: Model, rows: dict[str, Array], seed: int) -> None:
        ids, self.fields = rows["ids"], model.schema.fields
        values = rows.get("values", np.ones(ids.shape, np.float32))
        places = np.arange(len(ids), dtype=np.int32).repeat(ids.shape[1]), ids.ravel()
        self.matrix = scipy.sparse.csc_array((values.ravel(), places), (len(ids), len(model.table)))
        self.matrix.eliminate_zeros()
        self.counts = np.diff(self.matrix.indptr).astype(np.float32)
        self.row_weights = rows.get("weight", np.ones(len(ids), np.float32))
        self.row_weights = self.row_weights / self.row_weights.mean()
        self.numbers = np.hstack(model.values_of(np.arange(len(model.table))))
        self.sums, self.errors = self.matrix @ self.numbers, _errors(model, rows)
        self.random = np.random.default_rng(seed)

    def sweep(self) -> Array:
        """Draw everything anew. Returns the ids' conditional means, which vary less than draws."""
        random, errors, weights = self.random, self.errors, self.row_weights
        certainty = random.gamma(len(errors) / 2 + 1, 2 / (weights @ errors**2 + 1))
        errors -= random.normal(weights @ errors / len(errors), (certainty * len(errors)) ** -0.5)
        means, precisions = self._draw_priors()
        noise = random.standard_normal(means.shape, np.float32)
        matrix = self.matrix.indptr, self.matrix.indices, self.matrix.data
        of_rows = self.sums, errors, weights * np.float32(certainty)
        _draw_ids(matrix, of_rows, (self.numbers, means, precisions, noise))
        return means

    def _draw_priors(self) -> Array:
        priors = np.empty((2, *self.numbers.shape), np.float32)
        for field in self.fields:
            seen, popularity = self.counts[field.span] > 0, np.log1p(self.counts[field.span])
            popularity -= popularity[seen].mean() if seen.any() else 0
            popularity *= field.key_set is not None
            numbers, known = self.numbers[field.span][seen], popularity[seen]
            spread = known @ known + 1
            slopes = known @ numbers / spread
            squares = (numbers**2).sum(axis=0) - slopes**2 * spread
            precisions = self.random.gamma((len(known) + 1) / 2, 2 / (squares.clip(0) + 0.01))
            slopes = self.random.normal(slopes, (precisions * spread) ** -0.5)
            priors[0, field.span], priors[1, field.span] = np.outer(popularity, slopes), precisions
        return priors


@numba_kernel
def _draw_ids(matrix: Sequence[Array], of_rows: Sequence[Array], of_ids: Sequence[Array]) -> None:
    """One id at a time: with the others fixed, a row's score is linear in its numbers."""
    (starts, rows, values), (sums, errors, weights) = matrix, of_rows
    numbers, means, precisions, noise = of_ids
    width = numbers.shape[1]
    system, vectors = np.empty((width, width), np.float32), np.empty((3, width), np.float32)
    pull, slopes, old = vectors[0], vectors[1], vectors[2]
    for id_ in range(len(numbers)):
        system[:] = 0
        for k in range(width):
            old[k], system[k, k] = numbers[id_, k], precisions[id_, k]
            pull[k] = precisions[id_, k] * (means[id_, k] - old[k])
        for at in range(starts[id_], starts[id_ + 1]):
            row, x = rows[at], values[at]
            for k in range(width):
                slopes[k] = x * (sums[row, k] - x * old[k])
            slopes[0] = x
            for k in range(width):
                weighted = weights[row] * slopes[k]
                pull[k] += weighted * errors[row]
                for other in range(width):
                    system[k, other] += weighted * slopes[other]
        _solve_with_noise(system, pull, noise[id_])
        for k in range(width):
            means[id_, k], numbers[id_, k] = old[k] + pull[k], old[k] + noise[id_, k]
        for at in range(starts[id_], starts[id_ + 1]):
            row, x = rows[at], values[at]
            gain = noise[id_, 0]
            for k in range(1, width):
                gain += noise[id_, k] * (sums[row, k] - x * old[k])
                sums[row, k] += x * noise[id_, k]
            errors[row] -= x * gain


@numba_kernel
def _solve_with_noise(system: Array, pull: Array, noise: Array) -> None:
    """`pull` becomes the solution, and `noise` a draw around it. A LAPACK call would take longer
    than these few sums."""
    for k in range(len(pull)):
        for column in range(k + 1):
            rest = system[k, column]
            for before in range(column):
                rest -= system[k, before] * system[column, before]
            system[k, column] = np.sqrt(rest) if column == k else rest / system[column, column]
        for before in range(k):
            pull[k] -= system[k, before] * pull[before]
        pull[k] /= system[k, k]
        noise[k] += pull[k]
    for k in range(len(pull) - 1, -1, -1):
        for after in range(k + 1, len(pull)):
            pull[k] -= system[after, k] * pull[after]
            noise[k] -= system[after, k] * noise[after]
        pull[k], noise[k] = pull[k] / system[k, k], noise[k] / system[k, k]
