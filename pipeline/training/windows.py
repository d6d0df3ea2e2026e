"""Shuffling in bounded memory: an epoch is cut into windows that are each shuffled whole."""

from collections.abc import Iterator

import numpy as np

from pipeline.features.records import BlockRange, Records, Rows
from pipeline.runtime.threads import prefetch_map

WINDOW_BLOCKS = 128  # about 130,000 rows: enough to mix well, and small beside the model


def plan_windows(
    blocks: list[BlockRange], seed: int, epoch: int, workers: int = 1
) -> list[list[BlockRange]]:
    """Assign the blocks to windows at random.

    Every window takes one block from each part of the log, so that each has the whole log's
    mix even when the log is sorted by label or by time.
    """
    random = np.random.default_rng([seed, epoch])
    count = -(-len(blocks) // (WINDOW_BLOCKS * workers))
    windows: list[list[BlockRange]] = [[] for _ in range(count)]
    for start in range(0, len(blocks), count):
        neighbours = blocks[start : start + count]
        for window, block in zip(random.permutation(count), neighbours, strict=False):
            windows[window].append(block)
    return windows


def read_ahead(records: Records, windows: list[list[BlockRange]]) -> Iterator[Rows | None]:
    """Yield each window's rows, or None if it has no block, and prefetch the next window."""
    return prefetch_map(lambda blocks: records.read(blocks) if blocks else None, windows, threads=1)
