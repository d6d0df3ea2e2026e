"""Scoring raw files and DataFrames with an export."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from pipeline.config import Config, DataConfig
from pipeline.config.inputs import Inputs
from pipeline.errors import UserError
from pipeline.features.kind import FieldKind
from pipeline.features.schema import columns_of
from pipeline.reading import Block, Chunk, Column, block_readers, cells, split_file
from pipeline.reading.block import locate
from pipeline.reading.coded import distinct_of, plain, plain_table
from pipeline.reading.formats import format_by_extension
from pipeline.reading.sources import absent_keys
from pipeline.runs.run import Run
from pipeline.runtime import listing
from pipeline.runtime.console import say
from pipeline.runtime.threads import ahead
from pipeline.serving.exports import Export

EXPLAIN_ROWS, MANY_ROWS = 16, 1000


@cache
def _load(folder: str, training: str) -> Any:
    """`training` keeps apart two exports that had one folder at different times."""
    with Export(folder).on_disk() as local:
        return tf.saved_model.load(local)


class Scorer:
    """Small enough to send to a worker, which loads the export when first used."""

    def __init__(self, config: Config, version: int | None = None) -> None:
        run = Run.of(config)
        export, summary = Export.of(run, version), run.entry(run.version(version).entry).data
        self.usual = {
            n for n, f in (summary.fields if summary else {}).items() if f.present_share > 0.5
        }
        self.folder, self.about = export.folder, export.about
        self.data, self.fields, self.inputs = config.data, export.schema.settings, export.inputs
        # The config may have renamed a column since the export.
        now = Inputs(export.schema.with_columns(config.fields), export.about.get("keys", {}))
        sources = {name: now.kinds[now.of[field]].column for field, name in self.inputs.of.items()}
        self.columns = [replace(c, source=sources[c.name]) for c in columns_of(self.inputs.kinds)]
        keys = [self.data.key] if isinstance(self.data.key, str) else self.data.key or []
        self.keys = [*keys, *([self.data.group] if config.train.ranks and self.data.group else [])]
        self.columns += [
            Column(f"_key/{key}", key, "text", optional=True) for key in dict.fromkeys(self.keys)
        ]

    def chunks(self, pattern: str, scan: bool = False) -> Iterator[Chunk]:
        for path in listing.expand([pattern]):
            data: DataConfig = self.data
            if format_by_extension(path):  # new rows need not come in the training logs' format
                data = data.model_copy(update={"format": None})
            yield from split_file(path, data, self.columns, scan)

    def check_keys(self, pattern: str) -> None:
        """JSON has no header, so a field that a file has lost would pass for missing values."""
        for chunk in (chunk for chunk in self.chunks(pattern) if chunk.format == "jsonl"):
            absent, rows = absent_keys(chunk, self.columns)
            for column in (column for column in self.columns if column.source in absent):
                problem = f"no row of {chunk.path} has the key {column.source!r}"
                if rows >= MANY_ROWS and column.name in self.usual:
                    raise UserError(
                        f"{problem}, which most training rows had. If that is right, give the "
                        "first row a null for it"
                    )
                say("predict", f"{problem}, so it is scored as missing")

    def read(self, chunk: Chunk) -> Iterator[Block]:
        return filter(len, (read() for read in block_readers(chunk, self.data, self.columns)))

    def read_frame(self, frame: pd.DataFrame) -> Block:
        indices = locate(self.columns, [str(name) for name in frame.columns], "the DataFrame")
        arrays = {}
        for source, index in indices.items():
            column = frame.iloc[:, index]
            try:
                arrays[source] = pa.array(column, from_pandas=True)
            except (pa.ArrowException, OverflowError):  # mixed types, or integers beyond 64 bits
                arrays[source] = pa.array(column.astype("string"), from_pandas=True)
        return cells.typed(Block(pa.table(arrays), np.arange(len(frame))), self.columns, self.data)

    def run(self, signature: str, table: pa.Table, step: int) -> dict[str, np.ndarray]:
        function = _load(self.folder, self.about["training"]).signatures[signature]
        inputs = {name: _tensor(table[name], kind) for name, kind in self.inputs.kinds.items()}
        results = [
            function(**{name: tensor[start : start + step] for name, tensor in inputs.items()})
            for start in range(0, len(table), step)
        ]
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def score(self, block: Block) -> pa.Table:
        """A line for every row of the block: its key, and its score or why it has none."""
        good, lines = block.good, np.union1d(block.lines, np.array(list(block.rejects), int))
        scores = np.full(len(lines), np.nan, np.float32)
        if good.any():
            table = block.only(good).table
            served = self.run("serving_default", table, self.about["batch_rows"])["score"]
            scores[np.searchsorted(lines, block.lines[good])] = served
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
        picks = pc.index_in(lines, pa.array(block.lines)) if keys else None
        return pa.table(
            {key: plain(block.table[f"_key/{key}"]).take(picks) for key in keys} | result
        )

    def score_all(self, chunks: Iterable[Chunk]) -> Iterator[pa.Table]:
        """In order, with only a few blocks in memory at a time."""
        _load(self.folder, self.about["training"])
        return ahead(self.score, (block for chunk in chunks for block in self.read(chunk)))

    def first_rows(self, pattern: str, count: int) -> Block:
        blocks = (block for chunk in self.chunks(pattern) for block in self.read(chunk))
        if (block := next(blocks, None)) is None:
            raise UserError(f"{pattern} has no rows")
        lines = block.lines[:count]
        last = lines[-1] if len(lines) else np.inf
        rejects = {line: why for line, why in block.rejects.items() if line <= last}
        return Block(block.table.slice(0, count), lines, rejects)

    def unknown_shares(self, pattern: str) -> dict[str, float]:
        """Fields whose values in the first rows are mostly unknown to the model, and how often."""
        block = self.first_rows(pattern, 4 * EXPLAIN_ROWS)
        if not len(table := plain_table(block.only(block.good).table)):
            return {}
        parts, shares = self.run("explain", table, EXPLAIN_ROWS), {}
        adds = (parts["fields"] != 0) | parts["pairs"].any(1) | parts["pairs"].any(2)
        adds &= parts.get("unknown", 0) == 0  # format 1 has no such output
        for (name, field), adding in zip(self.fields.items(), adds.T, strict=True):
            is_text = self.inputs.of.get(name) == name and field.reads in ("text", "list")
            given = adding[table[name].to_numpy() != ""] if is_text else adding[:0]
            if len(given) >= EXPLAIN_ROWS and given.mean() < 0.5:
                shares[name] = float(1 - given.mean())
        return shares

    def explain(self, block: Block, index: Sequence[object]) -> pd.DataFrame:
        """For each row its terms, largest first. Their shares add up to its logit."""
        for line, reason in sorted(block.rejects.items()):
            raise UserError(f"cannot explain row {line}: {reason}")
        if not len(block.table):
            raise UserError("there are no rows to explain")
        parts, names = self.run("explain", block.table, EXPLAIN_ROWS), list(self.fields)
        first, second = np.triu_indices(len(names))
        whole = ["bias", "higher_order", "tower"]
        pairs = [f"{names[a]} x {names[b]}" for a, b in zip(first, second, strict=True)]
        terms = [*whole, *names, *pairs]
        contributions = np.column_stack(
            [*map(parts.__getitem__, whole), parts["fields"], parts["pairs"][:, first, second]]
        )
        cells = [[self.shown(name, row) for name in names] for row in block.table.to_pylist()]
        shown = np.array(cells, object)
        values = np.hstack(
            [
                np.full((len(shown), len(whole)), ""),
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
        """A field's value, or for a side table's, the key that it was found by."""
        kind = self.fields[name]
        if kind.parts:
            return f"({', '.join(f'{part}: {self.shown(part, row)}' for part in kind.parts)})"
        source = self.inputs.of[name]
        joined = kind.table in self.about.get("keys", {})
        return f"that of {source} {row[source][:40]}" if joined else kind.shown(row[source])


def _tensor(column: pa.ChunkedArray, kind: FieldKind) -> tf.Tensor:
    values, indices = distinct_of(column)
    return tf.gather(kind.as_input(values), indices.astype(np.int32))
