"""Removes rows that were delivered more than once, which would leak across the splits.

With an event id in `data.key`, its repeats are copies. Without one, equal rows may also be
separate events, as they are in a log with few distinct rows. The counts tell the two apart. Let
n[k] be the number of distinct rows that occur k times. For independent events, k! n[k] is
log-convex in k. Delivering rows k times makes a spike at n[k], and such copies share a label.
"""

from collections.abc import Iterator
from dataclasses import replace
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from pipeline.features.fingerprints import MISSING
from pipeline.preprocess import spill
from pipeline.preprocess.job import PreprocessJob
from pipeline.preprocess.parse import ParsedBlock
from pipeline.preprocess.row_hashes import hash_rows
from pipeline.runtime.threads import prefetch_map

SAMPLE_ROWS = 1 << 18  # enough to see one row in a thousand repeated
PARTITION_ROWS = 1 << 23  # sorted in memory at a time
MAX_COPIES = 5  # a row that occurs more often is a common event
MIN_LABEL_AGREEMENT = 0.5  # the intraclass correlation of labels: 1 among copies, else far less
COPY_AGREEMENT = 0.8  # the same among copies alone, since a few labels may have been corrected
MIN_EQUAL_SHARE = 0.9  # of the rows that repeat a key, if that key is an event's id
ROW = np.dtype([(name, np.int64) for name in ("key", "event", "content", "number")])


def remove(blocks: list[ParsedBlock], job: PreprocessJob) -> list[ParsedBlock]:
    """Return the blocks, with new spill files for those that had copies."""
    starts = np.cumsum([0, *(block.rows for block in blocks)])
    if not starts[-1]:
        return blocks
    by_key = _key_is_event_id(blocks, starts) if job.event_key else False
    copies = 0 if by_key else _delivery_count(blocks, starts[-1])
    if copies == 1:
        return blocks
    partitions = _partitions(blocks, starts, "event" if by_key else "content")
    found = (_repeated_events(p) if by_key else _extra_copies(p, copies) for p in partitions)
    dropped = np.sort(np.concatenate(list(found)))
    bounds = np.searchsorted(dropped, starts)

    def without_copies(index: int) -> ParsedBlock:
        block, own = blocks[index], dropped[bounds[index] : bounds[index + 1]] - starts[index]
        if not len(own):
            return block
        kept = spill.read(block.path).take(np.delete(np.arange(block.rows), own))
        return replace(block.with_rows(kept), duplicates=len(own))

    return list(prefetch_map(without_copies, range(len(blocks))))


def _columns(block: ParsedBlock, *names: str) -> pa.Table:
    table = spill.read(block.path)
    return table.select([name for name in names if name in table.column_names])


def _identities(block: ParsedBlock, start: int) -> np.ndarray:
    """Return each row's hashes and row number, as `ROW`. A row with no key gets a unique one."""
    table = _columns(block, "_event", "_features", "_time", "_weight", "_label")
    rows = np.zeros(block.rows, ROW)
    rows["number"], rows["content"] = start + np.arange(block.rows), hash_rows(table)
    if "_event" in table.column_names:
        keys = table["_event"].to_numpy()
        rows["key"] = np.where(keys == MISSING, MISSING + 1 + rows["number"], keys)
        rows["event"] = hash_rows(pa.table({"key": rows["key"], "row": table["_features"]}))
    return rows


def _key_is_event_id(blocks: list[ParsedBlock], starts: np.ndarray) -> bool:
    """Return whether `data.key` identifies events.

    It does if most rows have one, and rows with the same key nearly always have the same features.
    A request id that several ads share does not.
    """
    stride = starts[-1] // SAMPLE_ROWS + 1
    parts = map(_identities, blocks, starts)
    rows = np.concatenate([part[part["key"] % stride == 0] for part in parts])
    has_no_key = rows["key"] == MISSING + 1 + rows["number"]
    repeats = {name: len(rows) - len(np.unique(rows[name])) for name in ("key", "event")}
    return has_no_key.mean() < 0.5 and repeats["event"] >= MIN_EQUAL_SHARE * repeats["key"]


def _delivery_count(blocks: list[ParsedBlock], total: int) -> int:
    """Return how many times some of the rows were delivered, or 1."""
    stride = total // SAMPLE_ROWS + 1

    def sample(block: ParsedBlock) -> tuple[np.ndarray, np.ndarray]:
        hashes = hash_rows(_columns(block, "_event", "_features", "_time"))
        chosen = hashes % stride == 0  # all of a row's copies, or none
        return hashes[chosen], _columns(block, "_label")[0].to_numpy()[chosen]

    hashes, labels = map(np.concatenate, zip(*map(sample, blocks), strict=True))
    return delivery_count(hashes, labels.astype(float))


def delivery_count(hashes: np.ndarray, labels: np.ndarray) -> int:
    """Return how many times some rows were delivered, or 1. `hashes` must exclude the label."""
    _, groups, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    counts = np.bincount(sizes.clip(max=MAX_COPIES + 2), minlength=MAX_COPIES + 2)
    # Three standard errors of a Poisson count are 1.5 in its square root.
    fewest, most = (np.sqrt(counts) - 1.5).clip(0) ** 2, (np.sqrt(counts + 1) + 1.5) ** 2
    residuals = labels - (np.bincount(groups, labels) / sizes)[groups]
    for k in range(2, MAX_COPIES + 1):
        # For any mixture of Poisson distributions, k! counts[k] is log-convex in k.
        explained = np.sqrt(most[k - 1] * most[k + 1] * (k + 1) / k)
        if fewest[k] > explained:
            agreement = max(MIN_LABEL_AGREEMENT, COPY_AGREEMENT * (1 - explained / counts[k]))
            own = sizes[groups] == k
            within = np.mean(residuals[own] ** 2) * k / (k - 1)
            if within < (1 - agreement) * labels[own].var() or not np.ptp(labels):
                return k
    return 1


def _partitions(blocks: list[ParsedBlock], starts: np.ndarray, by: str) -> Iterator[np.ndarray]:
    """Yield all rows in bounded memory, sorted by that hash and then by their place in the log."""
    count = starts[-1] // PARTITION_ROWS + 1
    with TemporaryDirectory() as folder:
        for rows in map(_identities, blocks, starts):
            for number in range(count):
                with open(f"{folder}/{number}", "ab") as file:
                    rows[rows[by] % count == number].tofile(file)
        for number in range(count):
            rows = np.fromfile(f"{folder}/{number}", ROW)
            yield rows[np.argsort(rows[by], kind="stable")]


def _places(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For sorted hashes, return where each one's run starts and ends."""
    return np.searchsorted(hashes, hashes), np.searchsorted(hashes, hashes, "right")


def _repeated_events(rows: np.ndarray) -> np.ndarray:
    """Return the row numbers to drop, so that each event keeps one row.

    The kept row is the first that equals the event's last row in time, weight and label.
    """
    _, ends = _places(rows["event"])
    current = np.flatnonzero(rows["content"] == rows["content"][ends - 1])
    kept = current[np.unique(rows["event"][current], return_index=True)[1]]
    return np.delete(rows["number"], kept)


def _extra_copies(rows: np.ndarray, copies: int) -> np.ndarray:
    """Return the row numbers to drop, so that ceil(n / copies) of n identical rows remain."""
    starts, ends = _places(rows["content"])
    return rows["number"][(np.arange(len(rows)) - starts) * copies >= ends - starts]
