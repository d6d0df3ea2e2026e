"""The rows that an update trains on: its own records, and blocks of earlier ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.config import DataConfig
from pipeline.features.records import SPLITS, BlockRange, Records, Rows, concatenate, take
from pipeline.preprocess.randomness import SPLITTING, splitmix64
from pipeline.preprocess.shards import is_sampled_out


@dataclass(frozen=True, eq=False)
class ReplayedRecords:
    """One training's records, as they are replayed."""

    records: Records  # with the ids of the model that learns them
    weight: float = 1  # of its rows
    corrections: tuple[np.ndarray, np.ndarray] | None = None  # sorted row numbers, and new labels
    validation_share: float = 0  # of its training rows to hold out, if it has none of its own


@dataclass(frozen=True)
class ReplayedBlock:
    """A block of a source, or rows of it that are not in its files."""

    source: ReplayedRecords
    stored_in: str  # the split
    block: BlockRange | Rows
    used_in: str

    @property
    def rows(self) -> int:
        size = self.block.rows if isinstance(self.block, BlockRange) else len(self.block["label"])
        if not (share := self.source.validation_share):
            return size
        return max(round(size * (share if self.used_in == "validation" else 1 - share)), 1)


class Replay(Records):
    """Records whose splits are made of blocks of several trainings.

    Args:
        new: the update's own records, whose schema and identity these keep.
        blocks: those of all splits.
        data: the config's section.
        retrains: whether they are the whole log, which a new model learns from scratch.
    """

    def __init__(
        self, new: Records, blocks: Sequence[ReplayedBlock], data: DataConfig, retrains: bool
    ) -> None:
        super().__init__(new.folder)
        self.new, self.data, self.retrains = new, data, retrains
        self.by_split = {split: [b for b in blocks if b.used_in == split] for split in SPLITS}

    @property
    def unseen(self) -> Records:
        return self if self.retrains else self.new

    @cached_property
    def report(self) -> dict:
        """The newest report that has training rows, with the splits' statistics of all blocks."""
        newest = self.by_split["train"][-1].source.records.report
        splits = {
            split: newest["splits"][split] | _statistics(blocks, self.data)
            for split, blocks in self.by_split.items()
        }
        return newest | {"splits": splits}

    def split_ids(self, split: str) -> set[str]:
        return self.new.split_ids(split)

    def blocks(self, split: str) -> list[Any]:
        return self.by_split[split]

    def read(self, blocks: Sequence[Any]) -> Rows:
        return self.renumbered(concatenate([self._replay(block) for block in blocks]))

    def _replay(self, replayed: ReplayedBlock) -> Rows:
        source, block, data = replayed.source, replayed.block, self.data
        rows = dict(source.records.read([block]) if isinstance(block, BlockRange) else block)
        size = len(rows["label"])
        numbers = rows.pop("row", None)
        if has_no_numbers := numbers is None:  # in records of format 2
            numbers = np.arange(size) + getattr(block, "offset", 0)
        if source.corrections:
            corrected, labels = source.corrections
            places = np.searchsorted(corrected, numbers).clip(max=len(corrected) - 1)
            rows["label"] = np.where(corrected[places] == numbers, labels[places], rows["label"])
        weights = rows.get("weight", np.ones(size, np.float32)) * np.float32(source.weight)
        kept = np.ones(size, bool)
        if data.keep_negatives < 1 and replayed.used_in == "train":
            if not (has_no_numbers and replayed.stored_in == "train"):  # it has no effect twice
                kept = ~is_sampled_out(numbers, rows["label"], data)
        elif data.keep_negatives < 1 and replayed.stored_in == "train":
            weights = np.where(
                rows["label"] > 0, weights, weights / np.float32(data.keep_negatives)
            )
        if source.validation_share:
            keys = rows["group"] if data.split_by == "group" else numbers
            is_held_out = splitmix64(keys, SPLITTING, 1) < source.validation_share * 2.0**63
            kept &= is_held_out == (replayed.used_in == "validation")
        rows["weight"] = weights
        return rows if kept.all() else take(rows, kept)


def _statistics(blocks: Sequence[ReplayedBlock], data: DataConfig) -> dict[str, Any]:
    """Estimate a split's part of the report from those of its blocks' sources."""
    if not blocks:
        return {"rows": 0}
    parts = [block.source.records.report["splits"][block.stored_in] for block in blocks]
    sizes = np.array([block.rows for block in blocks])
    # Held-out rows were not downsampled, so their label statistics differ from training's.
    alike = np.array([b.stored_in == b.used_in or data.keep_negatives == 1 for b in blocks])
    weights = sizes * (alike if alike.any() else 1)

    def mean(name: str) -> float:
        return float(np.average([part[name] for part in parts], weights=weights))

    names = "mean_weight", "positive_share", "label_mean", "label_deviation"
    return {name: mean(name) for name in names} | {
        "rows": int(sizes.sum()),
        "label_min": min(part["label_min"] for part in parts),
        "label_max": max(part["label_max"] for part in parts),
        "binary": all(part["binary"] for part in parts),
    }
