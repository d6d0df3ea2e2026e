"""Infers the fields of libsvm and libffm files."""

from collections.abc import Sequence
from functools import partial

from pipeline.config import DataConfig, limits
from pipeline.errors import UserError
from pipeline.features.kind import FieldKind
from pipeline.features.multi import Multi
from pipeline.features.numeric import Numeric
from pipeline.reading.block import Column
from pipeline.reading.formats import format_of
from pipeline.reading.sources import pieces_of, whole_file
from pipeline.reading.sparse_text import Words
from pipeline.runtime.threads import prefetch_map

DENSE_INDICES = 256  # with more indices, a field for each would cost too many slots per row
BAG = {"type": "multi", "separator": " ", "weighted": True, "pooling": "sum"}


def sparse_fields(paths: Sequence[str], data: DataConfig) -> dict[str, FieldKind]:
    """Return a field per libffm field or libsvm index, or one bag for many libsvm indices."""
    bag = Multi.model_validate(BAG)
    keys: set[int] = set()
    file_format = format_of(paths[0], data.format)
    chunks = (whole_file(path, data, [Column("_label", "label", "label")]) for path in paths)
    for chunk in filter(None, chunks):
        tokenize = partial(Words, file_format=file_format, labelled=chunk.labelled)
        for numbers in map(Words.numbers_in_use, prefetch_map(tokenize, pieces_of(chunk))):
            keys.update(numbers)
            if file_format == "libsvm" and len(keys) > DENSE_INDICES:
                return {"features": bag}
            if len(keys) > limits.FIELDS:
                raise UserError(f"{chunk.path} has more than the limit of {limits.FIELDS} fields")
    if not keys:
        raise UserError(f"{paths[0]} has no rows in the {file_format} format")
    field = bag if file_format == "libffm" else Numeric(type="numeric")
    return {f"f{key}": field for key in sorted(keys)}
