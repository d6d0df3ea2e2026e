"""Random numbers that depend on a key alone, so that every worker and every retry agrees."""

import numpy as np

SPLITTING, SAMPLING, THINNING, NAMING, MIXING, MARKING = range(6)  # independent streams


def splitmix64(keys: np.ndarray, stream: int, seed: int = 0) -> np.ndarray:
    """SplitMix64: 63 random bits for each key."""
    bits = keys.astype(np.uint64) + np.uint64((seed * 8 + stream + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(multiplier)
    return ((bits ^ bits >> np.uint64(31)) >> np.uint64(1)).astype(np.int64)
