"""Cells of any type as text, and as numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DECIMAL = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
NUMBER = rf"^(?:{DECIMAL}|[-+]?inf(?:inity)?)$"
NO_NUMBER = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "\\n"])


def as_text(cells: pa.Array, separator: str | None = None) -> pa.Array:
    """Cells as a CSV file would spell them; a list is joined by `separator`. Missing is ""."""
    if separator and pa.types.is_nested(cells.type):
        is_list = hasattr(cells.type, "value_type")
        lists = cells.cast(pa.list_(cells.type.value_type)) if is_list else cells
        lengths = pc.list_value_length(lists).fill_null(0)
        offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
        return pc.binary_join(
            pa.ListArray.from_arrays(offsets, as_text(lists.flatten())), separator
        )
    if pa.types.is_decimal(cells.type):  # Arrow would spell 0 as 0E-9
        text = cells.cast(pa.string()).fill_null("")
        odd = pc.match_substring(text, "E")
        spelt = pa.array([f"{number:f}" for number in cells.filter(odd).to_pylist()], pa.string())
        return pc.replace_substring_regex(pc.replace_with_mask(text, odd, spelt), r"\.0+$", "")
    if pa.types.is_floating(cells.type):
        # Ids become floats when pandas meets a gap, and Arrow would spell big ones as 1e+10.
        whole = pc.and_(pc.equal(cells, pc.floor(cells)), pc.less(pc.abs(cells), 2.0**63))
        digits = pc.if_else(whole, cells, 0).cast(pa.int64(), safe=False).cast(pa.string())
        cells = pc.if_else(whole, digits, pc.if_else(pc.is_nan(cells), "", cells.cast(pa.string())))
    return cells.cast(pa.string()).fill_null("")


def as_numbers(cells: pa.Array, decimal: str = ".") -> tuple[np.ndarray, np.ndarray]:
    """Cells as float64 with NaN for missing, and which ones are text that is no number."""
    unreadable = np.zeros(len(cells), bool)
    if pa.types.is_temporal(cells.type):
        raise pa.ArrowInvalid("a date is no number. Make the field categorical")
    if pa.types.is_string(cells.type):
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
    if decimal == "," and pa.types.is_string(cells.type):
        # Beside decimal commas a point groups thousands, or is a slip: neither is guessed at.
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
