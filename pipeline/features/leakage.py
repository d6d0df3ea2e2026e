"""Finds target leakage: a field that by itself predicts the label almost perfectly."""

import numpy as np

from pipeline.features.records import Rows
from pipeline.features.schema import Field, Schema

MIN_GROUP = 20  # rows, so that a group's mean label does not fit by chance
MIN_ROWS = 10 * MIN_GROUP
MAX_UNEXPLAINED = 0.02  # a legitimate field rarely leaves less of the label's variance
MIN_COVERED = 0.25  # share of the minority class that a field's presence or absence must isolate
LEVELS = 16  # equal-width bins for a number, between two knots or over its whole range


def leaks_label(labels: np.ndarray, present: np.ndarray, *groupings: np.ndarray) -> bool:
    """Return whether a column leaks the label.

    Args:
        labels: one for each row.
        present: whether each row has a value in the column.
        groupings: arrays with a bin number for each row; equal or close values share a bin.
    """
    if len(labels) < MIN_ROWS or not labels.var():
        return False
    return _is_filled_by_label(labels, present) or any(
        _unexplained(labels, groups) < MAX_UNEXPLAINED for groups in (present, *groupings)
    )


def _unexplained(labels: np.ndarray, groups: np.ndarray) -> float:
    """Return the share of the labels' variance that is left within groups. Rare ones are pooled."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    groups = np.where(sizes[groups] < MIN_GROUP, 0, groups + 1)
    sizes, centred = np.bincount(groups), labels - labels.mean()
    means = np.where(sizes < MIN_GROUP, 0, np.bincount(groups, centred) / sizes.clip(1))
    return float(np.var(centred - means[groups]) / labels.var())


def _is_filled_by_label(labels: np.ndarray, present: np.ndarray) -> bool:
    """Return whether the column is present, or missing, almost only in the minority class.

    For example, only purchases have a purchase time, even if some of them lack it.
    """
    classes, counts = np.unique(labels, return_counts=True)
    rare = labels == classes[counts.argmin()]
    enough = max(MIN_GROUP, MIN_COVERED * rare.sum())
    return len(classes) == 2 and any(
        rare[rows].sum() >= enough and rare[rows].mean() > 1 - MAX_UNEXPLAINED
        for rows in (present, ~present)
    )


def leaking_fields(rows: Rows, schema: Schema) -> list[str]:
    """Return the fields of encoded rows that leak. Crosses are skipped: their parts are tested."""
    labels = rows["label"].astype(float)
    return [
        field.name
        for field in schema.fields
        if not field.settings.parts
        and leaks_label(labels, *_groupings(rows, field, schema, labels))
    ]


def _groupings(rows: Rows, field: Field, schema: Schema, labels: np.ndarray) -> list[np.ndarray]:
    """Return whether each row has a value, and then the groupings that suit the field's kind."""
    columns = schema.columns([field])
    ids = rows["ids"][:, columns["ids"]].astype(np.int64) - field.offset
    present, first, centred = ids[:, 0] > 0, ids[:, 0], labels - labels.mean()
    if field.length:
        return [present, vector_groups(rows["vectors"][:, columns["vectors"]], labels)]
    if field.settings.reads == "list":  # also by whether it holds its most predictive value
        sums, counts = (np.bincount(ids.ravel(), w) for w in (centred.repeat(field.slots), None))
        closest = 1 + (sums[1:] ** 2 / counts[1:].clip(1)).argmax() if len(sums) > 1 else 0
        return [present, first, (ids == closest).any(axis=1)]
    if field.has_values:
        return [present, first * (LEVELS + 2) + _levels(rows["values"][:, columns["values"][0]])]
    return [present, first]


def vector_groups(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Bin vectors by the component that has the largest absolute covariance with the label."""
    return _levels(vectors[:, np.abs((labels - labels.mean()) @ vectors).argmax()])


def _levels(numbers: np.ndarray) -> np.ndarray:
    """Return equal-width bin numbers. The minimum (often 0) and the maximum get their own bins."""
    shares = (numbers - numbers.min()) / (np.ptp(numbers) or 1)
    return np.ceil(shares * LEVELS).astype(np.int64) + (shares == 1)
