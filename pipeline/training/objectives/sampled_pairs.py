"""Pairwise ranking with negative sampling, for a log that holds only positives."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.features.records import Rows, concatenate
from pipeline.runtime.libraries import fm_layers, tf
from pipeline.tasks.retrieval import Retrieval
from pipeline.training.objectives.base import Batch, Objective

MAX_DRAWS = 32  # bounds rejection sampling, since a user may have chosen nearly every item


class SampledPairs(Objective):
    """Pairs each positive with an item that its user never chose: BPR, and LambdaFM's samplers.

    Yuan et al. 2016, "LambdaFM: Learning Optimal Ranking with Factorization Machines Using
    Lambda Surrogates".
    """

    task, compares_rows = Retrieval, True
    default_sampler, targets = "uniform", ("weight", "pair_weight")

    def prepare(self) -> None:
        assert self.model.feedback
        self.feedback = self.model.feedback.before("validation")
        self.sampler = self.config.train.sampler
        self.kind = self.sampler.kind
        self.reads_model = self.kind in ("dynamic", "rank_aware")
        self.batch_rows = 2 * self.size
        # The context is in both rows of a pair, and should be regularized once.
        self.slot_l2_scales[:] = 0.5
        self.slot_l2_scales[self.model.split.item_slots] = 1
        counts = self.feedback.catalogue.counts
        # Items that no one chose are never sampled: as negatives they would penalize new items.
        self.by_popularity = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        self.harmonic = np.cumsum(1 / np.arange(1, len(self.by_popularity) + 1))

    def batch(self, window: Rows, picks: np.ndarray, seed: tuple[int, ...]) -> Batch:
        batch = super().batch(window, picks, seed)
        positives = batch.rows
        users = self.feedback.users.index_of(window["group"][self.padded(picks)])
        items, weights = self.negatives(positives, users, np.random.default_rng(seed))
        negatives = self._with_items(positives, items[:, None])
        targets = {
            "weight": np.tile(batch.targets["weight"], 2),
            "pair_weight": np.tile(weights, 2),
        }
        return Batch(concatenate([positives, negatives]), targets)

    def negatives(
        self, positives: Rows, users: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample a negative item for each positive. Returns the items and the pairs' weights."""
        count = self.sampler.candidates if self.reads_model else 1
        items, valid = self._draw(users, count, random)
        rows = np.arange(len(users))
        chosen = np.zeros(len(users), int)
        weights: Any = 1.0
        if self.reads_model:
            scores = self.model.logits(self._with_items(positives, items)).reshape(items.shape)
            scores[~valid] = -np.inf
        if self.kind == "dynamic":
            ranks = _decaying_ranks(count, self.sampler.rho, rows.shape, random)
            chosen = np.argsort(-scores, axis=1, kind="stable")[rows, ranks]
        elif self.kind == "rank_aware":
            violating = scores > self.model.logits(positives)[:, None] - self.sampler.margin
            chosen = violating.argmax(axis=1)
            unobserved = len(self.harmonic) - self.feedback.counts(users)
            rank = np.maximum((unobserved - 1) // (chosen + 1), 1)
            max_rank = max(len(self.harmonic) - 1, 1)
            rank_weights = self.harmonic[rank - 1] / self.harmonic[max_rank - 1]
            weights = np.where(violating.any(axis=1), rank_weights, 0)
        return items[rows, chosen], weights * valid[rows, chosen]

    def _draw(
        self, users: np.ndarray, count: int, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw `count` items per user. Also returns whether each is one the user never chose."""
        users = users.repeat(count)
        size = len(self.by_popularity)
        items = np.zeros(len(users), np.int64)
        pending = np.arange(len(users))
        for _ in range(MAX_DRAWS):
            if self.kind == "static":
                ranks = _decaying_ranks(size, self.sampler.rho, pending.shape, random)
            else:
                ranks = random.integers(size, size=len(pending))
            items[pending] = self.by_popularity[ranks]
            pending = pending[self.feedback.chose(users[pending], items[pending])]
            if not len(pending):
                break
        valid = np.ones(len(users), bool)
        valid[pending] = False
        return items.reshape(-1, count), valid.reshape(-1, count)

    def _with_items(self, rows: Rows, items: np.ndarray) -> Rows:
        return self.feedback.catalogue.paired_with(rows, items, self.model.item_columns)

    def loss(self, rows: Any, targets: dict[str, tf.Tensor]) -> tf.Tensor:
        scores = tf.transpose(tf.reshape(self.score(rows), [2, -1]))
        losses = fm_layers.PairwiseLoss().call(tf.constant([[1.0, 0.0]]), scores)
        return tf.reduce_sum((targets["weight"] * targets["pair_weight"])[: self.size] * losses)


def _decaying_ranks(
    count: int, rho: float, shape: tuple[int, ...], random: np.random.Generator
) -> np.ndarray:
    """Draw ranks q below `count`, in proportion to exp(-q / (count rho))."""
    spread = -count * rho * np.log1p(random.random(shape) * np.expm1(-1 / rho))
    return spread.astype(np.int64).clip(max=count - 1)
