"""The items that each user has interacted with, over all of a model's trainings."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.config import Config
from pipeline.features.catalogue import ITEMS, USERS, Catalogue
from pipeline.features.records import SPLITS, Records
from pipeline.runtime import files

PAIRS, VERSION = "seen.parquet", 1


@dataclass
class Feedback:
    """A sparse user-item matrix, at 9 bytes per pair. Users and items are catalogue indices."""

    catalogue: Catalogue
    users: Catalogue
    pairs: np.ndarray  # user * items + item, sorted
    splits: np.ndarray  # the first of `SPLITS` that has the pair; earlier trainings count as train
    records: str  # the id of the records that `splits` refers to

    @classmethod
    def of(cls, records: Records, config: Config, older: "Feedback | None" = None) -> "Feedback":
        """Collect the log's pairs, leaving out separate validation and test files.

        `older` is merged in, and must already use the feature ids of `records`.
        """
        catalogue, users = (Catalogue.load(f"{records.folder}/{name}") for name in (ITEMS, USERS))
        if config.has_users and len(catalogue) and not len(users):  # known only by fingerprint
            named = [rows["group"] for split in SPLITS for rows in records.stream(split)]
            users = Catalogue.of_keys(np.unique(np.concatenate(named)), {})
        keys, splits = [np.zeros((2, 0), np.int64)], [np.zeros(0, np.int8)]
        if older:
            if config.data.catalogue_table:
                unlisted = np.zeros_like(older.catalogue.listed)
                older = replace(older, catalogue=replace(older.catalogue, listed=unlisted))
            catalogue, users = catalogue.added_to(older.catalogue), users.added_to(older.users)
            old_users, old_items = np.divmod(older.pairs, len(older.catalogue))
            keys.append(np.stack([older.users.keys[old_users], older.catalogue.keys[old_items]]))
            splits.append(np.zeros_like(older.splits))
        for number, split in enumerate(SPLITS if config.has_users else ()):
            if split != "train" and getattr(config.data, split):
                continue
            for rows in records.stream(split):
                keys.append(np.stack([rows["group"], rows["item"]]))
                splits.append(np.full(len(rows["item"]), number, np.int8))
        groups, items = np.concatenate(keys, axis=1)
        groups, items = users.index_of(groups), catalogue.index_of(items)
        known = (groups >= 0) & (items >= 0)
        pairs, firsts = np.unique((groups * len(catalogue) + items)[known], return_index=True)
        return cls(catalogue, users, pairs, np.concatenate(splits)[known][firsts], records.id)

    def renumbered(self, ids: np.ndarray) -> "Feedback":
        return replace(
            self, catalogue=self.catalogue.renumbered(ids), users=self.users.renumbered(ids)
        )

    def before(self, split: str) -> "Feedback":
        """Keep only the pairs of earlier splits. Training pairs are always kept."""
        kept = self.splits < max(SPLITS.index(split), 1)
        return replace(self, pairs=self.pairs[kept], splits=self.splits[kept])

    def among(self, catalogue: Catalogue) -> "Feedback":
        """Keep only the pairs whose item is in `catalogue`, and index items by it."""
        users, items = np.divmod(self.pairs, len(self.catalogue))
        items = catalogue.index_of(self.catalogue.keys)[items]
        pairs = (users * len(catalogue) + items)[items >= 0]
        return replace(self, catalogue=catalogue, pairs=pairs, splits=self.splits[items >= 0])

    @property
    def listed(self) -> "Feedback":
        """The feedback without the items that the side table no longer lists."""
        listed = self.catalogue.listed
        return self if listed.all() else self.among(self.catalogue.only(np.flatnonzero(listed)))

    def chose(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return whether each user has interacted with the corresponding item."""
        pairs = users * len(self.catalogue) + items
        return self.pairs[np.searchsorted(self.pairs, pairs).clip(max=len(self.pairs) - 1)] == pairs

    @cached_property
    def starts(self) -> np.ndarray:
        """The CSR row pointers: where each user's `items` start, followed by the end."""
        return np.searchsorted(self.pairs, np.arange(len(self.users) + 1) * len(self.catalogue))

    @cached_property
    def items(self) -> np.ndarray:
        return (self.pairs % len(self.catalogue)).astype(np.int32)

    def counts(self, users: np.ndarray) -> np.ndarray:
        """Return each user's number of items, or 0 for an unknown user (-1)."""
        return np.where(users < 0, 0, self.starts[users + 1] - self.starts[users])

    def save(self, folder: str) -> None:
        self.catalogue.save(f"{folder}/{ITEMS}")
        self.users.save(f"{folder}/{USERS}")
        metadata = {"version": str(VERSION), "records": self.records}
        with files.writing(f"{folder}/{PAIRS}") as stream:
            pq.write_table(
                pa.table({"pair": self.pairs, "split": self.splits}, metadata=metadata), stream
            )

    @classmethod
    def load(cls, folder: str) -> "Feedback | None":
        """Read the feedback, or return None if the model has no catalogue."""
        if not files.exists(path := f"{folder}/{PAIRS}"):
            return None
        catalogue, users = (Catalogue.load(f"{folder}/{name}") for name in (ITEMS, USERS))
        table = pq.read_table(files.open_file(path))
        metadata = table.schema.metadata
        files.check_version(int(metadata[b"version"]), VERSION, path)
        pairs, splits = table["pair"].to_numpy(), table["split"].to_numpy()
        return cls(catalogue, users, pairs, splits, metadata[b"records"].decode())
