"""Listing the rows that cannot be read, and judging whether the others can do without them."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from pipeline.config import DataConfig
from pipeline.errors import UserError
from pipeline.reading import Block
from pipeline.reading.cells import as_labels, plain_spelling
from pipeline.reading.dictionaries import distinct_of, plain
from pipeline.runtime import files

SPELLINGS = 20


@dataclass
class RowCounts:
    """Of one block. A class is 1 if the label is positive, and otherwise 0."""

    source: str
    rows: int
    rejected: int
    rejected_lines: int
    examples: list[str]
    by_class: np.ndarray = field(default_factory=lambda: np.zeros((2, 2), int))  # kept, rejected
    negatives: Counter[str] = field(default_factory=Counter)  # how the label is spelt there
    strange: Counter[str] = field(default_factory=Counter)  # labels that are of no class


def count_rows(
    block: Block, source: str, data: DataConfig, listing: str | None = None
) -> RowCounts:
    """Also lists the block's bad rows, in the file `listing`."""
    rejects = sorted(block.rejects.items())
    if rejects and listing:
        entries = ({"file": source, "line": line, "reason": reason} for line, reason in rejects)
        files.write_bytes(listing, "".join(json.dumps(entry) + "\n" for entry in entries).encode())
    examples = [f"{source}, line {line}: {reason}" for line, reason in rejects[:3]]
    lines = sum(block.spans.get(line, 1) for line in block.rejects)
    account = RowCounts(source, len(block), len(rejects), lines, examples)
    if "_label" not in block.table.column_names:
        return account
    labels, bad = plain(block.table["_label"]).to_numpy(), ~block.good
    low, high = data.label_range or (-np.inf, np.inf)
    known = (labels >= low) & (labels <= high)
    account.by_class += np.bincount((2 * bad + (labels > 0))[known], minlength=4).reshape(2, 2)
    if "_class" in block.table.column_names:
        lost = as_labels(pa.array(block.lost_labels, pa.string()), data)
        if len(lost) and np.isin(lost, (-1, 0, 1)).mean() > 0.9:  # or else they are other cells
            account.by_class[1] += np.bincount(lost > 0, minlength=2)
        account.negatives = _spellings(block.table["_class"], known & (labels <= 0) & ~bad)
        account.strange = _spellings(block.table["_class"], np.isnan(labels))
        del account.strange[""]
    return account


def _spellings(cells: pa.ChunkedArray, chosen: np.ndarray) -> Counter[str]:
    values, indices = distinct_of(cells)
    counts, spellings = np.bincount(indices[chosen]), Counter[str]()
    commonest = np.argsort(-counts)[:SPELLINGS]
    for text, count in zip(plain_spelling(values.take(commonest)), counts[commonest], strict=True):
        spellings[text.as_py()] += int(count)
    return +spellings


def check(accounts: Sequence[RowCounts], name: str, data: DataConfig) -> None:
    """`name` is the config's key for these files."""
    rejected, lines = (sum(a.rejected for a in accounts), sum(a.rejected_lines for a in accounts))
    read = sum(account.rows for account in accounts) + lines - rejected
    examples = [example for account in accounts for example in account.examples][:3]
    limit = f"data.max_bad_share ({data.max_bad_share:.1%}). The first:\n  " + "\n  ".join(examples)
    if lines > data.max_bad_share * read:
        unit = "rows" if lines == rejected else "lines"
        raise UserError(
            f"{lines:,} of {read:,} {unit} of {name} cannot be read, which is more than {limit}"
        )
    kept, lost = sum((account.by_class for account in accounts), np.zeros((2, 2), int))
    # A word that keeps coming back in place of a label may be another spelling of the rare class.
    strange = sum((account.strange for account in accounts), Counter())
    lost[kept.argmin()] += sum(count for count in strange.values() if count > 1)
    totals = kept + lost
    by_chance = lost.sum() * totals / max(totals.sum(), 1)
    for kind, count, total, usual in zip(
        ("negative", "positive"), lost, totals, by_chance, strict=True
    ):
        if count > max(data.max_bad_share * total, usual + 3 * usual**0.5 + 1):
            raise UserError(
                f"the bad rows of {name} fall on one class, and would bias every score: {count:,} "
                f"of {total:,} {kind} rows cannot be read, which is more than {limit}"
            )
    _check_negatives(accounts, data)


def _check_negatives(accounts: Sequence[RowCounts], data: DataConfig) -> None:
    """Two spellings of "no" in one file may be a class and "unknown"."""
    by_file: dict[str, Counter[str]] = {}
    for account in () if data.negative else accounts:
        by_file.setdefault("the data" if data.positive else account.source, Counter()).update(
            account.negatives
        )
    for source, spellings in by_file.items():
        found = [text for text, _ in spellings.most_common()]
        if len(found) > 1 and (data.positive or "-1" in found):
            raise UserError(
                f"{data.label!r} has over two values in {source}: those that are not positive are "
                f"{', '.join(map(repr, found[:5]))}. Name the ones that mean no, as in "
                f"`data.negative: {json.dumps(found[:2])}`; a row with any other is then a bad row"
            )
