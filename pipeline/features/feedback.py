"""Which items each user chose in the training rows of implicit data."""

from functools import lru_cache

import numpy as np

from pipeline.features.catalogue import Catalogue
from pipeline.features.records import Records


class Feedback:
    """Takes 8 bytes for each distinct (user, item). Users and items are known by index."""

    def __init__(self, catalogue: Catalogue, groups: np.ndarray, items: np.ndarray) -> None:
        self.catalogue = catalogue
        self.users, users = np.unique(groups, return_inverse=True)
        self.pairs = np.unique((users * len(catalogue) + items)[items >= 0])

    @staticmethod
    @lru_cache(maxsize=1)
    def of(records: Records) -> "Feedback":
        catalogue = Catalogue.load(records.folder)
        catalogue.rows = records.renumbered(catalogue.rows)
        return Feedback.among(catalogue, records)

    @staticmethod
    def among(catalogue: Catalogue, records: Records) -> "Feedback":
        seen = [
            np.unique(np.stack([rows["group"], catalogue.index_of(rows["item"])]), axis=1)
            for rows in records.stream("train")
        ]
        return Feedback(catalogue, *np.concatenate(seen, axis=1))

    def user_index(self, groups: np.ndarray) -> np.ndarray:
        """-1 for a user with no training row."""
        indices = np.searchsorted(self.users, groups).clip(max=len(self.users) - 1)
        return np.where(self.users[indices] == groups, indices, -1)

    def chose(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        pairs = users * len(self.catalogue) + items
        return self.pairs[np.searchsorted(self.pairs, pairs).clip(max=len(self.pairs) - 1)] == pairs

    def counts(self, users: np.ndarray) -> np.ndarray:
        starts, ends = self._spans(users)
        return ends - starts

    def items_of(self, user: int) -> np.ndarray:
        return self.pairs[slice(*self._spans(user))] % len(self.catalogue)

    def _spans(self, users: np.ndarray | int) -> np.ndarray:
        return np.searchsorted(self.pairs, np.array([users, users + 1]) * len(self.catalogue))
