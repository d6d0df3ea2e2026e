"""RankNet, over labelled lists."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipeline.config import Config
from pipeline.config.section import require
from pipeline.features.records import Rows
from pipeline.runtime.libraries import fm_layers, tf
from pipeline.tasks.ranking import Ranking
from pipeline.training.objectives.base import Batch, Objective
from pipeline.training.objectives.sampled_pairs import SampledPairs


class Pairwise(Objective):
    """A loss over the pairs within each group.

    Batches are packed with whole groups. A group that is longer than a batch is cut at random.
    """

    task, compares_rows, targets = Ranking, True, ("label", "weight", "list")
    on_implicit_data: type[Objective] = SampledPairs
    pair_loss = "PairwiseLoss"  # in fm_layers

    @classmethod
    def check(cls, config: Config) -> None:
        data = config.data
        require(data.group, f"objective {config.train.objective} needs data.group")
        require(
            (data.validation and data.test) or data.split_by == "group" or config.group_is_field,
            f"objective {config.train.objective} needs whole groups: write `data.split.by: group`, "
            "or give validation and test files",
        )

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
        batch = super().batch(window, picks, seed)
        groups = window["group"][picks]
        lists = -1 - np.arange(self.size)  # each padding row is alone in its list, so has no pair
        lists[: len(picks)] = np.cumsum(np.append(0, groups[1:] != groups[:-1]))
        batch.targets["list"] = lists
        return batch

    def loss(self, rows: Any, targets: dict[str, tf.Tensor]) -> tf.Tensor:
        pairs = getattr(fm_layers, self.pair_loss)()
        same_list = targets["list"][:, None] == targets["list"]
        losses = pairs.row_losses(targets["label"], self.score(rows), same_list)
        return tf.reduce_sum(targets["weight"] * losses)
