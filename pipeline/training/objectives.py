"""Objectives: how a window of rows is cut into batches, and a batch's loss."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fm_layers import LambdaLoss, PairwiseLoss, robust_margin
from fm_layers.head import Gathered, Summed
from pipeline.config import Config
from pipeline.features.records import Records, Rows
from pipeline.model import Model


class Batch(NamedTuple):
    ids: np.ndarray
    values: np.ndarray | None
    targets: np.ndarray  # (3, rows): label, weight, list


class Objective:
    """Rows in random order, each with a loss of its own. Losses are summed, not averaged."""

    reads_model = False  # whether making a batch looks at the current scores

    def __init__(self, model: Model, config: Config, records: Records, size: int) -> None:
        self.model, self.config = model, config
        self.needs_slots = bool(config.train.robust) or config.train.objective == "softmax"
        self.size = self.batch_rows = size
        self.mean_weight = records.report["splits"]["train"]["mean_weight"]
        self.penalty_shares = np.ones(len(model.head.fields), np.float32)

    def plan(self, window: Rows, random: np.random.Generator) -> list[np.ndarray]:
        """The window's rows that make up each batch."""
        order = random.permutation(len(window["label"]))
        return [order[start : start + self.size] for start in range(0, len(order), self.size)]

    def batch(self, window: Rows, picks: np.ndarray, seed: tuple[int, ...]) -> Batch:
        """A short batch is filled up with repeats of no weight, so that XLA sees one shape."""
        real, picks = len(picks), self.filled(picks)
        targets = np.ones((3, self.size), np.float32)
        targets[0] = window["label"][picks]
        if "weight" in window:
            targets[1] = window["weight"][picks] / self.mean_weight
        targets[1, real:] = 0
        values = window["values"].take(picks, 0) if "values" in window else None
        return Batch(window["ids"].take(picks, 0), values, targets)

    def filled(self, picks: np.ndarray) -> np.ndarray:
        return picks if len(picks) == self.size else np.resize(picks, self.size)

    def loss(
        self, rows: Gathered | Summed, labels: tf.Tensor, weights: tf.Tensor, lists: tf.Tensor
    ) -> tf.Tensor:
        raise NotImplementedError


class Logistic(Objective):
    def loss(
        self, rows: Gathered | Summed, labels: tf.Tensor, weights: tf.Tensor, lists: tf.Tensor
    ) -> tf.Tensor:
        # Sampling negatives raises the odds by 1 / keep. Adding that here, and only here, leaves
        # the model's own logit calibrated.
        correction = np.log(self.config.data.keep_negatives)
        logits = self.model.head.score(rows, training=True) - correction
        errors = tf.where(labels > 0, -logits, logits)
        if robust := self.config.train.robust:
            assert isinstance(rows, Gathered)
            errors += robust_margin(rows, robust.linear_radius, robust.pair_radius)
        return tf.reduce_sum(weights * tf.nn.softplus(errors))


class Squared(Objective):
    def loss(
        self, rows: Gathered | Summed, labels: tf.Tensor, weights: tf.Tensor, lists: tf.Tensor
    ) -> tf.Tensor:
        # Errors are measured in the labels' standard deviations, so settings suit any scale.
        head = self.model.head
        errors = (head.score(rows, training=True) - labels) / head.calibration[0]
        return tf.reduce_sum(weights * tf.square(errors)) / 2


class Listwise(Objective):
    """Whole groups, packed end to end. One longer than a batch is cut at random."""

    def plan(self, window: Rows, random: np.random.Generator) -> list[np.ndarray]:
        _, groups = np.unique(window["group"], return_inverse=True)
        groups = random.permutation(groups.max() + 1)[groups]
        order = np.lexsort((random.random(len(groups)), groups))
        ends = np.cumsum(np.bincount(groups))
        batches, start = [], 0
        while start < len(order):
            fitting = ends[: np.searchsorted(ends, start + self.size, side="right")]
            end = fitting[-1] if len(fitting) and fitting[-1] > start else start + self.size
            batches.append(order[start:end])
            start = end
        return batches

    def batch(self, window: Rows, picks: np.ndarray, seed: tuple[int, ...]) -> Batch:
        batch, groups = super().batch(window, picks, seed), window["group"][picks]
        batch.targets[2] = -1 - np.arange(self.size)  # each filler is a list by itself
        batch.targets[2, : len(picks)] = np.cumsum(np.append(0, groups[1:] != groups[:-1]))
        return batch

    def loss(
        self, rows: Gathered | Summed, labels: tf.Tensor, weights: tf.Tensor, lists: tf.Tensor
    ) -> tf.Tensor:
        pairs = LambdaLoss() if self.config.train.objective == "lambda" else PairwiseLoss()
        scores, together = self.model.head.score(rows, training=True), lists[:, None] == lists
        return tf.reduce_sum(weights * pairs.row_losses(labels, scores, together))
