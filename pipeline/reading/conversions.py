"""Convert Arrow arrays of any type to text or to numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DECIMAL = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
NUMBER = rf"^(?:{DECIMAL}|[-+]?inf(?:inity)?)$"
NO_NUMBER = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "\\n"])


def as_text(cells: pa.Array, separator: str | None = None) -> pa.Array:
    """Format cells as in a CSV file. Lists are joined by `separator`, and null becomes ""."""
    if separator and pa.types.is_nested(cells.type):
        is_list = hasattr(cells.type, "value_type")
        lists = cells.cast(pa.list_(cells.type.value_type)) if is_list else cells
        lengths = pc.list_value_length(lists).fill_null(0)
        offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
        return pc.binary_join(
            pa.ListArray.from_arrays(offsets, as_text(lists.flatten())), separator
        )
    if pa.types.is_decimal(cells.type):  # Arrow would format 0 as 0E-9
        text = cells.cast(pa.string()).fill_null("")
        scientific = pc.match_substring(text, "E")
        fixed_point = pa.array(
            [f"{number:f}" for number in cells.filter(scientific).to_pylist()], pa.string()
        )
        return pc.replace_substring_regex(
            pc.replace_with_mask(text, scientific, fixed_point), r"\.0+$", ""
        )
    if pa.types.is_floating(cells.type):
        # pandas stores ids as floats if any is missing, and Arrow would write big ones as 1e+10.
        is_integer = pc.and_(pc.equal(cells, pc.floor(cells)), pc.less(pc.abs(cells), 2.0**63))
        digits = pc.if_else(is_integer, cells, 0).cast(pa.int64(), safe=False).cast(pa.string())
        cells = pc.if_else(
            is_integer, digits, pc.if_else(pc.is_nan(cells), "", cells.cast(pa.string()))
        )
    return cells.cast(pa.string()).fill_null("")


def as_numbers(cells: pa.Array, decimal: str = ".") -> tuple[np.ndarray, np.ndarray]:
    """Return cells as float64, with NaN for missing, and a mask of the unparsable ones."""
    unreadable = np.zeros(len(cells), bool)
    if pa.types.is_temporal(cells.type):
        raise pa.ArrowInvalid("a date is not a number. Make the field categorical")
    if pa.types.is_string(cells.type):
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
    if decimal == "," and pa.types.is_string(cells.type):
        # With decimal commas, a point is a thousands separator or a typo. Reject it, do not guess.
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    try:
        numbers = cells.cast(pa.float64(), safe=False)
    except pa.ArrowInvalid:
        text = pc.utf8_lower(pc.utf8_trim_whitespace(as_text(cells)))
        for words, digit in ((["true", "yes"], "1"), (["false", "no"], "0")):
            text = pc.if_else(pc.is_in(text, pa.array(words)), digit, text)
        readable = pc.match_substring_regex(text, NUMBER)
        unreadable = ~np.asarray(pc.or_(readable, pc.is_in(text, NO_NUMBER)))
        numbers = pc.if_else(readable, text, None).cast(pa.float64())
    return numbers.to_numpy(zero_copy_only=False), unreadable
