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
from pipeline.reading.delimited import NOT_UTF8
from pipeline.reading.framing import Piece

ENTRY = {"libsvm": rf"\d{{1,18}}:{DECIMAL}", "libffm": rf"\d{{1,4}}:[^\s:]+:{DECIMAL}"}
SHAPE = {"libsvm": "index:value", "libffm": "field:index:value"}


class Entries:
    """A piece's lines, taken apart."""

    def __init__(self, piece: Piece, file_format: str) -> None:
        not_utf8 = piece.not_utf8()
        text = piece.records().filter(~not_utf8).view(pa.large_string())
        text = pc.ascii_trim_whitespace(
            pc.list_element(pc.split_pattern(text, "#", max_splits=1), 0)
        )
        grammar = rf"^([^\s:]+(\s+|$))?(qid:\S+(\s+|$))?({ENTRY[file_format]}(\s+|$))*$"
        valid = np.asarray(pc.match_substring_regex(text, grammar))
        good = valid & (np.asarray(pc.binary_length(text)) > 0)
        lines = piece.lines[~not_utf8]
        self.lines = lines[good]
        self.rejects = dict.fromkeys(piece.lines[not_utf8].tolist(), NOT_UTF8)
        reason = f"expected `label {SHAPE[file_format]} ...`"
        self.rejects |= dict.fromkeys(lines[~valid].tolist(), reason)

        words = pc.ascii_split_whitespace(text.filter(good).cast(pa.string()))
        rows = np.asarray(pc.list_parent_indices(words))
        halves = pc.split_pattern(words.flatten(), ":", max_splits=1)
        heads = np.asarray(halves.offsets)
        self._parts, is_label = halves.values, np.diff(heads) == 1
        names = pc.dictionary_encode(self._parts.take(heads[:-1]))
        is_number = pc.match_substring_regex(names.dictionary, r"^\d{1,18}$")
        numbers = pc.if_else(is_number, names.dictionary, "-1").cast(pa.int64())
        keys = np.asarray(numbers)[np.asarray(names.indices)]
        is_entry, is_query = ~is_label & (keys >= 0), ~is_label & (keys < 0)
        self.label = self._one_per_row(rows[is_label], heads[:-1][is_label])
        self.qid = self._one_per_row(rows[is_query], heads[:-1][is_query] + 1)
        self.rows, self.keys = rows[is_entry], keys[is_entry]
        self.words, self.tails = words.flatten().filter(is_entry), heads[:-1][is_entry] + 1

    def by_key(self, keys: Sequence[int]) -> list[np.ndarray]:
        """The entries of each of `keys`, in the order of the file."""
        order = np.argsort(
            self.keys.astype(np.min_scalar_type(self.keys.max(initial=0))), kind="stable"
        )
        starts, ends = (np.searchsorted(self.keys[order], keys, side) for side in ("left", "right"))
        return [order[start:end] for start, end in zip(starts, ends, strict=True)]

    def joined(self, entries: np.ndarray) -> pa.Array:
        """What follows the first colon of these entries, as one text per row."""
        return self.per_row(self.rows[entries], self._parts.take(self.tails[entries]))

    def per_row(self, rows: np.ndarray, words: pa.Array) -> pa.Array:
        offsets = np.append(0, np.bincount(rows, minlength=len(self.lines)).cumsum())
        return pc.binary_join(pa.ListArray.from_arrays(offsets.astype(np.int32), words), " ")

    def _one_per_row(self, rows: np.ndarray, parts: np.ndarray) -> pa.Array:
        return self.per_row(rows, self._parts.take(parts))


def parse(piece: Piece, path: str, file_format: str, columns: Sequence[Column]) -> Block:
    entries = Entries(piece, file_format)
    numbered = {
        c.source: int(c.source[1:]) for c in columns if re.fullmatch(r"f\d{1,18}", c.source)
    }
    arrays = {"label": entries.label, "qid": entries.qid}
    for name, found in zip(numbered, entries.by_key(list(numbered.values())), strict=True):
        cells = entries.joined(found)
        # In libsvm an index that is left out has the value 0.
        arrays[name] = (
            cells if file_format == "libffm" else pc.if_else(pc.equal(cells, ""), "0", cells)
        )
    for column in columns:
        if column.source == "features" and file_format == "libsvm":
            arrays["features"] = entries.per_row(entries.rows, entries.words)
        elif column.source not in arrays and not column.optional:
            raise UserError(
                f"{path} has no column {column.source!r}: {file_format} has label, qid, f0, f1, ..."
            )
    return Block(pa.table(arrays), entries.lines, entries.rejects)
