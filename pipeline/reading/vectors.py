"""Parse dense vectors from list columns or from text such as `[0.1, 0.2]`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.reading.conversions import as_numbers, as_text


def as_lists(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's length and all values, flattened. Non-numeric values become NaN."""
    if not pa.types.is_nested(cells.type):
        text = pc.ascii_trim(as_text(cells), "[](){} \t\r\n")
        for separator in ",;|":
            text = pc.replace_substring(text, separator, " ")
        cells = pc.ascii_split_whitespace(pc.if_else(pc.equal(text, ""), None, text))
    lengths, items = pc.list_value_length(cells).fill_null(0).to_numpy(), cells.flatten()
    numbers = items.to_numpy(False) if pa.types.is_floating(items.type) else as_numbers(items)[0]
    with np.errstate(over="ignore"):
        return lengths, numbers.astype(np.float32, copy=False)


def most_common_length(cells: pa.Array) -> int:
    """Return the most common vector length, or 0 if all vectors are missing."""
    lengths = as_lists(cells)[0]
    return int(np.bincount(lengths[lengths > 0], minlength=1).argmax())


def as_vectors(cells: pa.Array, length: int) -> tuple[pa.Array, np.ndarray]:
    """Return fixed-length vectors, all NaN where missing, and a mask of the invalid cells."""
    lengths, numbers = as_lists(cells)
    right_length = lengths == length
    if right_length.all():
        matrix = numbers.reshape(-1, length)
    else:
        matrix = np.full((len(cells), length), np.nan, np.float32)
        matrix[right_length] = numbers[right_length.repeat(lengths)].reshape(-1, length)
    finite, missing = np.isfinite(matrix).all(axis=1), np.isnan(matrix).all(axis=1)
    bad = ~(finite | (missing & (right_length | (lengths == 0))))
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), length), bad


def as_matrix(vectors: pa.Array) -> np.ndarray:
    return vectors.flatten().to_numpy().reshape(len(vectors), vectors.type.list_size)
