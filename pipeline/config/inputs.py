"""The inputs of an exported model: fields, time columns, and the join keys of side tables."""

import keyword
import re
from collections.abc import Mapping
from typing import Any

from pipeline.config import registry
from pipeline.config.section import require

# TensorFlow passes a signature's inputs as keyword arguments.
FIELD_NAME = re.compile(rf"(?!(self|{'|'.join(keyword.kwlist)})$)[A-Za-z][A-Za-z0-9_]*")


def field_name_for(column: str) -> str:
    """Turn a column name into a valid SavedModel input name."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", column).strip("_")
    return name if FIELD_NAME.fullmatch(name) else f"f_{name}".rstrip("_")


class Inputs:
    """Maps a model's fields to the request inputs that they are computed from.

    Args:
        fields: each field's `FieldKind`.
        keys: the join key of each side table that the model joins.

    Attributes:
        kinds: for each input, the `FieldKind` that reads it.
        of: for each field, the name of its input.
    """

    def __init__(self, fields: Mapping[str, Any], keys: Mapping[str, str]) -> None:
        self.kinds: dict[str, Any] = {}
        self.of: dict[str, str] = {}
        for name, kind in fields.items():
            if kind.table not in keys and not kind.parts:
                self._add(name, kind.input_name(name), kind)
        for name, kind in fields.items():
            if key := keys.get(kind.table):
                self._add(name, self.input_for_column(key), _text_field(key, kind.side))

    def _add(self, field: str, name: str, kind: Any) -> None:
        known = self.kinds.setdefault(
            name, kind.model_copy(update={"column": kind.column or field})
        )
        require(
            _read_key(name, known) == _read_key(field, kind),
            f"fields: {field!r} needs an input named {name!r}, which another field reads in "
            "another way. Rename that field, or give the fields of one column the same format",
        )
        self.of[field] = name

    def input_for_column(self, column: str) -> str:
        """Return the input that carries `column` as text, or a new input name if none does."""
        wanted = _read_key(column, _text_field(column))
        names = (name for name, kind in self.kinds.items() if _read_key(name, kind) == wanted)
        return next(names, field_name_for(column))

    def side(self, side: str) -> dict[str, Any]:
        """Return the inputs on the `context` or the `item` side."""
        return {name: kind for name, kind in self.kinds.items() if kind.side == side}


def _text_field(column: str, side: str = "context") -> Any:
    return registry.field_kind("categorical")(type="categorical", column=column, side=side)


def _read_key(name: str, kind: Any) -> tuple[Any, ...]:
    """Return a key that is equal for fields that read the same column in the same way."""
    column = kind.column_to_read(name)
    return column.source.casefold(), column.kind, column.form
