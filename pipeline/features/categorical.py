"""Categorical fields, which have one value per row."""

from collections.abc import Hashable
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
import pydantic

from pipeline.config import limits
from pipeline.config.section import require
from pipeline.features.fingerprints import MISSING
from pipeline.features.keys import FIRST_VOCABULARY_ID, UNKNOWN
from pipeline.features.kind import Admission, Encoded, FieldKind
from pipeline.features.profiles import SKETCH_SIZE, FieldProfile
from pipeline.features.schema import Field
from pipeline.runtime.libraries import tf

MAX_IDS = 1 << 24  # the default `max_ids`, which bounds the embedding table's memory
MAX_FILL = 0.9  # with more hash buckets in use, `known_share` is too noisy to estimate

Size = Annotated[int, pydantic.Field(ge=1, le=limits.TABLE_ROWS)]


class Categorical(FieldKind):
    """A category, encoded with a vocabulary or with the hashing trick.

    By default each value in the vocabulary has its own id, and all others share the
    out-of-vocabulary (OOV) id. With `buckets`, values are hashed into that many ids instead.
    """

    buckets: Size | None = None
    min_count: pydantic.PositiveInt | None = None
    max_ids: Size | None = None

    @pydantic.model_validator(mode="after")
    def _check_size(self) -> Self:
        reason = "buckets hashes values and has no vocabulary, so it takes no min_count or max_ids"
        require(not (self.buckets and (self.min_count or self.max_ids)), reason)
        return self

    @property
    def order(self) -> int:
        return 0 if self.buckets else 1

    @property
    def family(self) -> Hashable:
        return type(self)

    @property
    def admission(self) -> Admission | None:
        return None if self.buckets else Admission(self.min_count or 0, self.max_ids or MAX_IDS)

    def profile(self, prepared: pa.Array, counts: np.ndarray, sample: np.ndarray) -> FieldProfile:
        keys = prepared.to_numpy()
        return FieldProfile.of(keys, counts, keys == MISSING, SKETCH_SIZE if self.buckets else None)

    def size(self, profile: FieldProfile) -> dict[str, Any]:
        return {"table_rows": 1 + self.buckets} if self.buckets else {}

    def look_up(self, fields: list[Field], prepared: Any) -> Encoded:
        if index := fields[0].index:  # in an export
            return index([field.name for field in fields], prepared), None
        if fields[0].key_set:
            cells = np.asarray(prepared)
            found = [each.key_set.find(cells[i]) for i, each in enumerate(fields) if each.key_set]
            return np.stack(found) * (cells != MISSING), None
        if (vocabulary := fields[0].vocabulary) is None:
            ids = prepared % np.array([[field.table_rows - 1] for field in fields], np.int64) + 1
        else:
            known = tf.constant(np.array([[*vocabulary, 2**63 - 1]]))
            below = tf.raw_ops.LowerBound(sorted_inputs=known, values=prepared, out_type=tf.int64)
            ids = tf.where(
                tf.gather(known[0], below) == prepared, below + FIRST_VOCABULARY_ID, UNKNOWN
            )
        return ids * tf.cast(prepared != MISSING, tf.int64), None

    def collision_share(self, field: Field, profile: FieldProfile) -> float:
        if field.has_oov_id or not profile.distinct:
            return 0.0
        if not profile.complete:
            return float(-np.expm1(-profile.distinct / (field.table_rows - 1)))
        _, sizes = np.unique(profile.keys % (field.table_rows - 1), return_counts=True)
        return float(sizes[sizes > 1].sum() / profile.distinct)

    def known_share(self, field: Field, ids: np.ndarray, live: np.ndarray) -> float | None:
        if field.has_oov_id:
            return float(np.mean((ids != UNKNOWN) & live[ids]))
        fill = live[1:].mean()  # the chance that a new value collides with a trained id
        return max(float((live[ids].mean() - fill) / (1 - fill)), 0) if fill < MAX_FILL else None
