"""libsvm (`label qid:N index:value ...`) and libffm (`label field:index:value ...`).

Their columns are `label`, `qid`, and `fN` for libsvm's index N or libffm's field N. In libsvm
`features` is the whole list of `index:value`.
"""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError
from pipeline.reading.block import Block, Column
from pipeline.reading.cells import DECIMAL
from pipeline.reading.entries import Entries
from pipeline.reading.framing import NOT_UTF8, Piece

ENTRY = {"libsvm": rf"\d{{1,18}}:{DECIMAL}", "libffm": rf"\d{{1,4}}:[^\s:]+:{DECIMAL}"}
SHAPE = {"libsvm": "index:value", "libffm": "field:index:value"}
LABEL, QUERY, MALFORMED = -1, -2, -3  # keys of the words that have no number for one


class Words:
    """A piece's lines, taken apart. Each distinct word has a key and a value."""

    def __init__(self, piece: Piece, file_format: str) -> None:
        not_utf8 = piece.not_utf8()
        self.entries = entries = Entries.of(piece, ~not_utf8)
        halves = pc.split_pattern(entries.texts, ":", max_splits=1)
        starts = halves.offsets.to_numpy()
        heads, self.values = halves.values.take(starts[:-1]), halves.values.take(starts[1:] - 1)
        is_entry = pc.match_substring_regex(entries.texts, f"^{ENTRY[file_format]}$")
        numbers = pc.if_else(is_entry, heads, str(MALFORMED)).cast(pa.int64())
        is_query = np.asarray(pc.and_(pc.equal(heads, "qid"), pc.not_equal(self.values, "")))
        self.keys = np.select([np.diff(starts) == 1, is_query], [LABEL, QUERY], numbers)

        # A label comes first in its line, and a query first or straight after the label.
        others = np.flatnonzero((self.keys < 0)[entries.indices])
        rows, keys = entries.rows[others], self.keys[entries.indices[others]]
        first = others == np.searchsorted(entries.rows, rows)
        after_label = self.keys[entries.indices[others - 1]] == LABEL
        malformed = rows[(keys == MALFORMED) | ~(first | ((keys == QUERY) & after_label))]
        reason = f"expected `label {SHAPE[file_format]} ...`"
        self.rejects = dict.fromkeys(piece.lines[not_utf8].tolist(), NOT_UTF8)
        self.rejects |= dict.fromkeys(piece.lines[malformed].tolist(), reason)
        self.good = np.zeros(len(piece.lines), bool)
        self.good[entries.rows], self.good[malformed] = True, False

    def numbers_in_use(self) -> list[int]:
        """The indices or fields that the good lines have."""
        used = np.zeros(len(self.keys), bool)
        used[self.entries.indices[self.good[self.entries.rows]]] = True
        return np.unique(self.keys[used & (self.keys >= 0)]).tolist()


def parse(piece: Piece, path: str, file_format: str, columns: Sequence[Column]) -> Block:
    words = Words(piece, file_format)
    keys = {"label": LABEL, "qid": QUERY} | {
        c.source: int(c.source[1:])
        for c in columns
        if re.fullmatch(r"f(0|[1-9]\d{0,17})", c.source)
    }
    # In libsvm an index that is left out has the value 0.
    absent = ["0" if key >= 0 and file_format == "libsvm" else "" for key in keys.values()]
    indices = pc.index_in(words.keys, pa.array(keys.values(), pa.int64())).fill_null(len(keys))
    cells = words.entries.columns(indices.to_numpy(), words.values, absent)
    arrays = dict(zip(keys, cells, strict=True))
    for column in columns:
        if column.source == "features" and file_format == "libsvm":
            entries = words.entries
            arrays["features"] = entries.joined(entries.texts, (words.keys >= 0)[entries.indices])
        elif column.source not in arrays and not column.optional:
            raise UserError(
                f"{path} has no column {column.source!r}: {file_format} has label, qid, f0, f1, ..."
            )
    return Block(pa.table(arrays), piece.lines, words.rejects).only(words.good)
