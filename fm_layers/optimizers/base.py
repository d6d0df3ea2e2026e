"""What a row optimizer is."""

from abc import ABC, abstractmethod

import numpy as np


class RowOptimizer(ABC):
    """Updates chosen rows of a float32 `table`, keeping its `state` in rows beside them."""

    @abstractmethod
    def state_width(self, width: int) -> int:
        """How many numbers of state, all zero at first, a row of `width` numbers needs."""

    def adopt(self, table: np.ndarray, state: np.ndarray, rows: np.ndarray) -> None:  # noqa: B027
        """Prepare the state of `rows`, which have just been given their starting values."""

    @abstractmethod
    def apply(
        self,
        table: np.ndarray,
        state: np.ndarray,
        rows: np.ndarray,
        gradients: np.ndarray,
        counts: np.ndarray,
    ) -> None:
        """Update each of the distinct `rows`, which occurred `counts` times in the batch."""
