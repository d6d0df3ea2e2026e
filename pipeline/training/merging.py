"""Distributed training: merging the updates that the workers made to their own model copies."""

import numpy as np

from pipeline.model.table import VALUES
from pipeline.runtime.cluster import Cluster
from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import PREFETCH_DISTANCE, prefetch
from pipeline.training.updates import Updater

Array = np.ndarray
# An id with this many uses between merges, over all workers, is in every merge. Rarer ids seldom
# conflict, so they wait for a full merge, which saves traffic.
FREQUENT_USES = 30


class Merger:
    """Workers exchange their changes to embedding rows, and each applies all of them identically.

    Small changes should be summed, but summing changes that each went most of the way to the same
    optimum would overshoot it. So worker w's change is weighted by (1 + a_w) / (1 + sum a), where
    a_w is its `RowOptimizer.convergence`. A row that only one worker touched keeps its whole
    change. Dense weights are averaged.
    """

    def __init__(self, updater: Updater, cluster: Cluster) -> None:
        self.updater, self.cluster, self.table = updater, cluster, updater.table
        names = [name for part in VALUES for name in (part, f"{part}_state")]
        self.before = {name: np.zeros_like(self.table.arrays[name]) for name in names}
        self.touched = np.zeros(len(self.table), bool)
        self.total_convergence = np.zeros(len(self.table), np.float32)
        self.dense = [
            updater.model.dense,
            *(state[0] for state in updater.dense_state.values()),
        ]
        self.frequent_ids = np.zeros(0, np.int32)
        updater.before_use = self.touch

    def find_frequent_ids(self, counts: Array, share: float) -> None:
        """Choose the ids of every merge, from counts per epoch and a merge's share of an epoch."""
        self.frequent_ids = np.flatnonzero(counts * share >= FREQUENT_USES).astype(np.int32)

    def touch(self, ids: Array) -> None:
        """Save the rows of ids that are about to change for the first time since their merge."""
        fresh = _first_touches(self.touched, ids)
        for name, before in self.before.items():
            _copy_rows(self.table.arrays[name], fresh, before)

    def merge(self, steps: int, everything: bool) -> None:
        """Merge after this worker's `steps`: all touched ids, or only the frequent ones."""
        if everything:
            ids = np.flatnonzero(self.touched).astype(np.int32)
        else:
            ids = self.frequent_ids[self.touched[self.frequent_ids]]
        self.touched[ids] = False
        own = {"ids": ids, "steps": np.array([steps, self.updater.steps[0]])}
        own["dense"] = np.concatenate(self.dense)
        for name, before in self.before.items():
            # Factors are sent as bfloat16, unless the optimizer needs exact zeros.
            rounded = name == "factors" and not self.updater.optimizers[name].sparse
            own[name] = np.empty((len(ids), before.shape[1]), np.uint16 if rounded else np.uint32)
            _take_changes(self.table.arrays[name], before, ids, own[name])
        messages = self.cluster.exchange_arrays(own)
        self._merge_dense(messages)
        for message in messages:
            self.updater.start(message["ids"])
        for part in VALUES:
            self._merge_rows(part, messages)
        if self.updater.train.table_l2:
            for message in messages:
                self.updater.last_l2_step[message["ids"]] = self.updater.steps

    def _merge_dense(self, messages: list[dict[str, Array]]) -> None:
        """Average the dense weights and their state, weighting workers by their steps."""
        taken, step_numbers = np.transpose([message["steps"] for message in messages])
        shares = (taken + 1e-9) / (taken + 1e-9).sum()
        mean = sum(
            np.float32(share) * m["dense"] for share, m in zip(shares, messages, strict=True)
        )
        ends = np.cumsum([len(array) for array in self.dense])
        for array, part in zip(self.dense, np.split(mean, ends), strict=False):
            array[:] = part
        self.updater.steps[:] = step_numbers.max()
        self.updater.begin(*self.updater.stage)

    def _merge_rows(self, part: str, messages: list[dict[str, Array]]) -> None:
        optimizer = self.updater.optimizers[part]
        values, state = self.updater.arrays(part)
        convergences = [
            optimizer.convergence(state.take(m["ids"], 0), m[f"{part}_state"].view("f4"))
            for m in messages
        ]
        for message, convergence in zip(messages, convergences, strict=True):
            np.add.at(self.total_convergence, message["ids"], convergence)
        for message, convergence in zip(messages, convergences, strict=True):
            shares = (1 + convergence) / (1 + self.total_convergence.take(message["ids"]))
            _add_changes(values, message["ids"], message[part], shares)
            if optimizer.learns_penalties:  # learned L2 needs the full sum of squared gradients
                shares = np.ones_like(shares)
            _add_changes(state, message["ids"], message[f"{part}_state"], shares)
        for message in messages:
            self.total_convergence[message["ids"]] = 0
            optimizer.adopt(values, state, message["ids"])


@numba_kernel
def _first_touches(touched: Array, ids: Array) -> Array:
    """Mark the ids as touched, and return those that were not. The loop avoids branches."""
    fresh, count = np.empty(len(ids) + 1, np.int32), 0
    for row in ids:
        fresh[np.uint32(count)] = row
        count += not touched[np.uint32(row)]
    touched[fresh[:count]] = True
    return fresh[:count]


@numba_kernel
def _copy_rows(source: Array, ids: Array, target: Array) -> None:
    for index in range(len(ids)):
        row, upcoming = np.uint32(ids[index]), ids[min(index + PREFETCH_DISTANCE, len(ids) - 1)]
        prefetch(source, upcoming)
        prefetch(target, upcoming)
        for k in range(source.shape[1]):
            target[row, k] = source[row, k]


@numba_kernel
def _take_changes(table: Array, before: Array, ids: Array, changes: Array) -> None:
    """Write the rows' changes as float32 or rounded bfloat16 bits, and restore the rows."""
    dropped = np.uint32(32 - 8 * changes.itemsize)
    for index in range(len(ids)):
        row = np.uint32(ids[index])
        for k in range(table.shape[1]):
            bits = np.float32(table[row, k] - before[row, k]).view(np.uint32)
            changes[index, k] = np.uint32(bits + np.uint32(1 << dropped >> 1)) >> dropped
            table[row, k] = before[row, k]


@numba_kernel
def _add_changes(table: Array, ids: Array, changes: Array, shares: Array) -> None:
    """Add changes in the format of `_take_changes`, each scaled by its share."""
    dropped = np.uint32(32 - 8 * changes.itemsize)
    for index in range(len(ids)):
        row, share = np.uint32(ids[index]), shares[index]
        for k in range(table.shape[1]):
            table[row, k] += share * np.uint32(changes[index, k] << dropped).view(np.float32)
