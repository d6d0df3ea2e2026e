"""Propose feature crosses by a greedy beam search on the residuals of a trained model."""

from itertools import combinations

import numpy as np
import pandas as pd

from pipeline.config import Config
from pipeline.evaluation.tables import field_importance
from pipeline.features.cross import can_be_crossed
from pipeline.features.records import Records, concatenate, take
from pipeline.model.model import Model

# These limits keep a search cheaper than a training.
SAMPLE_ROWS = 300_000  # per split
IMPORTANCE_ROWS = 2048  # for ranking the fields
MAX_FIELDS = 14  # only the most important fields are crossed
BEAM_WIDTH = 6  # the best crosses, which are extended by one more field
MAX_PARTS = 4  # fields in a cross

MAX_PROPOSALS = 3  # many sparse crosses overfit
L2 = 1.0  # shrinks the Newton step of rare values
MIN_Z_SCORE = 3.0  # hundreds of crosses are tested, so some would pass a lower threshold by chance
MIN_CARDINALITY_RATIO = 1.1  # a field that adds fewer distinct values to a cross is redundant
HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # large and odd, so that combined ids rarely collide

Parts = frozenset[str]


def propose(model: Model, records: Records, config: Config, failed: set[Parts]) -> list[list[str]]:
    """Choose a few crosses, each fitted to the residuals that the previous ones leave.

    Many sparse crosses overfit, so each must have a significant gain, and none may contain another.
    Crosses in `failed` are skipped.
    """
    residuals = Residuals(model, records, config)
    chosen: list[Parts] = []
    sides = {name: config.data.item and model.schema.settings[name].side for name in residuals.ids}
    known = {frozenset(kind.parts) for kind in model.schema.settings.values() if kind.parts}
    gains = dict.fromkeys(map(frozenset, combinations(residuals.ids, 2)), np.inf)

    def is_eligible(parts: Parts) -> bool:
        return (
            len({sides[name] for name in parts}) == 1
            and parts not in known | failed
            and not any(other < parts or parts < other for other in chosen)
            and residuals.has_no_redundant_part(parts)
        )

    def best(number: int) -> list[Parts]:
        """Return the top crosses by lazy greedy selection: an outdated gain is an upper bound."""
        while True:
            top = sorted(gains, key=lambda parts: -gains[parts])[:number]
            stale = [parts for parts in top if parts not in fresh]
            if not stale:
                return top
            for parts in stale:
                gains[parts] = residuals.fit(parts)[0] if is_eligible(parts) else 0
            fresh.update(stale)

    min_gain = MIN_Z_SCORE**2
    while gains and len(chosen) < MAX_PROPOSALS:
        fresh: set[Parts] = set()
        for _ in range(MAX_PARTS - 2):
            for parts in [*best(BEAM_WIDTH), *sorted(known, key=sorted)]:
                if len(parts) < MAX_PARTS and parts <= residuals.ids.keys():
                    for name in residuals.ids:
                        gains.setdefault(parts | {name}, np.inf)
        [parts] = best(1)
        if gains[parts] < min_gain:
            break
        min_gain = max(min_gain, gains[parts] / 2)  # skip crosses far weaker than the best
        residuals.apply(parts)
        chosen.append(parts)
        known.add(parts)
    return [sorted(parts) for parts in chosen]


class Residuals:
    """A model's residuals, for estimating the gain of a cross without training.

    Each value of the cross gets one Newton step, fitted on the training rows. The gain is the
    squared z-score of that step's improvement on the validation rows.
    """

    def __init__(self, model: Model, records: Records, config: Config) -> None:
        train, validation = (records.sample(s, SAMPLE_ROWS) for s in ("train", "validation"))
        rows = concatenate([train, validation])
        self.train_rows = len(train["ids"])
        scored = config.task.from_logits(model, model.logits(rows), rows)
        scores, labels = config.task.scores_and_labels(scored)
        weights = scored.weights / scored.weights.mean()
        self.hessians = weights * config.task.residual_variance(scores)
        self.gradients = weights * (labels - scores)  # of the log-likelihood
        self.cardinalities: dict[Parts, int] = {}
        schema, sample = model.schema, take(validation, slice(IMPORTANCE_ROWS))
        usable = [
            name
            for name in field_importance(model, sample).index
            if can_be_crossed(schema.settings[name])
        ]
        first_slots = {f.name: schema.slot_fields.index(at) for at, f in enumerate(schema.fields)}
        self.ids = {
            name: rows["ids"][:, first_slots[name]].astype(np.int64) for name in usable[:MAX_FIELDS]
        }

    def _factorize(self, parts: Parts) -> tuple[np.ndarray, np.ndarray]:
        keys = np.zeros(len(self.gradients), np.int64)
        for name in sorted(parts):
            keys = keys * HASH_MULTIPLIER + self.ids[name]
        return pd.factorize(keys)

    def has_no_redundant_part(self, parts: Parts) -> bool:
        """Check that each field adds values. For example, a user's country adds none to a user."""
        subsets = [parts, *(parts - {name} for name in parts)]
        self.cardinalities |= {
            p: len(self._factorize(p)[1]) for p in subsets if p not in self.cardinalities
        }
        return all(
            self.cardinalities[parts] > MIN_CARDINALITY_RATIO * self.cardinalities[subset]
            for subset in subsets[1:]
        )

    def fit(self, parts: Parts) -> tuple[float, np.ndarray]:
        """Return the gain of a cross, and the change that it makes to each row's logit."""
        values, distinct = self._factorize(parts)
        train_rows = self.train_rows
        gradients, hessians = (
            np.bincount(values[:train_rows], each[:train_rows], len(distinct))
            for each in (self.gradients, self.hessians)
        )
        steps = (gradients / (hessians + L2))[values]
        improvements = steps[train_rows:] * self.gradients[train_rows:]
        total = max(improvements.sum(), 0)
        curvature = self.hessians[train_rows:] @ steps[train_rows:] ** 2
        gain = total**2 / (improvements @ improvements + 1e-30)
        step_size = min(total / (curvature + 1e-30), 1)  # line search on the validation rows
        return gain, steps * step_size

    def apply(self, parts: Parts) -> None:
        """Update the residuals as if the cross had been added to the model."""
        self.gradients = self.gradients - self.hessians * self.fit(parts)[1]
