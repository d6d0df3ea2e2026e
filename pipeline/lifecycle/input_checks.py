"""The rules by which an update is withheld. Each returns its reason, or None.

They are wide enough for weekends, drift and new ids, and each allows for sampling noise.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from pipeline.runs.ledger import DataSummary, ModelSummary

HISTORY = 28  # trainings
SIGMAS = 3
FEWER_ROWS, MORE_ROWS = 4, 5
LABEL_RATIO = 1.7
FIELD_RATIO, ALMOST_NONE = 5, 0.1
MIN_ROWS = 200


class Day(NamedTuple):
    """A training's data, and how the model of the time did on it."""

    data: DataSummary
    model: ModelSummary | None
    files: int
    is_update: bool


def check_rows(today: Day, history: Sequence[Day]) -> str | None:
    rows, updates = today.data.rows, [day for day in history if day.is_update]
    if not updates:  # the first training's files may span any time
        first = history[-1].data.rows
        few = rows < max(min(first / 10, MIN_ROWS), first / 2000)
        return f"there are only {rows:,} rows, after a first training on {first:,}" if few else None
    # Until there are several, an update of many files may have been catching up on many days.
    least = min(day.data.rows // (day.files if len(updates) < 3 else 1) for day in updates)
    if rows < least / FEWER_ROWS:
        return f"there are only {rows:,} rows, where recent updates had at least {least:,}"
    most = max(day.data.rows for day in history)
    if len(updates) >= 3 and rows / today.files > MORE_ROWS * most:
        return f"there are {rows:,} rows, where recent trainings had at most {most:,}"
    return None


def check_label(today: Day, history: Sequence[Day]) -> str | None:
    data, past = today.data, [day.data for day in history]
    nearest = min(past, key=lambda other: abs(other.label_mean - data.label_mean))
    means = [other.label_mean for other in past]
    if min(means) <= data.label_mean <= max(means):
        return None
    low, high = sorted([data.label_mean, nearest.label_mean])
    if data.binary and nearest.binary:
        pooled = (data.label_mean * data.rows + nearest.label_mean * nearest.rows) / (
            data.rows + nearest.rows
        )
        deviation = math.sqrt(pooled * (1 - pooled))
        far = high > LABEL_RATIO * low or 1 - low > LABEL_RATIO * (1 - high)
    else:
        deviation = max(data.label_deviation, nearest.label_deviation)
        far = high - low > min(data.label_deviation, nearest.label_deviation)
    if far and high - low > SIGMAS * deviation * math.sqrt(1 / data.rows + 1 / nearest.rows):
        usual = f"{min(means):.4g}" + (f" to {max(means):.4g}" if len(means) > 1 else "")
        return f"the mean label is {data.label_mean:.4g}, and was {usual}"
    return None


def check_fields(today: Day, history: Sequence[Day]) -> str | None:
    return "; ".join(_field_faults(today, history)) or None


def _field_faults(today: Day, history: Sequence[Day]) -> Iterator[str]:
    # A date or a weekday has many values in a long log, and a single new one in a day's.
    many = 7 if any(day.is_update for day in history) else 366
    for name, field in today.data.fields.items():
        present = min(day.data.fields[name].present_share for day in history)
        distinct = min(day.data.fields[name].distinct for day in history)
        trials = [day.model.known_shares for day in history if day.model]
        usual = min((shares[name] for shares in trials if name in shares), default=0)
        known = today.model.known_shares.get(name, 1) if today.model else 1
        strange = known < min(usual / FIELD_RATIO, ALMOST_NONE) and usual > 2 * ALMOST_NONE
        if field.present_share < present / FIELD_RATIO and present * today.data.rows >= 30:
            yield (
                f"{name} is missing in {1 - field.present_share:.1%} of the rows, and was in at "
                f"most {1 - present:.1%}"
            )
        elif field.distinct == 1 and distinct > many and today.data.rows >= MIN_ROWS:
            yield f"{name} has one value throughout, and had at least {distinct:,}"
        elif strange and field.distinct >= max(min(distinct / 2, 8), 2):
            yield f"the model knows {known:.0%} of {name}'s values, and knew at least {usual:.0%}"


def check_scores(today: Day, history: Sequence[Day]) -> str | None:
    """Labels that are inverted, or joined to the wrong rows, can have the usual mean."""
    trials = [day.model for day in history if day.model]
    if not (trials and today.model):
        return None
    usual = median(trial.correlation for trial in trials)
    error = median(trial.correlation_error for trial in trials)
    # A small day of shuffled labels is not clearly under a quarter, but is far from the usual.
    far = usual - 2 * SIGMAS * math.hypot(today.model.correlation_error, error)
    lost = today.model.correlation < min(usual / 4, far) and usual > 2 * error
    if lost or _falls_short(today.model, usual, error, share=1 / 4):
        return (
            f"the labels disagree with the served model: their correlation with its scores is "
            f"{today.model.correlation:+.2f}, and is usually {usual:+.2f}"
        )
    return None


CHECKS = {
    "rows": check_rows,
    "label": check_label,
    "fields": check_fields,
    "scores": check_scores,
}


def check_forgetting(agreement: float, usual: ModelSummary) -> str | None:
    """Drift changes a model's scores for the day before somewhat, but not by half.

    `agreement` is their correlation with the served model's, which scales that with the labels.
    """
    kept = usual.model_copy(update={"correlation": agreement * usual.correlation})
    if _falls_short(kept, usual.correlation, usual.correlation_error, share=1 / 2):
        return (
            "on the last training's rows, the new model's scores have a correlation of only "
            f"{agreement:+.2f} with the served model's"
        )
    return None


def _falls_short(trial: ModelSummary, usual: float, error: float, share: float) -> bool:
    """Whether the correlation is clearly under that share of one which was clearly positive."""
    noise = math.hypot(trial.correlation_error, share * error)
    return usual > 2 * error and trial.correlation < share * usual - SIGMAS * noise
