"""The same rows, in the forms that the peers read."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from benchmarks.click_log import COUNTS, NAMES
from pipeline.features.records import SPLITS, Records, concatenate


def from_records(records: Records, folder: Path) -> None:
    """Our own ids, as libsvm and libffm text and as arrays."""
    folder.mkdir(parents=True, exist_ok=True)
    fields = records.schema.fields
    arrays = {
        "sizes": np.array([f.table_rows for f in fields]),
        "offsets": np.array([f.offset for f in fields]),
    }
    for split in SPLITS:
        rows = concatenate(list(records.stream(split)))
        arrays |= {f"{split}_{name}": part for name, part in rows.items()}
        columns = [pc.dictionary_encode(column) for column in rows["ids"].T]
        for kind in ("fm", "ffm"):
            lines = _lines(
                pa.array(rows["label"]), [(c.dictionary, c.indices) for c in columns], kind
            )
            (folder / f"{split}.{kind}").write_bytes(lines)
    np.savez(folder / "rows.npz", allow_pickle=False, **arrays)


def convert(log: str, output: Path, kind: str, table_rows: int = 2**20) -> None:
    """A raw log to xLearn's text: vectorised, hashing only distinct values, on two threads."""
    types = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(NAMES[COUNTS:], pa.string()))
    reading = pyarrow.csv.ReadOptions(block_size=1 << 24), pyarrow.csv.ParseOptions(delimiter="\t")

    def encode(batch: pa.RecordBatch) -> pa.Buffer:
        columns = []
        for index, name in enumerate(NAMES):
            cells = batch[name]
            if index < COUNTS:
                cells = pc.floor(pc.multiply(pc.log2(pc.add(cells, 1)), 2)).fill_null(-1)
            coded = pc.dictionary_encode(cells)
            hashes = pd.util.hash_array(
                coded.dictionary.to_numpy(zero_copy_only=False), categorize=False
            )
            columns.append(
                (pa.array((hashes + np.uint64(index * 7919)) % table_rows), coded.indices)
            )
        return _lines(batch["click"], columns, kind)

    pending: deque[Future[pa.Buffer]] = deque()
    with output.open("wb") as file, ThreadPoolExecutor(2) as pool:
        for batch in pyarrow.csv.open_csv(log, *reading, types):
            pending.append(pool.submit(encode, batch))
            if len(pending) > 2:
                file.write(pending.popleft().result())
        file.writelines(future.result() for future in pending)


def _lines(labels: pa.Array, columns: Iterable[tuple[pa.Array, pa.Array]], kind: str) -> pa.Buffer:
    """Each column is its distinct ids, and which of them each row has."""
    words = [labels.cast(pa.int8()).cast(pa.string())]
    for field, (ids, places) in enumerate(columns):
        prefix = f" {field}:" if kind == "ffm" else " "
        words.append(
            pc.binary_join_element_wise(prefix, ids.cast(pa.string()), ":1", "").take(places)
        )
    lines = pc.binary_join_element_wise(*words, "\n", "")
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]
