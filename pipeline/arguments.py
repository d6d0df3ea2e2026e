"""Validate and convert the arguments of the functions in `pipeline.api`."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any, ParamSpec, TypeVar, cast

from pydantic import BeforeValidator, ConfigDict, PlainValidator, TypeAdapter, ValidationError

from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.runs.configs import load_config
from pipeline.runtime.libraries import pd

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _as_text(given: Any) -> Any:
    return os.fspath(given) if isinstance(given, os.PathLike) else given


def as_frame(given: Any) -> "pd.DataFrame":
    """Convert any library's DataFrame, one or more dict records, or a dict of columns to pandas."""
    if isinstance(given, pd.DataFrame):
        return given
    if hasattr(given, "to_pandas"):
        return given.to_pandas()
    if isinstance(given, Mapping):
        is_columnar = given and all(map(pd.api.types.is_list_like, given.values()))
        return pd.DataFrame(given) if is_columnar else as_frame([given])
    if isinstance(given, list | tuple) and all(isinstance(row, Mapping) for row in given):
        return pd.DataFrame(list(given), dtype=object)  # else a missing value makes ids floats
    raise ValueError("expected a DataFrame, a list of dicts or a dict of columns")


def _as_config(given: Any) -> Config:
    return given if isinstance(given, Config) else load_config(given)


Path = Annotated[str, BeforeValidator(_as_text)]
AnyConfig = Annotated[Config, PlainValidator(_as_config)]
Frame = Annotated[Any, PlainValidator(as_frame)]


def validate_arguments(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a function to convert arguments by their annotations, or raise `UserError`."""
    signature = inspect.signature(function)
    settings = ConfigDict(arbitrary_types_allowed=True)
    # Each type is wrapped in a tuple, because pydantic refuses a `config` for a bare model type.
    types: dict[str, TypeAdapter] = {
        name: TypeAdapter(cast(Any, tuple)[parameter.annotation], config=settings)
        for name, parameter in signature.parameters.items()
    }

    @wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise UserError(f"{function.__name__}: {error}") from None
        for name, value in bound.arguments.items():
            try:
                [bound.arguments[name]] = types[name].validate_python((value,))
            except ValidationError as error:
                reason = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise UserError(
                    f"{function.__name__}: {name} cannot be {value!r:.60}: {reason}"
                ) from None
        return function(*bound.args, **bound.kwargs)

    return call
