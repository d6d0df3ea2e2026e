"""Data validation: compares an update's rows with those of earlier trainings.

Each check returns the reason to withhold the update, or None. The limits are wide enough for
weekends, drift and new ids, and allow for sampling noise.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from pipeline.runs.ledger import DataSummary, ModelSummary

HISTORY = 28  # trainings: four of each weekday
SIGMAS = 3  # the checks run every night, so false alarms must be rare
MIN_UPDATES = 3  # earlier updates needed before their row counts are taken as typical
FEWER_ROWS, MORE_ROWS = 4, 5  # ratios to recent row counts; weekends and holidays stay within
MIN_ROWS = 200  # a smaller first update is withheld, unless the first training was small too
MIN_SHARE_OF_FIRST = 1 / 2000  # one day of a five-year log
LABEL_RATIO = 1.7  # under 2, so that losing half of the positives is caught
FIELD_RATIO = 5  # a field fails if its non-missing or in-vocabulary share falls by this factor
ALMOST_NONE = 0.1  # in-vocabulary share; even ids that turn over quickly keep more each day
MIN_PRESENT_ROWS = 30  # expected non-missing rows; with fewer, a field can be empty by chance
MIN_RESPELT_VALUES = 8  # fewer unknown values may just be new, as each day's date is
LOST_SIGNAL, FORGOTTEN = 1 / 4, 1 / 2  # of the usual correlation of scores and labels


class TrainingSummary(NamedTuple):
    """Summaries of one training's data (of any time span), and of a model's held-out results."""

    data: DataSummary
    model: ModelSummary | None
    files: int
    is_update: bool


def check_rows(today: TrainingSummary, history: Sequence[TrainingSummary]) -> str | None:
    rows, updates = today.data.rows, [day for day in history if day.is_update]
    if not updates:  # the first training's files may span any time
        first = history[-1].data.rows
        few = rows < max(min(first / 10, MIN_ROWS), MIN_SHARE_OF_FIRST * first)
        return f"there are only {rows:,} rows, after a first training on {first:,}" if few else None
    # Until there are several, an update of many files may have been catching up on many days.
    is_settled = len(updates) >= MIN_UPDATES
    least = min(day.data.rows // (1 if is_settled else day.files) for day in updates)
    if rows < least / FEWER_ROWS:
        return f"there are only {rows:,} rows, where recent updates had at least {least:,}"
    most = max(day.data.rows for day in history)
    if is_settled and rows / today.files > MORE_ROWS * most:
        return f"there are {rows:,} rows, where recent trainings had at most {most:,}"
    return None


def check_label(today: TrainingSummary, history: Sequence[TrainingSummary]) -> str | None:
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


def check_fields(today: TrainingSummary, history: Sequence[TrainingSummary]) -> str | None:
    return "; ".join(_field_faults(today, history)) or None


def _field_faults(today: TrainingSummary, history: Sequence[TrainingSummary]) -> Iterator[str]:
    # A date or a weekday has many values in a long log, and a single new one in a day's.
    many = 7 if any(day.is_update for day in history) else 366
    for name, field in today.data.fields.items():
        present = min(day.data.fields[name].present_share for day in history)
        distinct = min(day.data.fields[name].distinct for day in history)
        trials = [day.model.known_shares for day in history if day.model]
        usual = min((shares[name] for shares in trials if name in shares), default=0)
        known = today.model.known_shares.get(name, 1) if today.model else 1
        is_unknown = known < min(usual / FIELD_RATIO, ALMOST_NONE) and usual > 2 * ALMOST_NONE
        is_expected = present * today.data.rows >= MIN_PRESENT_ROWS
        if is_expected and field.present_share < present / FIELD_RATIO:
            yield (
                f"{name} is missing in {1 - field.present_share:.1%} of the rows, and was in at "
                f"most {1 - present:.1%}"
            )
        elif field.distinct == 1 and distinct > many and today.data.rows >= MIN_ROWS:
            yield f"{name} has one value throughout, and had at least {distinct:,}"
        elif is_unknown and field.distinct >= max(min(distinct / 2, MIN_RESPELT_VALUES), 2):
            yield f"the model knows {known:.0%} of {name}'s values, and knew at least {usual:.0%}"


def check_scores(today: TrainingSummary, history: Sequence[TrainingSummary]) -> str | None:
    """Fail if the served model's scores have lost most of their correlation with the labels.

    This catches inverted or wrongly joined labels, which can have the usual mean.
    """
    trials = [day.model for day in history if day.model]
    if not (trials and today.model):
        return None
    usual = median(trial.correlation for trial in trials)
    error = median(trial.correlation_error for trial in trials)
    # A small day of shuffled labels is not clearly under a quarter, but is far from the usual.
    far = usual - 2 * SIGMAS * math.hypot(today.model.correlation_error, error)
    lost = today.model.correlation < min(LOST_SIGNAL * usual, far) and usual > 2 * error
    if lost or _falls_short(today.model, usual, error, LOST_SIGNAL):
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


def with_correlation_at_most(
    history: Sequence[TrainingSummary], highest: float
) -> list[TrainingSummary]:
    """Return the history with no model's correlation above that."""

    def capped(model: ModelSummary) -> ModelSummary:
        return model.model_copy(update={"correlation": min(model.correlation, highest)})

    return [day._replace(model=day.model and capped(day.model)) for day in history]


def check_forgetting(agreement: float, usual: ModelSummary) -> str | None:
    """Detect catastrophic forgetting: fail if `agreement` is significantly below `FORGOTTEN`.

    Args:
        agreement: the rank correlation of the new and the served model's scores, on the last
            training's rows.
        usual: that training's results, whose correlation and its error set the significance.
    """
    kept = usual.model_copy(update={"correlation": agreement * usual.correlation})
    if _falls_short(kept, usual.correlation, usual.correlation_error, FORGOTTEN):
        return (
            "on the last training's rows, the new model's scores have a correlation of only "
            f"{agreement:+.2f} with the served model's"
        )
    return None


def _falls_short(trial: ModelSummary, usual: float, error: float, share: float) -> bool:
    """Whether `usual` is significantly positive, and `trial` significantly under `share` of it."""
    noise = math.hypot(trial.correlation_error, share * error)
    return usual > 2 * error and trial.correlation < share * usual - SIGMAS * noise
