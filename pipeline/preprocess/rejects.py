"""Lists the rows that cannot be read, and checks that dropping them is safe."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from pipeline.config import DataConfig
from pipeline.errors import UserError
from pipeline.reading import Block
from pipeline.reading.cells import as_labels, normalize_text
from pipeline.reading.dictionaries import distinct_of, plain
from pipeline.runtime import files

MAX_SPELLINGS = 20  # label spellings kept per block, which keeps the Beam element small
MAX_EXAMPLES = 3  # bad rows quoted in an error message
# A malformed line may have another column in the label's position. Its label is trusted only if
# nearly all such lines have a valid class there.
MIN_VALID_LABEL_SHARE = 0.9
CHANCE_DEVIATIONS = 3  # Poisson standard deviations by which a class's bad rows may exceed chance


@dataclass
class RowCounts:
    """Counts of one block's good and bad rows. Class 1 is a positive label, and 0 any other."""

    source: str
    rows: int
    rejected: int
    rejected_lines: int
    examples: list[str]
    by_class: np.ndarray = field(default_factory=lambda: np.zeros((2, 2), int))  # kept, rejected
    negatives: Counter[str] = field(default_factory=Counter)  # spellings of negative labels
    invalid_labels: Counter[str] = field(default_factory=Counter)  # labels of neither class


def count_rows(
    block: Block, source: str, data: DataConfig, listing: str | None = None
) -> RowCounts:
    """Count a block's rows, and write its bad rows to the file `listing`, if given."""
    rejects = sorted(block.rejects.items())
    if rejects and listing:
        entries = ({"file": source, "line": line, "reason": reason} for line, reason in rejects)
        files.write_bytes(listing, "".join(json.dumps(entry) + "\n" for entry in entries).encode())
    examples = [f"{source}, line {line}: {reason}" for line, reason in rejects[:MAX_EXAMPLES]]
    lines = sum(block.spans.get(line, 1) for line in block.rejects)
    counts = RowCounts(source, len(block), len(rejects), lines, examples)
    if "_label" not in block.table.column_names:
        return counts
    labels, bad = plain(block.table["_label"]).to_numpy(), ~block.good
    low, high = data.label_range or (-np.inf, np.inf)
    in_range = (labels >= low) & (labels <= high)
    counts.by_class += np.bincount((2 * bad + (labels > 0))[in_range], minlength=4).reshape(2, 2)
    if "_class" in block.table.column_names:
        lost = as_labels(pa.array(block.lost_labels, pa.string()), data)
        if len(lost) and np.isin(lost, (-1, 0, 1)).mean() > MIN_VALID_LABEL_SHARE:
            counts.by_class[1] += np.bincount(lost > 0, minlength=2)
        counts.negatives = _spellings(block.table["_class"], in_range & (labels <= 0) & ~bad)
        counts.invalid_labels = _spellings(block.table["_class"], np.isnan(labels))
        del counts.invalid_labels[""]
    return counts


def _spellings(cells: pa.ChunkedArray, chosen: np.ndarray) -> Counter[str]:
    """Count the most frequent spellings among the `chosen` cells."""
    values, indices = distinct_of(cells)
    counts, spellings = np.bincount(indices[chosen]), Counter[str]()
    commonest = np.argsort(-counts)[:MAX_SPELLINGS]
    for text, count in zip(normalize_text(values.take(commonest)), counts[commonest], strict=True):
        spellings[text.as_py()] += int(count)
    return +spellings  # drops zero counts


def check(blocks: Sequence[RowCounts], name: str, data: DataConfig) -> None:
    """Fail if bad rows are too many, or would bias the labels. `name` is the files' config key."""
    rejected = sum(counts.rejected for counts in blocks)
    lines = sum(counts.rejected_lines for counts in blocks)
    read = sum(counts.rows for counts in blocks) + lines - rejected
    examples = [example for counts in blocks for example in counts.examples][:MAX_EXAMPLES]
    limit = f"data.max_bad_share ({data.max_bad_share:.1%}). The first:\n  " + "\n  ".join(examples)
    if lines > data.max_bad_share * read:
        unit = "rows" if lines == rejected else "lines"
        raise UserError(
            f"{lines:,} of {read:,} {unit} of {name} cannot be read, which is more than {limit}"
        )
    kept, lost = sum((counts.by_class for counts in blocks), np.zeros((2, 2), int))
    # An invalid label that occurs repeatedly may be another spelling of the rare class.
    invalid_labels = sum((counts.invalid_labels for counts in blocks), Counter())
    lost[kept.argmin()] += sum(count for count in invalid_labels.values() if count > 1)
    totals = kept + lost
    expected_counts = lost.sum() * totals / max(totals.sum(), 1)
    for kind, count, total, expected in zip(
        ("negative", "positive"), lost, totals, expected_counts, strict=True
    ):
        by_chance = expected + CHANCE_DEVIATIONS * expected**0.5 + 1
        if count > max(data.max_bad_share * total, by_chance):
            raise UserError(
                f"the bad rows of {name} fall on one class, and would bias every score: {count:,} "
                f"of {total:,} {kind} rows cannot be read, which is more than {limit}"
            )
    _check_negatives(blocks, data)


def _check_negatives(blocks: Sequence[RowCounts], data: DataConfig) -> None:
    """Fail if negative labels have several spellings, since one may mean "unknown" instead."""
    if data.negative:
        return
    by_file: dict[str, Counter[str]] = {}
    for counts in blocks:
        source = "the data" if data.positive else counts.source
        by_file.setdefault(source, Counter()).update(counts.negatives)
    for source, spellings in by_file.items():
        found = [text for text, _ in spellings.most_common()]
        if len(found) > 1 and (data.positive or "-1" in found):
            raise UserError(
                f"{data.label!r} has over two values in {source}: those that are not positive are "
                f"{', '.join(map(repr, found[:5]))}. List the negative values, as in "
                f"`data.negative: {json.dumps(found[:2])}`; any other value then makes a bad row"
            )
