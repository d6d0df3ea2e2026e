"""Convert an estimator's X to an Arrow table, and infer its fields."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from pipeline.config.inputs import field_name_for
from pipeline.errors import UserError, suggest
from pipeline.features.sparse_fields import BAG, DENSE_INDICES
from pipeline.reading import frames
from pipeline.reading.sample import sample_files
from pipeline.workflows.init import infer_columns, named_fields
from pipeline.workflows.type_inference import Guess


def as_table(rows: Any) -> pa.Table:
    """Convert X. As in libsvm files, a matrix gives `f0`, `f1`, ..., or if wide, `features`."""
    if isinstance(rows, pd.DataFrame):
        return frames.as_table(rows)
    if rows.shape[1] <= DENSE_INDICES:
        dense = rows.toarray() if scipy.sparse.issparse(rows) else rows
        return pa.table({f"f{index}": column for index, column in enumerate(dense.T.astype(float))})
    matrix = scipy.sparse.csr_array(rows, dtype=float)
    if np.isnan(matrix.data).any():
        raise UserError(
            f"a matrix of over {DENSE_INDICES} columns cannot hold NaN. Give a DataFrame"
        )
    parts = (pa.array(part).cast(pa.string()) for part in (matrix.indices, matrix.data))
    entries = pa.LargeListArray.from_arrays(matrix.indptr, pc.binary_join_element_wise(*parts, ":"))
    return pa.table({"features": pc.binary_join(entries, " ")})


def fields_for(
    rows: Any, table: pa.Table, path: str, given: Mapping[str, Any], unused: Collection[str]
) -> dict[str, Any]:
    """Infer fields from the file at `path` as `xfm init` does, except those that are `given`."""
    names = [name for name in table.column_names if name not in unused]
    if isinstance(rows, pd.DataFrame):
        guesses = infer_columns(sample_files(path, None))[1]
        for name in (name for name in names if pa.types.is_dictionary(table[name].type)):
            guesses[name] = Guess("", {"type": "categorical"})
    else:
        guesses = dict.fromkeys(
            names, Guess("", BAG if "features" in names else {"type": "numeric"})
        )
    kinds = {
        str(name): {"type": kind} if isinstance(kind, str) else kind for name, kind in given.items()
    }
    for name, kind in kinds.items():
        if name in names:
            guesses[name] = Guess("", kind)
        elif not (kind and kind.keys() & {"column", "of"}):
            raise UserError(f"fields: X has no column {name!r}. {suggest(name, names)}")
    used = {c: g for c, g in guesses.items() if any(c == n or c.startswith(f"{n}.") for n in names)}
    if not any(guess.settings or guess.parts for guess in used.values()):
        used = dict.fromkeys(names, Guess("", {"type": "categorical"}))
    fields = {
        name: kind
        for name, (kind, _) in named_fields((None, *pair) for pair in used.items()).items()
    }
    return fields | {
        field_name_for(name): kind for name, kind in kinds.items() if name not in names
    }
