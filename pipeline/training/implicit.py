"""Objectives for logs that hold only positives."""

import numpy as np
import tensorflow as tf

from fm_layers import PairwiseLoss
from fm_layers.head import Gathered, Summed
from pipeline.config import Config
from pipeline.features.feedback import Feedback
from pipeline.features.records import Records, Rows
from pipeline.model import Model
from pipeline.recommenders import import_tfrs
from pipeline.training.objectives import Batch, Objective

REDRAWS = 32


class SampledPairs(Objective):
    """Each positive against one item that its user never chose: BPR, and LambdaFM's samplers.

    Yuan et al. 2016, "LambdaFM: Learning Optimal Ranking with Factorization Machines Using
    Lambda Surrogates".
    """

    def __init__(self, model: Model, config: Config, records: Records, size: int) -> None:
        super().__init__(model, config, records, size)
        self.feedback, self.sampler = Feedback.of(records), config.train.sampler
        self.kind = self.sampler.kind
        self.reads_model = self.kind in ("dynamic", "rank_aware")
        self.batch_rows = 2 * size
        # The context is in both rows of a pair, and is penalised once.
        self.penalty_shares[:] = 0.5
        self.penalty_shares[model.split.item_slots] = 1
        counts = self.feedback.catalogue.counts
        self.by_popularity = np.argsort(-counts, kind="stable")
        self.harmonic = np.cumsum(1 / np.arange(1, len(counts) + 1))

    def batch(self, window: Rows, picks: np.ndarray, seed: tuple[int, ...]) -> Batch:
        batch = super().batch(window, picks, seed)
        positives = {"ids": batch.ids} | ({} if batch.values is None else {"values": batch.values})
        users = self.feedback.user_index(window["group"][self.filled(picks)])
        items, weights = self.negatives(positives, users, np.random.default_rng(seed))
        negatives = self._with_items(positives, items[:, None])
        both = {name: np.concatenate([positives[name], negatives[name]]) for name in positives}
        batch.targets[2] = weights
        return Batch(both["ids"], both.get("values"), np.tile(batch.targets, 2))

    def negatives(
        self, positives: Rows, users: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """An item for each positive, and the weight of that pair."""
        count = self.sampler.candidates if self.reads_model else 1
        items, valid = self._draw(users, count, random)
        rows, chosen, weights = np.arange(len(users)), np.zeros(len(users), int), 1.0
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
            weights = violating.any(axis=1) * self.harmonic[rank - 1] / self.harmonic[-2:][0]
        return items[rows, chosen], weights * valid[rows, chosen]

    def _draw(
        self, users: np.ndarray, count: int, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Items, and whether each is not the user's own. A user may have chosen nearly all."""
        users, size = users.repeat(count), len(self.by_popularity)
        items, again = np.zeros(len(users), np.int64), np.arange(len(users))
        for _ in range(REDRAWS):
            if self.kind == "static":
                items[again] = self.by_popularity[
                    _decaying_ranks(size, self.sampler.rho, again.shape, random)
                ]
            else:
                items[again] = random.integers(size, size=len(again))
            if not len(again := again[self.feedback.chose(users[again], items[again])]):
                break
        valid = np.ones(len(users), bool)
        valid[again] = False
        return items.reshape(-1, count), valid.reshape(-1, count)

    def _with_items(self, rows: Rows, items: np.ndarray) -> Rows:
        return self.feedback.catalogue.paired_with(rows, items, self.model.split.item_slots)

    def loss(
        self, rows: Gathered | Summed, labels: tf.Tensor, weights: tf.Tensor, lists: tf.Tensor
    ) -> tf.Tensor:
        scores = tf.transpose(tf.reshape(self.model.head.score(rows, training=True), [2, -1]))
        losses = PairwiseLoss().call(tf.constant([[1.0, 0.0]]), scores)
        return tf.reduce_sum((weights * lists)[: self.size] * losses)


def _decaying_ranks(
    count: int, rho: float, shape: tuple[int, ...], random: np.random.Generator
) -> np.ndarray:
    """Ranks q below `count`, drawn in proportion to exp(-q / (count rho))."""
    spread = -count * rho * np.log1p(random.random(shape) * np.expm1(-1 / rho))
    return spread.astype(np.int64).clip(max=count - 1)


class Softmax(Objective):
    """Each positive against the other items of its batch, corrected for their popularity."""

    def __init__(self, model: Model, config: Config, records: Records, size: int) -> None:
        super().__init__(model, config, records, size)
        self.catalogue = Feedback.of(records).catalogue
        self.shares = self.catalogue.counts / self.catalogue.counts.sum()
        task = import_tfrs().tasks.Retrieval(remove_accidental_hits=True)
        self.task = tf.function(task)  # it needs AutoGraph, which the step itself does without

    def batch(self, window: Rows, picks: np.ndarray, seed: tuple[int, ...]) -> Batch:
        batch = super().batch(window, picks, seed)
        items = self.catalogue.index_of(window["item"][self.filled(picks)])
        batch.targets[0] = self.shares[items]
        batch.targets[2] = np.unique(items, return_inverse=True)[1]
        return batch

    def loss(
        self, rows: Gathered | Summed, labels: tf.Tensor, weights: tf.Tensor, lists: tf.Tensor
    ) -> tf.Tensor:
        assert isinstance(rows, Gathered)
        split = self.model.split
        context, items = split.sides(rows)
        return self.task(
            split.context_vectors(context),
            split.item_vectors(items),
            sample_weight=weights,
            candidate_sampling_probability=labels,
            candidate_ids=tf.cast(lists, tf.int32),
            compute_metrics=False,
            compute_batch_metrics=False,
        )
