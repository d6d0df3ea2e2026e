"""The table that all fields share."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from pipeline.model import kernels
from pipeline.runtime.simd import aligned_zeros

PIECE_FLOATS = 1 << 22
VALUES = ("weights", "factors")


class Table:
    """For each id a linear weight, a vector of factors and any optimizer's state.

    An id is `live` once training has met it. All numbers of any other id are zero.

    Args:
        size: every id is below it.
        linear_width, factor_width: how many weights and factors an id has.
    """

    def __init__(self, size: int, linear_width: int, factor_width: int) -> None:
        self.live = np.zeros(size, bool)
        self.arrays: dict[str, np.ndarray] = {}
        self.weights = self.add("weights", linear_width)
        self.factors = self.add("factors", factor_width)

    def __len__(self) -> int:
        return len(self.live)

    def add(self, name: str, width: int, dtype: type = np.float32) -> np.ndarray:
        """Zeros for each id, which are saved and loaded with the values."""
        self.arrays[name] = aligned_zeros((len(self), width), dtype)
        return self.arrays[name]

    def blank(self) -> "Table":
        """Another with the same arrays, all zero."""
        other = Table(len(self), self.weights.shape[1], self.factors.shape[1])
        for name in (name for name in self.arrays if name not in VALUES):
            other.add(name, self.arrays[name].shape[1], self.arrays[name].dtype.type)
        return other

    def drop_state(self) -> None:
        self.arrays = {name: self.arrays[name] for name in VALUES}

    def live_ids(self) -> np.ndarray:
        return np.flatnonzero(self.live).astype(np.int32)

    def live_ids_in_pieces(self, name: str) -> Iterator[np.ndarray]:
        """So few at a time that a copy of their part of that array takes little memory."""
        ids, step = self.live_ids(), PIECE_FLOATS // max(self.arrays[name].shape[1], 1)
        return (ids[start : start + step] for start in range(0, len(ids), step))

    def nonzero_ids(self) -> np.ndarray:
        return np.flatnonzero(self.weights.any(axis=1) | self.factors.any(axis=1))

    def values_of(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights and the factors of ids of any shape."""
        return self.weights.take(ids, 0), self.factors.take(ids, 0)

    def copy_into(self, ids: np.ndarray, weights: np.ndarray, factors: np.ndarray) -> None:
        """`values_of` a vector of ids, into the start of two buffers."""
        kernels.gather(self.weights, ids, weights, False)
        kernels.gather(self.factors, ids, factors, False)

    def assign(self, ids: np.ndarray, weights: np.ndarray | float, factors: np.ndarray) -> None:
        self.weights[ids], self.factors[ids], self.live[ids] = weights, factors, True

    def start(self, ids: np.ndarray, scale: float, seed: int) -> np.ndarray:
        """Give random factors to those of `ids` that are not yet live, and return them."""
        return kernels.start_ids(self.live, self.factors, ids, scale, seed)

    def pieces(self) -> Iterator[tuple[str, np.ndarray]]:
        """What a checkpoint stores: only the live ids."""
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
        """Take on the stored `pieces` of these arrays. Others become zero, as does absent state.

        This is how a table grows: `renumbering` has each stored id's new one, or -1 to drop it.
        """
        for array in self.arrays.values():
            array[self.live] = 0
        ids = pieces["rows"] if renumbering is None else renumbering[pieces["rows"]]
        self.live[:] = False
        self.live[ids[ids >= 0]] = True
        for name, array in self.arrays.items():
            absent = name not in VALUES and f"{name}/0" not in pieces
            start = len(ids) if absent or name not in names else 0
            while start < len(ids):
                piece = pieces[f"{name}/{start}"]
                targets, start = ids[start : start + len(piece)], start + len(piece)
                kept = targets >= 0 if targets.min() < 0 else slice(None)
                array[targets[kept]] = piece[kept]
