"""The base class and the validation helpers that all config sections share."""

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from pipeline.errors import suggest


class Section(BaseModel):
    """An immutable, strictly typed config section that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Give a pickled section the defaults of keys that were added since."""
        fields = type(self).model_fields
        defaults = {name: field.get_default() for name, field in fields.items()}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(key, cls.model_fields)}")
        return given


def require(condition: object, message: str) -> None:
    """Raise `ValueError(message)`, which pydantic reports, unless `condition` is true."""
    if not condition:
        raise ValueError(message)


def _expand(path: str) -> str:
    """Expand `~`, `${NAME}` and `${NAME:-default}` in a path."""

    def value(match: re.Match[str]) -> str:
        text = os.environ.get(match[1]) or match[2]
        require(text is not None, f"the environment variable {match[1]} is not set")
        return text

    return os.path.expanduser(re.sub(r"\$\{(\w+)(?::-([^}]*))?\}", value, path))


Location = Annotated[str, Field(min_length=1), AfterValidator(_expand)]
