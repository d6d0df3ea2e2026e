"""Exact top-k retrieval in bounded memory. Ties go to the item with the lower index."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pipeline.runtime.libraries import numba_kernel

QUERIES, ITEMS = 512, 512  # the shape of a block of scores: 1 MiB, which stays in the cache
SCAN_WIDTH = 64  # scores that are compared with the k-th best at once, in a few SIMD instructions


class Seen(NamedTuple):
    """The items to exclude: for query q, the sorted range `items[starts[q]:ends[q]]`."""

    starts: np.ndarray
    ends: np.ndarray
    items: np.ndarray

    @classmethod
    def of(cls, users: np.ndarray, starts: np.ndarray, items: np.ndarray) -> "Seen":
        """Select the `users`' rows from a CSR matrix. An unknown user (-1) gets an empty range."""
        return cls(np.where(users < 0, 0, starts[users]), starts[users + 1], items)


class Top(NamedTuple):
    """Each query's best items and their scores, in descending order of score."""

    items: np.ndarray  # (queries, k); padded with -1 if there are fewer than k
    scores: np.ndarray


def of_products(queries: np.ndarray, items: np.ndarray, seen: Seen, k: int) -> Top:
    """Find the top k by dot product, for about `QUERIES` queries and any number of items."""
    buffer = np.empty(len(queries) * ITEMS, np.float32)
    parts = (items[start : start + ITEMS] for start in range(0, len(items), ITEMS))
    blocks = (
        np.matmul(queries, part.T, out=buffer[: len(queries) * len(part)].reshape(-1, len(part)))
        for part in parts
    )
    return of_scores(blocks, seen, k)


def of_scores(blocks: Iterable[np.ndarray], seen: Seen, k: int) -> Top:
    """Find the top k from `(queries, items)` blocks of scores that cover consecutive items."""
    shape = len(seen.starts), k
    first_item = 0
    top = Top(np.full(shape, -1, np.int32), np.full(shape, -np.inf, np.float32))
    for block in blocks:
        _merge(np.ascontiguousarray(block), first_item, tuple(seen), tuple(top))
        first_item += block.shape[1]
    return top


@numba_kernel
def _merge(
    block: np.ndarray, first_item: int, seen: tuple[np.ndarray, ...], top: tuple[np.ndarray, ...]
) -> None:
    """Insert a block's scores into each query's sorted top k."""
    starts, ends, seen_items = seen
    items, scores = top
    width = block.shape[1]
    for query in range(len(block)):
        kth_best = scores[query, -1]
        for start in range(0, width, SCAN_WIDTH):
            # Most ranges hold no better score, so skip them with a check that vectorizes.
            if start + SCAN_WIDTH <= width:
                better = False
                for offset in range(SCAN_WIDTH):
                    better |= block[query, np.uint64(start + offset)] > kth_best
                if not better:
                    continue
            for column in range(start, min(start + SCAN_WIDTH, width)):
                score, item = block[query, column], first_item + column
                if score > kth_best and not _contains(seen_items, starts[query], ends[query], item):
                    rank = scores.shape[1] - 1
                    while rank and scores[query, rank - 1] < score:
                        scores[query, rank] = scores[query, rank - 1]
                        items[query, rank] = items[query, rank - 1]
                        rank -= 1
                    scores[query, rank], items[query, rank] = score, item
                    kth_best = scores[query, -1]


@numba_kernel
def _contains(items: np.ndarray, start: int, end: int, item: int) -> bool:
    """Binary-search the sorted `items[start:end]` for `item`."""
    while start < end:
        middle = (start + end) // 2
        if items[middle] == item:
            return True
        start, end = (middle + 1, end) if items[middle] < item else (start, middle)
    return False
