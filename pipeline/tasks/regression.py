"""Regression: ratings and amounts."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise

from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.features.records import Records
from pipeline.runtime.libraries import tf
from pipeline.tasks.base import LabelStatistics, Task

OUTLIER_BITS = 7  # a gap of about a hundred times
OUTLIER_SHARE = 1 / 200  # more rows than this beyond such a gap are part of the distribution


class Regression(Task):
    """Labels are standardized inside the model, and scores are clipped to their range."""

    @staticmethod
    def link(logits: tf.Tensor, label_range: tuple[float, float]) -> tf.Tensor:
        return tf.clip_by_value(logits, *label_range)

    @classmethod
    def start(cls, labels: LabelStatistics, config: Config) -> tuple[float, float]:
        super().start(labels, config)
        return labels["label_deviation"] or 1, labels["label_mean"]

    def check_records(self, records: Records) -> None:
        """A code for "unknown", such as 9999999, would outweigh all other rows together."""
        data = self.config.data
        splits = [split for split in records.report["splits"].values() if "magnitudes" in split]
        counts = sum((Counter(split["magnitudes"]) for split in splits), Counter())
        powers, total = sorted(map(int, counts)), counts.total()
        for usual, huge in () if data.label_range else pairwise(powers):
            rows = sum(counts[str(power)] for power in powers if power >= huge)
            are_few = rows <= max(total * OUTLIER_SHARE, 1) < total - rows
            if huge - usual >= OUTLIER_BITS and are_few:
                ends = (split[key] for split in splits for key in ("label_min", "label_max"))
                raise UserError(
                    f"{data.label!r} is as far out as {max(ends, key=abs):,.10g} in {rows:,} of "
                    f"the rows, and within ±{2 ** (usual + 0.5):,.3g} in all others. Those would "
                    "ruin the model. Write `data.label_range: [LOW, HIGH]`: a row outside it is "
                    "left out"
                )
