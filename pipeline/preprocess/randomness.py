"""Stateless random numbers: they depend only on a key, so all workers and retries agree."""

import numpy as np

# Independent random streams. Stored splits and row hashes depend on these numbers.
SPLITTING, SAMPLING, DOWNSAMPLING, GROUP_KEYS, SHUFFLING, ROW_HASHING = range(6)


def splitmix64(keys: np.ndarray, stream: int, seed: int = 0) -> np.ndarray:
    """Return 63 random bits for each key, using SplitMix64."""
    bits = keys.astype(np.uint64) + np.uint64((seed * 8 + stream + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(multiplier)
    return ((bits ^ bits >> np.uint64(31)) >> np.uint64(1)).astype(np.int64)
