"""Proposing crosses of fields, from what a trained model gets wrong."""

from itertools import combinations

import numpy as np
import pandas as pd

from pipeline.config import Config
from pipeline.evaluation.tables import field_importance
from pipeline.features.cross import can_be_crossed
from pipeline.features.records import Records, concatenate, take
from pipeline.model.model import Model

ROWS, FIELDS, BEAM, LONGEST = 300_000, 14, 6, 4
PENALTY, AT_ONCE = 1.0, 3
SIGMAS = 3.0  # hundreds are tried, so some would pass a lower bar by chance

Parts = frozenset[str]


def propose(model: Model, records: Records, config: Config, failed: set[Parts]) -> list[list[str]]:
    """A few, each chosen for the errors that those before it leave.

    Many sparse crosses do harm, so each must be strong, and hold none of the others.
    """
    errors, chosen = Errors(model, records, config), list[Parts]()
    sides = {name: config.data.item and model.schema.settings[name].side for name in errors.ids}
    known = {frozenset(kind.parts) for kind in model.schema.settings.values() if kind.parts}
    gains = dict.fromkeys(map(frozenset, combinations(errors.ids, 2)), np.inf)

    def best(number: int) -> list[Parts]:
        """Gains only fall as crosses are added, so few have to be measured again."""
        while stale := [
            p for p in sorted(gains, key=lambda p: -gains[p])[:number] if p not in fresh
        ]:
            for parts in stale:
                fits = len({sides[name] for name in parts}) == 1 and parts not in known | failed
                fits = fits and not any(each < parts or parts < each for each in chosen)
                gains[parts] = errors.fit(parts)[0] if fits and errors.needs_all(parts) else 0
            fresh.update(stale)
        return sorted(gains, key=lambda parts: -gains[parts])[:number]

    needed = SIGMAS**2
    while gains and len(chosen) < AT_ONCE:
        fresh: set[Parts] = set()
        for _ in range(LONGEST - 2):
            for parts in (p for p in [*best(BEAM), *sorted(known, key=sorted)] if len(p) < LONGEST):
                for name in errors.ids if parts <= errors.ids.keys() else ():
                    gains.setdefault(parts | {name}, np.inf)
        if gains[parts := best(1)[0]] < needed:
            break
        needed = max(needed, gains[parts] / 2)
        errors.correct(parts)
        chosen.append(parts)
        known.add(parts)
    return [sorted(parts) for parts in chosen]


class Errors:
    """A cross gives each of its values one Newton step on the training rows' errors. Its gain is
    the square of how many standard errors that step is worth on the validation rows."""

    def __init__(self, model: Model, records: Records, config: Config) -> None:
        train, validation = (records.sample(s, ROWS) for s in ("train", "validation"))
        rows, self.count = concatenate([train, validation]), len(train["ids"])
        scored = config.task.from_logits(model, model.logits(rows), rows)
        scores, labels = config.task.scores_and_labels(scored)
        weights = scored.weights / scored.weights.mean()
        self.curvatures = weights * config.task.residual_variance(scores)
        self.slopes = weights * (labels - scores)
        self.sizes: dict[Parts, int] = {}
        schema, sample = model.schema, take(validation, slice(2048))
        usable = [
            name
            for name in field_importance(model, sample).index
            if can_be_crossed(schema.settings[name])
        ]
        first_slots = {f.name: schema.slot_fields.index(at) for at, f in enumerate(schema.fields)}
        self.ids = {
            name: rows["ids"][:, first_slots[name]].astype(np.int64) for name in usable[:FIELDS]
        }

    def _values(self, parts: Parts) -> tuple[np.ndarray, np.ndarray]:
        keys = np.zeros(len(self.slopes), np.int64)
        for name in sorted(parts):
            keys = keys * 0x2545F4914F6CDD1D + self.ids[name]
        return pd.factorize(keys)

    def needs_all(self, parts: Parts) -> bool:
        """A user's country adds nothing to a cross that has the user."""
        subsets = [parts, *(parts - {name} for name in parts)]
        self.sizes |= {p: len(self._values(p)[1]) for p in subsets if p not in self.sizes}
        return all(self.sizes[parts] > 1.1 * self.sizes[fewer] for fewer in subsets[1:])

    def fit(self, parts: Parts) -> tuple[float, np.ndarray]:
        """The gain, and the change in each row's logit."""
        (values, distinct), count = self._values(parts), self.count
        slopes, curvatures = (
            np.bincount(values[:count], each[:count], len(distinct))
            for each in (self.slopes, self.curvatures)
        )
        steps = (slopes / (curvatures + PENALTY))[values]
        helps = steps[count:] * self.slopes[count:]
        total, curvature = max(helps.sum(), 0), self.curvatures[count:] @ steps[count:] ** 2
        return total**2 / (helps @ helps + 1e-30), steps * min(total / (curvature + 1e-30), 1)

    def correct(self, parts: Parts) -> None:
        self.slopes = self.slopes - self.curvatures * self.fit(parts)[1]
