"""Parse libsvm (`label qid:N index:value ...`) and libffm (`label field:index:value ...`).

Their columns are `label`, `qid`, and `fN` for libsvm's index N or libffm's field N. In libsvm
`features` is the whole list of `index:value`. A first word `label:weight` gives `weight`.
"""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import UserError
from pipeline.reading.block import FILE_WEIGHT, Block, Column
from pipeline.reading.conversions import DECIMAL
from pipeline.reading.dictionaries import distinct_of
from pipeline.reading.entries import Entries
from pipeline.reading.framing import NOT_UTF8, Piece

ENTRY = {"libsvm": rf"\d{{1,18}}:{DECIMAL}", "libffm": rf"\d{{1,4}}:[^\s:]+:{DECIMAL}"}
SHAPE = {"libsvm": "index:value", "libffm": "field:index:value"}
LABEL, QUERY, MALFORMED = -1, -2, -3  # special keys, for tokens that are not features
WEIGHTED_LABEL = rf"{DECIMAL}:{DECIMAL}"
PROBE_LINES = 2000  # bounds the time spent detecting labels and weights in Python


def first_words(start: bytes) -> list[list[str]]:
    """Split the first lines of a file into tokens, skipping comments and blank lines."""
    lines = start.decode(errors="replace").splitlines()[:PROBE_LINES]
    return [words for line in lines if (words := line.partition("#")[0].split())]


def has_labels(start: bytes, path: str, columns: Sequence[Column], weighted: bool) -> bool:
    """Detect whether libsvm lines start with a label.

    A first token such as `1:2` may be `label:weight` or `index:value`. `weighted` says whether the
    training rows had weights.
    """
    lines = [[word.partition(":")[0] for word in words] for words in first_words(start)]
    firsts = {keys[0] for keys in lines} - {"qid"}
    if not firsts or any(":" not in words[0] for words in first_words(start)):
        return bool(firsts)
    # An index is an integer, appears once in its line, and never comes before `qid`.
    if any(not keys[0].isdecimal() or {keys[0], "qid"} & set(keys[1:]) for keys in lines):
        return True
    sources = {column.source for column in columns}
    if "label" in sources:
        # Indices ascend, so a first number above the second must be a label.
        descending = (len(k) > 1 and k[1].isdecimal() and int(k[0]) > int(k[1]) for k in lines)
        return firsts == {"0", "1"} or any(descending)
    no_feature = "features" not in sources and not {f"f{key}" for key in firsts} <= sources
    looks_binary = firsts <= {"0", "1"} and (len(firsts) == 2 or no_feature)
    if looks_binary or (weighted and len(firsts) > 1):
        raise UserError(
            f"{path} starts with {first_words(start)[0][0]}, which may be `label:weight` or "
            "`index:value`. Start each line with a plain label: any number will do"
        )
    return False


class Words:
    """The tokenized lines of a piece. Each distinct token has a key and a value."""

    def __init__(self, piece: Piece, file_format: str, labelled: bool) -> None:
        not_utf8 = piece.not_utf8()
        self.entries = Entries.of(piece, ~not_utf8)
        self.weights = self._take_weights() if labelled else None
        entries = self.entries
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

    def _take_weights(self) -> pa.Array | None:
        """Strip the weights from `label:weight` tokens, and return them by row, or None."""
        texts, indices, rows, count = self.entries
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        words, word_indices = distinct_of(texts.take(indices[firsts]))
        weighted = np.asarray(pc.match_substring_regex(words, f"^{WEIGHTED_LABEL}$"))
        if not weighted.any():
            return None
        halves = pc.extract_regex(pc.if_else(weighted, words, None), "(?P<label>.*):(?P<weight>.*)")
        labels, weights = halves.flatten()
        indices = indices.copy()
        indices[firsts] = len(texts) + word_indices
        by_row = np.full(count, -1)
        by_row[rows[firsts]] = word_indices
        texts = pa.concat_arrays([texts, pc.coalesce(labels, words)])
        self.entries = Entries(texts, indices, rows, count)
        return weights.take(pa.array(by_row, mask=by_row < 0))

    def numbers_in_use(self) -> list[int]:
        """Return the libsvm indices or libffm fields that occur in valid lines."""
        used = np.zeros(len(self.keys), bool)
        used[self.entries.indices[self.good[self.entries.rows]]] = True
        return np.unique(self.keys[used & (self.keys >= 0)]).tolist()


def parse(
    piece: Piece, path: str, file_format: str, labelled: bool, columns: Sequence[Column]
) -> Block:
    words = Words(piece, file_format, labelled)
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
    weights = pa.nulls(len(piece.lines), pa.string()) if words.weights is None else words.weights
    for column in columns:
        if column.source == "features" and file_format == "libsvm":
            entries = words.entries
            arrays["features"] = entries.joined(entries.texts, (words.keys >= 0)[entries.indices])
        elif column.source in ("weight", FILE_WEIGHT):
            arrays[column.source] = weights.fill_null("1")
        elif column.source not in arrays and not column.optional:
            raise UserError(
                f"{path} has no column {column.source!r}: {file_format} has label, qid, f0, f1, ..."
            )
    block = Block(pa.table(arrays), piece.lines, words.rejects)
    if words.rejects:
        block.lost_labels = arrays["label"].filter(~block.good).to_pylist()
    names = {column.name for column in columns}
    if "_label" in names and "_weight" not in names:
        reason = "this line has a weight, but the first lines do not. Set `data.weight: weight`"
        block.reject(np.asarray(weights.is_valid()), lambda _: reason)
    return block.only(words.good)
