"""The heavy libraries: imported when first used."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["LazyModule", "duckdb", "fm_layers", "numba_kernel", "pd", "polars", "tf"]


class LazyModule:
    """A module that is not waited for unless it is used. A config needs none of these."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # asked by tools that only look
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
    """A Numba loop that other threads can run beside. Sums may be reordered, so that they
    vectorise; NaN and infinity keep their meaning."""
    jit = partial(numba.njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
    try:
        return jit(cache=True)(function)
    except RuntimeError:  # a read-only install, with no home folder, has nowhere to keep a cache
        return jit(function)
