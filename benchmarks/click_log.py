"""A synthetic click log in the shape of Criteo's: 13 counts and 26 tokens of skewed popularity.

Labels come from a hidden FM in which only some pairs of fields interact.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.harness import FOLDER
from pipeline.config import Config
from pipeline.config.loading import changed, validate
from pipeline.runtime import files

COUNTS, TOKENS = 13, 26
VOCABULARIES = np.geomspace(4, 1e7, TOKENS).astype(int)
KNOWN_VALUES, RANK, PAIRS, ROWS_AT_ONCE = 2048, 3, 60, 250_000
NAMES = [f"i{index}" for index in range(COUNTS)] + [f"c{index}" for index in range(TOKENS)]


def _rows(count: int, random: np.random.Generator) -> pa.Table:
    world = np.random.default_rng(7)
    weights = world.normal(0, 0.13, (len(NAMES), KNOWN_VALUES))
    vectors = world.normal(0, 0.3, (len(NAMES), KNOWN_VALUES, RANK)).astype(np.float32)
    columns, values, logits = {}, [], np.full(count, -1.3)
    for index, name in enumerate(NAMES):
        missing = random.random(count) < (0, 0.02, 0, 0.3)[index % 4]
        if index < COUNTS:
            cells = random.lognormal(1 + index % 5, 1.3, count).astype(np.int64)
            value, columns[name] = np.log2(1 + cells).astype(int), pa.array(cells, mask=missing)
        else:
            value = (random.zipf(1.2, count) - 1) % VOCABULARIES[index - COUNTS]
            distinct, places = np.unique(value, return_inverse=True)
            tokens = pa.array(
                [f"{(rank + index) * 2246822519 % 2**32:08x}" for rank in distinct.tolist()]
            )
            columns[name] = tokens.take(pa.array(places, mask=missing))
        values.append(np.where(missing, -1, value % KNOWN_VALUES))
        logits += weights[index, values[-1]]
    for _ in range(PAIRS):
        one, other = world.choice(len(NAMES), 2, replace=False)
        logits += world.normal() * (vectors[one, values[one]] * vectors[other, values[other]]).sum(
            1
        )
    return pa.table({"click": (random.logistic(size=count) < logits).astype(np.int8)} | columns)


def log_file(rows: int, seed: int = 0) -> Path:
    path, random = FOLDER / f"clicks-{rows}-{seed}.tsv", np.random.default_rng(seed)
    if not path.exists():
        with files.writing(str(path)) as stream:
            stream.write("\t".join(["click", *NAMES]).encode() + b"\n")
            options = pyarrow.csv.WriteOptions(
                include_header=False, delimiter="\t", quoting_style="none"
            )
            for start in range(0, rows, ROWS_AT_ONCE):
                pyarrow.csv.write_csv(
                    _rows(min(ROWS_AT_ONCE, rows - start), random), stream, options
                )
    return path


def click_config(rows: int, table_rows: int | None = 2**20, **changes: Any) -> Config:
    """Trains on all `rows`, with 100,000 more each for validation and test.

    `table_rows` are shared among the fields; None leaves the sizes to the pipeline.
    """
    fields: dict[str, Any] = {
        name: {"type": "numeric" if name[0] == "i" else "categorical"} for name in NAMES
    }
    if table_rows:
        shares = np.minimum(32 * VOCABULARIES, 200_000)
        for name, share in zip(NAMES[COUNTS:], shares / shares.sum(), strict=True):
            fields[name]["buckets"] = int(share * (table_rows - 600))
    held = min(rows // 10, 100_000)
    data = {"train": log_file(rows), "validation": log_file(held, 1), "test": log_file(held, 2)}
    settings = {
        "name": "run",
        "workdir": str(FOLDER / f"work-{rows}-{table_rows}"),
        "data": {split: str(path) for split, path in data.items()} | {"label": "click"},
        "fields": fields,
    }
    return changed(
        validate(settings, "benchmark"),
        {key.replace("__", "."): value for key, value in changes.items()},
    )
