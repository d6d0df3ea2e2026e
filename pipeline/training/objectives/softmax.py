"""Retrieval with in-batch negatives."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.config import Config
from pipeline.config.section import require
from pipeline.features.records import Rows
from pipeline.runtime.libraries import tf
from pipeline.runtime.process import tensorflow_recommenders
from pipeline.tasks.retrieval import Retrieval
from pipeline.training.objectives.base import Batch, Objective


class Softmax(Objective):
    """Sampled softmax over the items of a batch, with the logQ correction for popularity."""

    task, compares_rows, needs_slots = Retrieval, True, True
    targets = ("weight", "item", "popularity")

    @classmethod
    def check(cls, config: Config) -> None:
        require(config.model.splits, f"objective softmax needs {config.model.SEPARABLE_MODELS}")

    def prepare(self) -> None:
        assert self.model.feedback
        self.catalogue = self.model.feedback.catalogue
        self.popularity = self.catalogue.counts.clip(1) / self.catalogue.counts.sum()
        with tensorflow_recommenders() as tfrs:
            retrieval = tfrs.tasks.Retrieval(remove_accidental_hits=True)
        self.softmax = tf.function(retrieval)  # it needs AutoGraph, which the step turns off

    def batch(self, window: Rows, picks: np.ndarray, seed: tuple[int, ...]) -> Batch:
        batch = super().batch(window, picks, seed)
        items = self.catalogue.index_of(window["item"][self.padded(picks)])
        batch.targets["popularity"] = self.popularity[items]
        batch.targets["item"] = np.unique(items, return_inverse=True)[1]
        return batch

    def loss(self, rows: Any, targets: dict[str, tf.Tensor]) -> tf.Tensor:
        split = self.model.split
        context, items = split.sides(rows)
        return self.softmax(
            split.context_vectors(context),
            split.item_vectors(items),
            sample_weight=targets["weight"],
            candidate_sampling_probability=targets["popularity"],
            candidate_ids=tf.cast(targets["item"], tf.int32),
            compute_metrics=False,
            compute_batch_metrics=False,
        )
