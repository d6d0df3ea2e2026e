"""One category a row."""

from collections.abc import Hashable
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
import pydantic

from pipeline.config import limits
from pipeline.config.section import require
from pipeline.features.fingerprints import MISSING
from pipeline.features.kind import Encoded, FieldKind
from pipeline.features.profiles import SKETCH_SIZE, FieldProfile
from pipeline.features.schema import Field
from pipeline.runtime.libraries import tf

ROOM = 32  # buckets per distinct value, while that stays below ROOMY_BUCKETS
ROOMY_BUCKETS, MAX_BUCKETS = 1 << 16, 1 << 22
MAX_FILL = 0.9


class Categorical(FieldKind):
    """Hashed into `buckets`. With `min_count`, a vocabulary, and the id 1 for all other values."""

    buckets: Annotated[int, pydantic.Field(ge=1, le=limits.TABLE_ROWS)] | None = None
    min_count: pydantic.PositiveInt | None = None

    @pydantic.model_validator(mode="after")
    def _check_size(self) -> Self:
        reason = "give buckets or min_count, not both: min_count gives each kept value its own row"
        require(not (self.buckets and self.min_count), reason)
        return self

    @property
    def order(self) -> int:
        return 1 if self.min_count else 0

    @property
    def family(self) -> Hashable:
        return None if self.min_count else type(self)

    def profile(self, prepared: pa.Array, counts: np.ndarray, sample: np.ndarray) -> FieldProfile:
        keys = prepared.to_numpy()
        return FieldProfile.of(
            keys, counts, keys == MISSING, None if self.min_count else SKETCH_SIZE
        )

    def size(self, profile: FieldProfile) -> dict[str, Any]:
        if not self.min_count:
            return {"table_rows": 1 + (self.buckets or _buckets(profile))}
        vocabulary = profile.keys[profile.counts >= self.min_count].tolist()
        return {"table_rows": 2 + len(vocabulary), "vocabulary": vocabulary}

    def look_up(self, fields: list[Field], prepared: Any) -> Encoded:
        if (vocabulary := fields[0].vocabulary) is None:
            ids = prepared % np.array([[field.table_rows - 1] for field in fields], np.int64) + 1
        else:
            known = tf.constant(np.array([[*vocabulary, 2**63 - 1]]))
            below = tf.raw_ops.LowerBound(sorted_inputs=known, values=prepared, out_type=tf.int64)
            ids = tf.where(tf.gather(known[0], below) == prepared, below + 2, 1)
        return ids * tf.cast(prepared != MISSING, tf.int64), None

    def collision_share(self, field: Field, profile: FieldProfile) -> float:
        if not profile.distinct:
            return 0.0
        if field.vocabulary is not None:
            return float(1 - np.isin(profile.keys, field.vocabulary).mean())
        if not profile.complete:
            return float(-np.expm1(-profile.distinct / (field.table_rows - 1)))
        _, sizes = np.unique(profile.keys % (field.table_rows - 1), return_counts=True)
        return float(sizes[sizes > 1].sum() / profile.distinct)

    def known_share(self, ids: np.ndarray, live: np.ndarray) -> float | None:
        if self.min_count:
            return float(np.mean(ids != 1))
        fill = live[1:].mean()  # an unknown value lands on another's id this often
        return max(float((live[ids].mean() - fill) / (1 - fill)), 0) if fill < MAX_FILL else None


def _buckets(profile: FieldProfile) -> int:
    distinct = max(profile.distinct, 1)
    target = min(max(min(ROOM * distinct, ROOMY_BUCKETS), 2 * distinct), MAX_BUCKETS)
    # If all values are known, take the nearby size at which the fewest rows lose their own value.
    best = (np.inf, target)
    for buckets in range(target, target + 256) if profile.complete else ():
        order = np.sort((profile.keys % buckets) << 32 | np.minimum(profile.counts, 2**32 - 1))
        displaced = (order[:-1] & 0xFFFFFFFF)[np.diff(order >> 32) == 0].sum()
        if not (best := min(best, (displaced, buckets)))[0]:
            break
    return best[1]
