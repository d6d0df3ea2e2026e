"""Refuses a side table whose join keys do not fit the log's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.config.data import TableConfig
from pipeline.errors import UserError
from pipeline.features.fingerprints import MISSING
from pipeline.preprocess import side_tables
from pipeline.reading.dictionaries import distinct_of

EXAMPLES = 20  # of unmatched keys from each block
MIN_MISSPELT_SHARE = 0.01  # of rows with a key; if fewer are unmatched, the table is accepted


@dataclass(frozen=True)
class Unmatched:
    """The rows of one block that find no row in a side table."""

    rows: int
    without_key: int
    examples: list[str]

    @classmethod
    def of(
        cls, texts: pa.ChunkedArray, keys: pa.ChunkedArray, table: pa.RecordBatch
    ) -> "Unmatched":
        """Count a block's unmatched rows, given its join keys as text and as fingerprints."""
        distinct, indices = distinct_of(keys)
        fingerprints = distinct.to_numpy()
        lacking = ~side_tables.contains(table, fingerprints)[indices]
        is_empty = (fingerprints == MISSING)[indices]
        rows = np.flatnonzero(lacking & ~is_empty)
        examples = texts.take(rows[:: len(rows) // EXAMPLES + 1]).to_pylist()
        return cls(int(lacking.sum()), int(is_empty.sum()), examples)


def check(
    name: str, settings: TableConfig, blocks: Sequence[Unmatched], rows: int, table: pa.RecordBatch
) -> None:
    """Raise UserError if no row has a key, or too many keys are not in the table.

    The limit is `max_unmatched_share`. It is `MIN_MISSPELT_SHARE` if most unmatched keys would
    match after ignoring letter case, punctuation and leading zeros.
    """
    without_key = sum(block.without_key for block in blocks)
    if without_key == rows:
        raise UserError(f"no row of the log has a {settings.key!r}, to join data.tables.{name} by")
    share = (sum(block.rows for block in blocks) - without_key) / (rows - without_key)
    if share < MIN_MISSPELT_SHARE:
        return
    ours = pa.array(list(dict.fromkeys(text for block in blocks for text in block.examples)))
    theirs = table["_key/text"][:-1]
    twins = theirs.take(pc.index_in(_normalize_keys(ours), _normalize_keys(theirs)))
    problem = f"data.tables.{name} lacks the {settings.key!r} of {share:.0%} of the log's rows"
    # A single one may be a code for "unknown", such as -1 beside a real key 1.
    if len(twins.drop_null()) > max(len(twins) / 2, 1):
        own, twin = next(pair for pair in zip(ours, twins, strict=True) if pair[1].is_valid)
        raise UserError(
            f"{problem}, since the keys differ in leading zeros, letter case or punctuation: the "
            f"log has {own.as_py()!r}, and the table {twin.as_py()!r}. Spell them alike"
        )
    if share > settings.max_unmatched_share:
        raise UserError(
            f"{problem}. The log has {ours[:3].to_pylist()}, and the table {theirs[:3].to_pylist()}"
            f". If it is meant to cover so few, set data.tables.{name}.max_unmatched_share: 1"
        )


def _normalize_keys(keys: pa.Array) -> pa.Array:
    letters = pc.replace_substring_regex(pc.utf8_lower(keys), r"[^\pL\pN]", "")
    return pc.replace_substring_regex(letters, r"(^|\pL)0+(\d)", r"\1\2")
