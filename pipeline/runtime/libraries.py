"""Lazy imports of the libraries that are slow to load."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["LazyModule", "duckdb", "fm_layers", "numba_kernel", "pd", "polars", "tf"]


class LazyModule:
    """A module that is imported on first use, so that commands that do not need it start fast."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # introspection must not trigger the import
            raise AttributeError(attribute)
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    import duckdb
    import numba
    import pandas as pd
    import polars
    import tensorflow as tf

    import fm_layers
else:
    tf, fm_layers, pd = LazyModule("tensorflow"), LazyModule("fm_layers"), LazyModule("pandas")
    duckdb, numba, polars = LazyModule("duckdb"), LazyModule("numba"), LazyModule("polars")


def numba_kernel(function: Callable[..., Any]) -> Any:
    """Compile a function with Numba, releasing the GIL.

    Sums may be reordered so that they vectorize, but NaN and infinity keep their meaning.
    """
    jit = partial(numba.njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
    try:
        return jit(cache=True)(function)
    except RuntimeError:  # a read-only install, with no home folder, has nowhere to keep a cache
        return jit(function)
