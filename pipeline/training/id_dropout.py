"""Teaching each field's unknown row what a value that has never been seen is like."""

import numpy as np

from pipeline.features.keys import FIRST_OWNED, UNKNOWN, KeySet
from pipeline.features.schema import Schema
from pipeline.runtime.libraries import numba_kernel

EVERY = 8  # one batch in this many has strangers
MIN_VALUES = 30
LEAST_HIDDEN, MOST_HIDDEN = 0.05, 0.25  # of a field's occurrences in such a batch


class IdDropout:
    """In some batches, values that resemble unseen ones are given the unknown row for their own.

    Those are the values that are new today. On a first day they are the rarest, since a value that
    was seen once would have been a stranger but for that row.
    """

    def __init__(self, schema: Schema) -> None:
        self.chances = np.zeros(schema.table_rows, np.uint8)  # in 256ths
        for field in schema.fields:
            if field.key_set and field.key_set.admitted:
                self.chances[field.span][FIRST_OWNED:] = _chances(field.key_set)
        self.hides_any = self.chances.any()
        offsets = np.array([field.offset for field in schema.fields], np.int32)
        self.unknown_ids = offsets[schema.slot_fields] + np.int32(UNKNOWN)

    def hide(self, ids: np.ndarray, seed: int, by_row: bool = True) -> None:
        """Change a batch's `ids`. Unless `by_row`, a value is hidden in all of its rows or none."""
        if self.hides_any:
            _hide(ids, self.chances, self.unknown_ids, np.uint64(seed), np.uint64(by_row))


def _chances(key_set: KeySet) -> np.ndarray:
    columns = key_set.counts()
    counts, present = columns["count"], columns["last_seen"] == key_set.day
    chosen = columns["since"] == key_set.day
    if not present.any():
        return np.zeros(len(counts))
    if not key_set.day or chosen.sum() < MIN_VALUES:
        rank = min(MIN_VALUES, present.sum()) - 1
        chosen = present & (counts <= 1.5 * np.partition(counts[present], rank)[rank])
    # A field with few values, such as a weekday, has few strangers and much to lose.
    hidden = np.clip(chosen.sum() / 400, LEAST_HIDDEN, MOST_HIDDEN)
    chance = hidden * counts[present].sum(dtype=float) / counts[chosen].sum(dtype=float)
    return chosen * np.uint8(min(chance, 1) * 255)


@numba_kernel
def _hide(
    ids: np.ndarray, chances: np.ndarray, unknown_ids: np.ndarray, seed: int, by_row: int
) -> None:
    odd = np.uint64(0x9E3779B97F4A7C15)
    for row in range(len(ids)):
        salt = seed * odd + (np.uint64(row) * by_row << np.uint64(32))
        for slot in range(ids.shape[1]):
            own, unknown = ids[row, slot], unknown_ids[slot]
            bits = (salt + np.uint64(own)) * odd
            draw = (bits ^ bits >> np.uint64(32)) * odd >> np.uint64(56)
            ids[row, slot] = unknown if draw < np.uint64(chances[np.uint32(own)]) else own
