"""Id dropout, which trains each field's out-of-vocabulary (OOV) embedding."""

import numpy as np

from pipeline.features.keys import FIRST_VOCABULARY_ID, UNKNOWN, KeySet
from pipeline.features.schema import Schema
from pipeline.runtime.libraries import numba_kernel

BATCH_PERIOD = 8  # dropout applies to one batch in this many, so most steps see the true ids
MIN_CANDIDATES = 30  # ids to drop, so that the OOV embedding does not just imitate a few
COUNT_TOLERANCE = 1.5  # ids up to this many times as frequent as the rarest also count as rare
# The share of a field's occurrences to drop in such a batch grows with its candidates, because a
# field with few values, such as a weekday, seldom meets a new one.
MIN_DROP_SHARE, MAX_DROP_SHARE = 0.05, 0.25
CANDIDATES_PER_SHARE = 400  # the share reaches its maximum at 100 candidates


class IdDropout:
    """Replaces ids that resemble unseen values with their field's OOV id.

    In a daily update, the candidates are the ids that the update added to the vocabulary. In a
    training from scratch, or if too few were added, they are the rarest ids.
    """

    def __init__(self, schema: Schema, retrains: bool = False) -> None:
        self.drop_rates = np.zeros(schema.table_rows, np.uint8)  # for each id, in 256ths
        for field in schema.fields:
            if field.key_set and field.key_set.admitted:
                self.drop_rates[field.span][FIRST_VOCABULARY_ID:] = _drop_rates(
                    field.key_set, retrains
                )
        self.is_active = self.drop_rates.any()
        offsets = np.array([field.offset for field in schema.fields], np.int32)
        self.oov_ids = offsets[schema.slot_fields] + np.int32(UNKNOWN)

    def apply(self, ids: np.ndarray, seed: int, by_row: bool = True) -> None:
        """Drop ids in place. Unless `by_row`, an id is dropped from all of its rows or none."""
        if self.is_active:
            _drop(ids, self.drop_rates, self.oov_ids, np.uint64(seed), np.uint64(by_row))


def _drop_rates(key_set: KeySet, retrains: bool) -> np.ndarray:
    """The probability of dropping each id of a vocabulary, in 256ths."""
    columns = key_set.counts()
    counts = columns["count"]
    present = (columns["last_seen"] == key_set.day) | retrains
    if not present.any():
        return np.zeros(len(counts))
    candidates = columns["since"] == key_set.day
    if retrains or not key_set.day or candidates.sum() < MIN_CANDIDATES:
        rank = min(MIN_CANDIDATES, present.sum()) - 1
        rare_count = np.partition(counts[present], rank)[rank]
        candidates = present & (counts <= COUNT_TOLERANCE * rare_count)
    share = np.clip(candidates.sum() / CANDIDATES_PER_SHARE, MIN_DROP_SHARE, MAX_DROP_SHARE)
    rate = share * counts[present].sum(dtype=float) / counts[candidates].sum(dtype=float)
    return np.where(candidates, np.uint8(min(rate, 1) * 255), np.uint8(0))


@numba_kernel
def _drop(
    ids: np.ndarray, drop_rates: np.ndarray, oov_ids: np.ndarray, seed: int, by_row: int
) -> None:
    """Each random byte is a multiplicative hash of the seed, the id and, if `by_row`, the row."""
    multiplier = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio
    for row in range(len(ids)):
        salt = seed * multiplier + (np.uint64(row) * by_row << np.uint64(32))
        for slot in range(ids.shape[1]):
            true_id, oov_id = ids[row, slot], oov_ids[slot]
            bits = (salt + np.uint64(true_id)) * multiplier
            draw = (bits ^ bits >> np.uint64(32)) * multiplier >> np.uint64(56)
            ids[row, slot] = oov_id if draw < np.uint64(drop_rates[np.uint32(true_id)]) else true_id
