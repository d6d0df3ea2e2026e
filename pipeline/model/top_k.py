"""Each query's best items, in bounded memory. Of equal scores the earlier item comes first."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pipeline.runtime.libraries import numba_kernel

QUERIES, ITEMS = 512, 512  # in a block, whose scores stay in the cache
STRETCH = 64


class Seen(NamedTuple):
    """A query's `items[start:end]`, which are sorted, are left out of its list."""

    starts: np.ndarray
    ends: np.ndarray
    items: np.ndarray

    @classmethod
    def of(cls, users: np.ndarray, starts: np.ndarray, items: np.ndarray) -> "Seen":
        """The user -1 has seen nothing."""
        return cls(np.where(users < 0, 0, starts[users]), starts[users + 1], items)


class Top(NamedTuple):
    items: np.ndarray  # (queries, k); -1 where the items have run out
    scores: np.ndarray


def of_products(queries: np.ndarray, items: np.ndarray, seen: Seen, k: int) -> Top:
    """For a few hundred query vectors, and any number of item vectors."""
    room = np.empty(len(queries) * ITEMS, np.float32)
    parts = (items[start : start + ITEMS] for start in range(0, len(items), ITEMS))
    blocks = (
        np.matmul(queries, part.T, out=room[: len(queries) * len(part)].reshape(-1, len(part)))
        for part in parts
    )
    return of_scores(blocks, seen, k)


def of_scores(blocks: Iterable[np.ndarray], seen: Seen, k: int) -> Top:
    """Each block has all queries' scores for the next items."""
    shape, first = (len(seen.starts), k), 0
    top = Top(np.full(shape, -1, np.int32), np.full(shape, -np.inf, np.float32))
    for block in blocks:
        _merge(np.ascontiguousarray(block), first, (*seen,), (*top,))
        first += block.shape[1]
    return top


@numba_kernel
def _merge(
    block: np.ndarray, first: int, seen: tuple[np.ndarray, ...], top: tuple[np.ndarray, ...]
) -> None:
    (starts, ends, known), (items, scores), width = seen, top, block.shape[1]
    for query in range(len(block)):
        lowest = scores[query, -1]
        for start in range(0, width, STRETCH):
            if start + STRETCH <= width:  # few stretches hold a better score, and this vectorises
                better = False
                for offset in range(STRETCH):
                    better |= block[query, np.uint64(start + offset)] > lowest
                if not better:
                    continue
            for column in range(start, min(start + STRETCH, width)):
                score, item = block[query, column], first + column
                if score > lowest and not _among(known, starts[query], ends[query], item):
                    place = scores.shape[1] - 1
                    while place and scores[query, place - 1] < score:
                        scores[query, place] = scores[query, place - 1]
                        items[query, place] = items[query, place - 1]
                        place -= 1
                    scores[query, place], items[query, place] = score, item
                    lowest = scores[query, -1]


@numba_kernel
def _among(items: np.ndarray, start: int, end: int, item: int) -> bool:
    while start < end:
        middle = (start + end) // 2
        if items[middle] == item:
            return True
        start, end = (middle + 1, end) if items[middle] < item else (start, middle)
    return False
