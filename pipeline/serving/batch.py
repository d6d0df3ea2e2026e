"""Batch scoring and explanation of raw files and DataFrames with an export."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError
from pipeline.reading import Block, Chunk
from pipeline.reading.dictionaries import plain, plain_table
from pipeline.runtime.threads import prefetch_map
from pipeline.serving import kernel_scoring
from pipeline.serving.reader import Reader

EXPLAIN_ROWS = 16  # per batch; small because the output has fields x fields numbers per row
MAX_SHOWN_KEY = 40  # characters of a join key, so that an explanation fits on a line


class Scorer(Reader):
    """Scores rows with an export. It pickles cheaply, since workers load the export lazily."""

    def run(self, signature: str, table: pa.Table, step: int) -> dict[str, np.ndarray]:
        """Run a signature on the table in batches of `step` rows."""
        function, inputs = self.export.module.signatures[signature], self.tensors(table)
        results = [
            function(**{name: tensor[start : start + step] for name, tensor in inputs.items()})
            for start in range(0, len(table), step)
        ]
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def scores(self, table: pa.Table) -> np.ndarray:
        """Score valid rows, with compiled kernels where they are faster than the graph."""
        primitives = self.about["primitives"]
        if primitives and len(table) >= kernel_scoring.MIN_ROWS:
            parts = self.export.module.shortcut
            return kernel_scoring.scores(parts, primitives, self.tensors(table), len(table))
        return self.run("serving_default", table, self.about["batch_rows"])["score"]

    def score(self, block: Block) -> pa.Table:
        """Return the key columns and a score or an error for every row of the block."""
        good = block.good
        lines = np.union1d(block.lines, np.array(list(block.rejects), int))
        scores = np.full(len(lines), np.nan, np.float32)
        if good.any():
            scores[np.searchsorted(lines, block.lines[good])] = self.scores(block.only(good).table)
        errors = (
            [block.rejects.get(line) for line in lines.tolist()]
            if block.rejects
            else pa.nulls(len(lines), pa.string())
        )
        result = {
            "score": pa.array(scores, from_pandas=True),
            "error": pa.array(errors, pa.string()),
        }
        keys = [key for key in self.keys if f"_key/{key}" in block.table.column_names]
        positions = pc.index_in(lines, pa.array(block.lines)) if keys else None
        return pa.table(
            {key: plain(block.table[f"_key/{key}"]).take(positions) for key in keys} | result
        )

    def score_chunk(self, chunk: Chunk) -> Iterator[pa.Table]:
        return map(self.score, self.read(chunk))

    def score_all(self, chunks: Iterable[Chunk]) -> Iterator[pa.Table]:
        """Score the chunks in order, with only a few blocks in memory at a time."""
        _ = self.export.module  # load it once, before the threads start
        return prefetch_map(self.score, (block for chunk in chunks for block in self.read(chunk)))

    def first_rows(self, pattern: str, count: int) -> Block:
        blocks = (block for chunk in self.chunks(pattern) for block in self.read(chunk))
        if (block := next(blocks, None)) is None:
            raise UserError(f"{pattern} has no rows")
        lines = block.lines[:count]
        last = lines[-1] if len(lines) else np.inf
        rejects = {line: why for line, why in block.rejects.items() if line <= last}
        return Block(block.table.slice(0, count), lines, rejects)

    def unknown_shares(self, pattern: str) -> dict[str, float]:
        """Return the OOV rate of each field that is mostly OOV in the first rows."""
        block = self.first_rows(pattern, 4 * EXPLAIN_ROWS)
        table = plain_table(block.only(block.good).table)
        if not len(table):
            return {}
        parts, shares = self.run("explain", table, EXPLAIN_ROWS), {}
        contributes = (parts["fields"] != 0) | parts["pairs"].any(1) | parts["pairs"].any(2)
        contributes &= parts.get("unknown", 0) == 0
        for (name, field), field_contributes in zip(
            self.fields.items(), contributes.T, strict=True
        ):
            is_text = self.inputs.of.get(name) == name and field.reads in ("text", "list")
            if not is_text:
                continue
            given = field_contributes[table[name].to_numpy() != ""]
            if len(given) >= EXPLAIN_ROWS and given.mean() < 0.5:
                shares[name] = float(1 - given.mean())
        return shares

    def explain(self, block: Block, index: Sequence[object]) -> pd.DataFrame:
        """Split each row's logit into the contributions of its terms, largest first."""
        for line, reason in sorted(block.rejects.items()):
            raise UserError(f"cannot explain row {line}: {reason}")
        if not len(block.table):
            raise UserError("there are no rows to explain")
        parts, names = self.run("explain", block.table, EXPLAIN_ROWS), list(self.fields)
        first, second = np.triu_indices(len(names))
        global_terms = ["bias", "higher_order", "tower"]
        pairs = [f"{names[a]} x {names[b]}" for a, b in zip(first, second, strict=True)]
        terms = [*global_terms, *names, *pairs]
        contributions = np.column_stack(
            [
                *map(parts.__getitem__, global_terms),
                parts["fields"],
                parts["pairs"][:, first, second],
            ]
        )
        cells = [[self.shown(name, row) for name in names] for row in block.table.to_pylist()]
        shown = np.array(cells, object)
        values = np.hstack(
            [
                np.full((len(shown), len(global_terms)), ""),
                shown,
                shown[:, first] + " x " + shown[:, second],
            ]
        )
        order = np.argsort(-np.abs(contributions), axis=1, kind="stable")
        result = pd.DataFrame(
            {
                "row": pd.Index(index).to_flat_index().repeat(len(terms)),
                "score": parts["score"].repeat(len(terms)),
                "logit": parts["logit"].repeat(len(terms)),
                "term": np.array(terms)[order].ravel(),
                "share": np.take_along_axis(contributions, order, 1).ravel(),
                "values": np.take_along_axis(values, order, 1).ravel(),
            }
        )
        return result[result["share"] != 0].reset_index(drop=True)

    def shown(self, name: str, row: dict[str, Any]) -> str:
        """Format a field's value for display. A side table's field shows its join key."""
        kind = self.fields[name]
        if kind.parts:
            return f"({', '.join(f'{part}: {self.shown(part, row)}' for part in kind.parts)})"
        source = self.inputs.of[name]
        joined = kind.table in self.about["keys"]
        return (
            f"looked up by {source} {row[source][:MAX_SHOWN_KEY]}"
            if joined
            else kind.shown(row[source])
        )
