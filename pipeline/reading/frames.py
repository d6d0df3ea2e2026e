"""Convert pandas DataFrames to Arrow tables, and save them as Parquet."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.errors import UserError
from pipeline.runtime import files


def as_array(column: pd.Series) -> pa.Array:
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # mixed types, or integers beyond 64 bits
        return pa.array(column.astype("string"), from_pandas=True)


def as_table(frame: pd.DataFrame) -> pa.Table:
    names = list(map(str, frame.columns))
    if len(set(names)) < len(names):
        raise UserError(f"there are several columns named {max(names, key=names.count)!r}")
    return pa.table([as_array(column) for _, column in frame.items()], names)


def save(table: pa.Table, path: str) -> str:
    with files.writing(path) as stream:
        pq.write_table(table, stream, compression="lz4")
    return path
