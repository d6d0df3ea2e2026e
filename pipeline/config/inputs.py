"""What a request to an export holds: fields, the columns of times, and the keys of tables."""

import keyword
import re
from collections.abc import Mapping
from typing import Any

from pipeline.config import registry
from pipeline.config.section import require

# TensorFlow passes a signature's inputs as keyword arguments.
FIELD_NAME = re.compile(rf"(?!(self|{'|'.join(keyword.kwlist)})$)[A-Za-z][A-Za-z0-9_]*")


def field_name_for(column: str) -> str:
    """A name that a SavedModel accepts for an input."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", column).strip("_")
    return name if FIELD_NAME.fullmatch(name) else f"f_{name}".rstrip("_")


class Inputs:
    """`kinds` says how each input is read, and `of` which input each field comes from.

    Args:
        fields: each field's `FieldKind`.
        keys: the key column of each table that is joined.
    """

    def __init__(self, fields: Mapping[str, Any], keys: Mapping[str, str]) -> None:
        self.kinds: dict[str, Any] = {}
        self.of: dict[str, str] = {}
        for name, kind in fields.items():
            if kind.table not in keys and not kind.parts:
                self._add(name, kind.input_name(name), kind)
        for name, kind in fields.items():
            if key := keys.get(kind.table):
                self._add(name, self.holding(key), _text(key, kind.side))

    def _add(self, field: str, name: str, kind: Any) -> None:
        known = self.kinds.setdefault(
            name, kind.model_copy(update={"column": kind.column or field})
        )
        require(
            _reading(name, known) == _reading(field, kind),
            f"fields: {field!r} needs an input named {name!r}, which another field reads in "
            "another way. Rename that field, or give the fields of one column the same format",
        )
        self.of[field] = name

    def holding(self, column: str) -> str:
        """The input that has that column as text, or else a name for one."""
        wanted = _reading(column, _text(column))
        names = (name for name, kind in self.kinds.items() if _reading(name, kind) == wanted)
        return next(names, field_name_for(column))

    def side(self, side: str) -> dict[str, Any]:
        return {name: kind for name, kind in self.kinds.items() if kind.side == side}


def _text(column: str, side: str = "context") -> Any:
    return registry.field_kind("categorical")(type="categorical", column=column, side=side)


def _reading(name: str, kind: Any) -> tuple[Any, ...]:
    column = kind.column_to_read(name)
    return column.source.casefold(), column.kind, column.form
