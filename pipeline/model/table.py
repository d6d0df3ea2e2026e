"""The embedding table that all fields share, with its optimizer state."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from pipeline.model import kernels
from pipeline.runtime.simd import aligned_zeros

PIECE_FLOATS = 1 << 22  # 16 MiB, which bounds the extra memory for copying a table piece by piece
VALUES = ("weights", "factors")  # the parameter arrays; all other arrays are training state


class Table:
    """Holds each id's linear weights, factors and optimizer state.

    An id is `live` once it has occurred in training. The rows of all other ids are zero.

    Args:
        size: the number of embedding rows; every id is below it.
        linear_width: the number of linear weights per id.
        factor_width: the number of factors per id.
    """

    def __init__(self, size: int, linear_width: int, factor_width: int) -> None:
        self.live = np.zeros(size, bool)
        self.arrays: dict[str, np.ndarray] = {}
        self.weights = self.add("weights", linear_width)
        self.factors = self.add("factors", factor_width)

    def __len__(self) -> int:
        return len(self.live)

    def add(self, name: str, width: int, dtype: type = np.float32) -> np.ndarray:
        """Add a zeroed array with one row per id, which is checkpointed with the parameters."""
        self.arrays[name] = aligned_zeros((len(self), width), dtype)
        return self.arrays[name]

    def blank(self) -> "Table":
        """Return a new table with the same arrays, filled with zeros."""
        other = Table(len(self), self.weights.shape[1], self.factors.shape[1])
        for name, array in self.arrays.items():
            if name not in VALUES:
                other.add(name, array.shape[1], array.dtype.type)
        return other

    def drop_state(self) -> None:
        """Drop the optimizer state, and keep only the weights and factors."""
        self.arrays = {name: self.arrays[name] for name in VALUES}

    def live_ids(self) -> np.ndarray:
        return np.flatnonzero(self.live).astype(np.int32)

    def live_ids_in_pieces(self, name: str) -> Iterator[np.ndarray]:
        """Yield the live ids in chunks that cover at most `PIECE_FLOATS` of the array `name`."""
        ids = self.live_ids()
        step = PIECE_FLOATS // max(self.arrays[name].shape[1], 1)
        return (ids[start : start + step] for start in range(0, len(ids), step))

    def nonzero_ids(self) -> np.ndarray:
        return np.flatnonzero(self.weights.any(axis=1) | self.factors.any(axis=1))

    def values_of(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights and the factors for an array of ids of any shape."""
        return self.weights.take(ids, 0), self.factors.take(ids, 0)

    def copy_into(self, ids: np.ndarray, weights: np.ndarray, factors: np.ndarray) -> None:
        """Copy the weights and factors of a vector of ids into the first rows of two buffers."""
        kernels.gather(self.weights, ids, weights, False)
        kernels.gather(self.factors, ids, factors, False)

    def assign(self, ids: np.ndarray, weights: np.ndarray | float, factors: np.ndarray) -> None:
        """Set the parameters of `ids`, and mark them live."""
        self.weights[ids], self.factors[ids], self.live[ids] = weights, factors, True

    def start(self, ids: np.ndarray, scale: float, seed: int) -> np.ndarray:
        """Randomly initialize the factors of the `ids` that are not yet live; return those ids."""
        return kernels.initialize_ids(self.live, self.factors, ids, scale, seed)

    def pieces(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the named arrays that a checkpoint stores: the live ids, then their rows."""
        yield "rows", self.live_ids()
        for name, array in self.arrays.items():
            start = 0
            for ids in self.live_ids_in_pieces(name):
                yield f"{name}/{start}", array.take(ids, 0)
                start += len(ids)

    def load(
        self,
        pieces: Mapping[str, np.ndarray],
        names: Collection[str],
        renumbering: np.ndarray | None = None,
    ) -> None:
        """Load the arrays in `names` from a checkpoint's `pieces`.

        Other arrays become zero, as does optimizer state that the checkpoint lacks. If the
        vocabulary has changed, `renumbering` maps each stored id to its new id, or to -1 (evicted).
        """
        for array in self.arrays.values():
            array[self.live] = 0
        ids = pieces["rows"] if renumbering is None else renumbering[pieces["rows"]]
        self.live[:] = False
        self.live[ids[ids >= 0]] = True
        for name, array in self.arrays.items():
            absent = name not in VALUES and f"{name}/0" not in pieces
            if absent or name not in names:
                continue
            start = 0
            while start < len(ids):
                piece = pieces[f"{name}/{start}"]
                targets = ids[start : start + len(piece)]
                start += len(piece)
                kept = targets >= 0 if targets.min() < 0 else slice(None)  # a slice does not copy
                array[targets[kept]] = piece[kept]
