"""What the functions of `pipeline.api` take, and their answer to anything else."""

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
    """From a DataFrame of any library, records, one record, or a dict of columns."""
    if isinstance(given, pd.DataFrame):
        return given
    if hasattr(given, "to_pandas"):
        return given.to_pandas()
    if isinstance(given, Mapping):
        columns = given and all(map(pd.api.types.is_list_like, given.values()))
        return pd.DataFrame(given) if columns else as_frame([given])
    if isinstance(given, list | tuple) and all(isinstance(row, Mapping) for row in given):
        return pd.DataFrame(list(given), dtype=object)  # so that a gap turns no id into a float
    raise ValueError("expected a DataFrame, a list of dicts or a dict of columns")


def _as_config(given: Any) -> Config:
    return given if isinstance(given, Config) else load_config(given)


Path = Annotated[str, BeforeValidator(_as_text)]
AnyConfig = Annotated[Config, PlainValidator(_as_config)]
Frame = Annotated[Any, PlainValidator(as_frame)]


def checked(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Converts the arguments as their annotations say."""
    signature, settings = inspect.signature(function), ConfigDict(arbitrary_types_allowed=True)
    types: dict[str, TypeAdapter] = {  # in a tuple, since a model takes no settings from outside
        name: TypeAdapter(cast(Any, tuple)[each.annotation], config=settings)
        for name, each in signature.parameters.items()
    }

    @wraps(function)
    def call(*arguments: Parameters.args, **named: Parameters.kwargs) -> Result:
        try:
            given = signature.bind(*arguments, **named)
        except TypeError as error:
            raise UserError(f"{function.__name__}: {error}") from None
        for name, value in given.arguments.items():
            try:
                [given.arguments[name]] = types[name].validate_python((value,))
            except ValidationError as error:
                wanted = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise UserError(
                    f"{function.__name__}: {name} cannot be {value!r:.60}: {wanted}"
                ) from None
        return function(*given.args, **given.kwargs)

    return call
