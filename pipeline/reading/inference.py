"""Working out the fields from the data."""

from collections.abc import Sequence

from pipeline.config import limits
from pipeline.errors import UserError
from pipeline.features.kind import FieldKind
from pipeline.features.multi import Multi
from pipeline.features.numeric import Numeric
from pipeline.reading.sources import Chunk, pieces_of
from pipeline.reading.sparse_text import Words
from pipeline.runtime.threads import ahead

DENSE_INDICES = 256


def sparse_fields(paths: Sequence[str], file_format: str) -> dict[str, FieldKind]:
    """A field for each libffm field or libsvm index; one bag for libsvm with many indices."""
    bag = Multi(type="multi", separator=" ", weighted=True, pooling="sum")
    keys: set[int] = set()
    for path in paths:
        pieces = pieces_of(Chunk(path, file_format))
        for numbers in ahead(lambda piece: Words(piece, file_format).numbers_in_use(), pieces):
            keys.update(numbers)
            if file_format == "libsvm" and len(keys) > DENSE_INDICES:
                return {"features": bag}
            if len(keys) > limits.FIELDS:
                raise UserError(f"{path} has more than the limit of {limits.FIELDS} fields")
    if not keys:
        raise UserError(f"{paths[0]} has no rows in the {file_format} format")
    field = bag if file_format == "libffm" else Numeric(type="numeric")
    return {f"f{key}": field for key in sorted(keys)}
