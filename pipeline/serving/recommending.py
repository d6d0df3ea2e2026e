"""Batch top-k recommendation with an export."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.features.catalogue import Catalogue
from pipeline.features.fingerprints import as_tensor, fingerprint
from pipeline.model import top_k
from pipeline.model.top_k import Seen, Top
from pipeline.reading import Block, Chunk
from pipeline.reading.block import matching_indices
from pipeline.reading.dictionaries import plain
from pipeline.runtime.console import say
from pipeline.runtime.threads import one_blas_thread, prefetch_map
from pipeline.serving.exports import Export
from pipeline.serving.reader import Reader

MAX_K = 10_000  # bounds the memory of a batch's results
USERS_PER_TASK = 1 << 15  # enough work to cover the overhead of a Beam task
PAIRS_PER_BATCH = 1 << 15  # bounds memory when every (user, item) pair is scored in full


@dataclass(frozen=True)
class CatalogueArrays:
    """An export's items and users, as arrays."""

    module: Any

    def __getitem__(self, name: str) -> Any:
        return self._arrays[name]

    @cached_property
    def _arrays(self) -> dict[str, Any]:
        arrays = {
            name: each.numpy() for name, each in self.module.retrieval.items() if "/" not in name
        }
        names = {
            n: pa.array(arrays[n], pa.binary()).cast(pa.string())
            for n in ("item_names", "user_names")
        }
        return arrays | names

    @property
    def is_dot_product(self) -> bool:
        return "item_vectors" in self._arrays

    @cached_property
    def has_name(self) -> np.ndarray:
        """A mask of the users whose raw id is stored, and who can therefore be listed."""
        return np.asarray(pc.not_equal(self["user_names"], ""))

    def users_of(self, names: pa.Array) -> np.ndarray:
        """Return each user's index, or -1 for an unknown user."""
        return Catalogue.of_keys(self["user_keys"], {}).index_of(
            fingerprint(as_tensor(names)).numpy()
        )


_catalogue_arrays = lru_cache(maxsize=1)(CatalogueArrays)


class Recommender(Reader):
    """Ranks an export's items. It pickles cheaply, so it can be sent to Beam workers.

    The work is divided into tasks, each a range of known users or a chunk of input rows.
    """

    def __init__(self, config: Config, export: Export, k: int, include_seen: bool = False) -> None:
        super().__init__(config, export, "context")
        if not hasattr(self.export.module, "retrieval"):
            raise UserError(
                f"{self.folder} holds no catalogue. Name the items' column in data.item, and "
                "export again"
            )
        if not 1 <= k <= MAX_K:
            raise UserError(f"k must be from 1 to {MAX_K:,}, but is {k}")
        self.k = k
        self.excludes_seen = bool(self.about.get("exclude_seen")) and not include_seen
        self.user = f"_key/{self.data.group}"
        if self.excludes_seen:
            self.columns = [
                replace(c, optional=False) if c.name == self.user else c for c in self.columns
            ]

    @property
    def held(self) -> CatalogueArrays:
        return _catalogue_arrays(self.export.module)

    def tasks(self, pattern: str | None) -> list[range | Chunk]:
        if pattern:
            self.check_keys(pattern)
            return list(self.chunks(pattern))
        names, items = self.held["user_names"], len(self.held["item_names"])
        if not self.held.has_name.any():
            raise UserError(
                "this model does not store its users' ids, which requires data.group to be a "
                "field. Give a file with a row for each user"
            )
        if not self.held.is_dot_product:
            say(
                "recommend",
                f"this model is not a dot product, so it scores all {len(names) * items:,} rows",
            )
        return [
            range(start, min(start + USERS_PER_TASK, len(names)))
            for start in range(0, len(names), USERS_PER_TASK)
        ]

    def run(self, task: range | Chunk) -> Iterator[pa.Table]:
        if isinstance(task, Chunk):
            yield from (table for block in self.read(task) for table in self.for_block(block))
            return

        def ranked(users: np.ndarray) -> pa.Table:
            query = self.export.module.for_users({"places": tf.constant(users, tf.int32)})
            return self._result_table(
                {str(self.data.group): self.held["user_names"].take(users)}, self.rank(query, users)
            )

        yield from self.in_batches(
            ranked, np.array(task)[self.held.has_name[task.start : task.stop]]
        )

    def for_block(self, block: Block) -> Iterator[pa.Table]:
        for line, reason in sorted(block.rejects.items()):
            raise UserError(f"cannot recommend for row {line}: {reason}")
        copied = [key for key in self.keys if f"_key/{key}" in block.table.column_names]

        def ranked(rows: np.ndarray) -> pa.Table:
            table = block.table.slice(rows[0], len(rows))
            keys = {key: plain(table[f"_key/{key}"].combine_chunks()) for key in copied}
            return self._result_table(
                keys or {"row": pa.array(block.lines[rows])}, self.top_of(table)
            )

        return self.in_batches(ranked, np.arange(len(block.table)))

    def top_of(self, table: pa.Table) -> Top:
        """Return the top k items for each row of context values."""
        users = np.full(len(table), -1)
        if self.excludes_seen:
            users = self.held.users_of(plain(table[self.user].combine_chunks()))
        return self.rank(self.export.module.for_rows(self.tensors(table)), users)

    def in_batches(
        self, function: Callable[[np.ndarray], Any], indices: np.ndarray
    ) -> Iterator[Any]:
        """Apply `function` to batches of `indices` in parallel, and yield the results in order."""
        held = self.held
        step = (
            top_k.QUERIES
            if held.is_dot_product
            else max(PAIRS_PER_BATCH // len(held["item_names"]), 1)
        )
        with one_blas_thread():
            yield from prefetch_map(
                function, (indices[start : start + step] for start in range(0, len(indices), step))
            )

    def rank(self, query: dict[str, tf.Tensor], users: np.ndarray) -> Top:
        """Select the top k items for each query. `users` identifies whose seen items to skip."""
        held, k = self.held, min(self.k, len(self.held["item_names"]))
        if not self.excludes_seen:
            users = np.full_like(users, -1)  # an unknown user has no seen items
        seen = Seen.of(users, held["starts"], held["seen"])
        if not held.is_dot_product:
            return top_k.of_scores([query["logits"].numpy()], seen, k)
        top = top_k.of_products(query["vector"].numpy(), held["item_vectors"], seen, k)
        return top._replace(scores=top.scores + query["offset"].numpy()[:, None])

    def _result_table(self, keys: dict[str, pa.Array], top: Top) -> pa.Table:
        queries, ranks = np.nonzero(top.items >= 0)
        scores = self.export.module.link({"logits": tf.constant(top.scores)}).numpy()
        columns = {name: cells.take(queries) for name, cells in keys.items()} | {"rank": ranks + 1}
        item = str(self.data.item)
        if matching_indices(item, [*columns, "score"]):
            item += "_"
        columns[item] = self.held["item_names"].take(top.items[queries, ranks])
        return pa.table(columns | {"score": scores[queries, ranks]})
