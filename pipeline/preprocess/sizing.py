"""From a profile to a schema: how many rows and slots each field gets."""

from typing import Any

import numpy as np

from pipeline import limits
from pipeline.config import FieldConfig
from pipeline.errors import UserError
from pipeline.features.encoder import squash
from pipeline.features.schema import KINDS, Field, Scaling, Schema, kind_of
from pipeline.preprocess.job import Job
from pipeline.preprocess.profile import FieldProfile, Profile

ROOM = 32  # buckets per distinct value, while that stays below ROOMY_BUCKETS
ROOMY_BUCKETS = 1 << 16
MAX_BUCKETS = 1 << 22
MAX_SLOTS = 256


def make_schema(profile: Profile, job: Job) -> Schema:
    if not next(iter(profile.values())).rows:
        raise UserError(
            "no rows are left for training. Give more rows, or smaller data.split shares"
        )
    if job.frozen:
        return job.frozen
    fields, offset = [], 0
    for name, settings in sorted(
        job.fields.items(), key=lambda item: (KINDS.index(kind_of(item[1])), item[0])
    ):
        size = _numeric if settings.type == "numeric" else _categorical
        fields.append(
            Field(name=name, settings=settings, offset=offset, **size(profile[name], settings))
        )
        offset += fields[-1].rows
    schema = Schema(fields=fields)
    if schema.table_rows > limits.TABLE_ROWS:
        raise UserError(
            f"the fields need {offset:,} table rows; the limit is {limits.TABLE_ROWS:,}"
        )
    if len(schema.slot_fields) > limits.SLOTS:
        raise UserError(
            f"a row needs {len(schema.slot_fields):,} slots; the limit is {limits.SLOTS:,}. "
            "Lower max_values of the multi fields"
        )
    return schema


def _categorical(profile: FieldProfile, settings: FieldConfig) -> dict[str, Any]:
    slots = (settings.max_values or _slots(profile.lengths)) if settings.type == "multi" else 1
    if settings.min_count:
        vocabulary = profile.keys[profile.counts >= settings.min_count].tolist()
        return {"rows": 2 + len(vocabulary), "slots": slots, "vocabulary": vocabulary}
    return {"rows": 1 + (settings.buckets or _buckets(profile)), "slots": slots}


def _slots(lengths: np.ndarray) -> int:
    """Every row pays for every slot, so a few very long lists do not set the size."""
    most = np.searchsorted(lengths.cumsum(), 0.999 * lengths.sum())
    return int(np.clip(min(len(lengths) - 1, max(most, 16)), 1, MAX_SLOTS))


def _buckets(profile: FieldProfile) -> int:
    distinct = max(profile.distinct, 1)
    target = min(max(min(ROOM * distinct, ROOMY_BUCKETS), 2 * distinct), MAX_BUCKETS)
    if not profile.complete:
        return target
    # All values are known, so take the nearby size at which the fewest rows lose their own value.
    best = (np.inf, target)
    for buckets in range(target, target + 256):
        best = min(best, (rows_in_collisions(profile, buckets), buckets))
        if not best[0]:
            break
    return best[1]


def rows_in_collisions(profile: FieldProfile, buckets: int) -> int:
    """Occurrences of values that share a bucket with a more frequent value."""
    order = np.sort((profile.keys % buckets) << 32 | np.minimum(profile.counts, 2**32 - 1))
    return int((order[:-1] & 0xFFFFFFFF)[np.diff(order >> 32) == 0].sum())


def _numeric(profile: FieldProfile, settings: FieldConfig) -> dict[str, Any]:
    finite = np.isfinite(profile.keys)
    values, counts = profile.keys[finite], profile.counts[finite]
    if not len(values):
        values, counts = np.zeros(1, np.float32), np.ones(1)
    if settings.encoding == "value":
        squashed = squash(values).numpy()
        center = np.average(squashed, weights=counts)
        spread = np.sqrt(np.average((squashed - center) ** 2, weights=counts))
        # A value that is nearly always the same would otherwise be huge when it is not.
        spread = max(spread, np.abs(squashed - center).max() / 8, 1e-30) if len(values) > 1 else 1
        return {
            "scaling": Scaling(low=squashed[0], high=squashed[-1], center=center, spread=spread)
        }
    buckets = settings.buckets or int(np.clip(profile.rows ** (1 / 3) / 2, 8, 256))
    boundaries = values
    if len(values) > buckets:
        shares = np.arange(1, buckets) / buckets
        boundaries = np.unique(np.quantile(values, shares, weights=counts, method="inverted_cdf"))
    boundaries = boundaries[boundaries < values[-1]]
    return {"rows": 2 + len(boundaries), "boundaries": boundaries.tolist()}
