"""Merging what several workers have each learned from their own rows."""

import numpy as np

from pipeline.model.table import VALUES
from pipeline.runtime.cluster import Cluster
from pipeline.runtime.libraries import numba_kernel
from pipeline.runtime.simd import AHEAD, prefetch
from pipeline.training.updates import Updater

Array = np.ndarray
BUSY = 30  # uses by all workers between two merges


class Merger:
    """Workers send their changes to the rows that they touched, and all apply all of them alike.

    Small changes add up, but workers that each went most of the way to one optimum would overshoot
    it. So with a_w for how far worker w went, its change is weighted by (1 + a_w) / (1 + sum a).
    A row that only one worker touched keeps its whole change. Dense weights are averaged.
    """

    def __init__(self, updater: Updater, cluster: Cluster) -> None:
        self.updater, self.cluster, self.table = updater, cluster, updater.table
        names = [name for part in VALUES for name in (part, f"{part}_state")]
        self.before = {name: np.zeros_like(self.table.arrays[name]) for name in names}
        self.touched, self.travelled = (
            np.zeros(len(self.table), bool),
            np.zeros(len(self.table), np.float32),
        )
        self.dense = [
            updater.model.dense,
            *(state[0] for state in updater.dense_state.values()),
        ]
        self.busy_ids = np.zeros(0, np.int32)
        updater.before_use = self.touch

    def find_busy(self, counts: Array, share: float) -> None:
        """From each id's count in an epoch, and the share of an epoch between two merges."""
        self.busy_ids = np.flatnonzero(counts * share >= BUSY).astype(np.int32)

    def touch(self, ids: Array) -> None:
        fresh = _first_touches(self.touched, ids)
        for name, before in self.before.items():
            _copy_rows(self.table.arrays[name], fresh, before)

    def merge(self, steps: int, everything: bool) -> None:
        """After this worker's `steps`. Unless `everything`, only of the busy ids."""
        busy = self.busy_ids
        ids = (
            np.flatnonzero(self.touched).astype(np.int32)
            if everything
            else busy[self.touched[busy]]
        )
        self.touched[ids] = False
        own = {"ids": ids, "steps": np.array([steps, self.updater.steps[0]])}
        own["dense"] = np.concatenate(self.dense)
        for name, before in self.before.items():
            # Exact zeros would not survive rounding.
            rounded = name == "factors" and not self.updater.rules[name].sparse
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
        taken, numbers = np.transpose([message["steps"] for message in messages])
        shares = (taken + 1e-9) / (taken + 1e-9).sum()
        mean = sum(
            np.float32(share) * m["dense"] for share, m in zip(shares, messages, strict=True)
        )
        for array, part in zip(
            self.dense, np.split(mean, np.cumsum(list(map(len, self.dense)))), strict=False
        ):
            array[:] = part
        self.updater.steps[:] = numbers.max()
        self.updater.begin(*self.updater.stage)

    def _merge_rows(self, part: str, messages: list[dict[str, Array]]) -> None:
        rule, values, state = self.updater.rules[part], *self.updater.arrays(part)
        travels = [
            rule.convergence(state.take(m["ids"], 0), m[f"{part}_state"].view("f4"))
            for m in messages
        ]
        for message, travel in zip(messages, travels, strict=True):
            np.add.at(self.travelled, message["ids"], travel)
        for message, travel in zip(messages, travels, strict=True):
            shares = (1 + travel) / (1 + self.travelled.take(message["ids"]))
            _add_changes(values, message["ids"], message[part], shares)
            shares = np.ones_like(shares) if rule.learns_penalties else shares
            _add_changes(state, message["ids"], message[f"{part}_state"], shares)
        for message in messages:
            self.travelled[message["ids"]] = 0
            rule.adopt(values, state, message["ids"])


@numba_kernel
def _first_touches(touched: Array, ids: Array) -> Array:
    fresh, count = np.empty(len(ids) + 1, np.int32), 0
    for row in ids:
        fresh[np.uint32(count)] = row
        count += not touched[np.uint32(row)]
    touched[fresh[:count]] = True
    return fresh[:count]


@numba_kernel
def _copy_rows(source: Array, ids: Array, target: Array) -> None:
    for index in range(len(ids)):
        row, later = np.uint32(ids[index]), ids[min(index + AHEAD, len(ids) - 1)]
        prefetch(source, later)
        prefetch(target, later)
        for k in range(source.shape[1]):
            target[row, k] = source[row, k]


@numba_kernel
def _take_changes(table: Array, before: Array, ids: Array, changes: Array) -> None:
    """Also undoes them. Changes are a float's bits, or the upper half of those."""
    dropped = np.uint32(32 - 8 * changes.itemsize)
    for index in range(len(ids)):
        row = np.uint32(ids[index])
        for k in range(table.shape[1]):
            bits = np.float32(table[row, k] - before[row, k]).view(np.uint32)
            changes[index, k] = np.uint32(bits + np.uint32(1 << dropped >> 1)) >> dropped
            table[row, k] = before[row, k]


@numba_kernel
def _add_changes(table: Array, ids: Array, changes: Array, shares: Array) -> None:
    dropped = np.uint32(32 - 8 * changes.itemsize)
    for index in range(len(ids)):
        row, share = np.uint32(ids[index]), shares[index]
        for k in range(table.shape[1]):
            table[row, k] += share * np.uint32(changes[index, k] << dropped).view(np.float32)
