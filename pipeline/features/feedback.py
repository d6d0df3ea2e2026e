"""Which items each user has had, on all the days that a model has learned."""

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
    """Takes 9 bytes for each distinct (user, item). Users and items are known by their places."""

    catalogue: Catalogue
    users: Catalogue
    pairs: np.ndarray  # user * items + item, sorted
    splits: np.ndarray  # the first of `SPLITS` that has the pair; earlier days count as training
    records: str  # the id of those whose splits these are

    @classmethod
    def of(cls, records: Records, config: Config, older: "Feedback | None" = None) -> "Feedback":
        """Of the log, which a file for validation or test is no part of. `older` has its ids."""
        catalogue, users = (Catalogue.load(f"{records.folder}/{name}") for name in (ITEMS, USERS))
        if config.has_users and not len(users):  # the records know them only by fingerprint
            named = [rows["group"] for split in SPLITS for rows in records.stream(split)]
            users = Catalogue.of_keys(np.unique(np.concatenate(named)), {})
        keys, splits = [np.zeros((2, 0), np.int64)], [np.zeros(0, np.int8)]
        if older:
            if config.data.catalogue_table:
                older = replace(
                    older, catalogue=replace(older.catalogue, listed=older.catalogue.listed & False)
                )
            catalogue, users = catalogue.added_to(older.catalogue), users.added_to(older.users)
            places = np.divmod(older.pairs, len(older.catalogue))
            keys.append(np.stack([older.users.keys[places[0]], older.catalogue.keys[places[1]]]))
            splits.append(0 * older.splits)
        for number, split in enumerate(SPLITS if config.has_users else ()):
            for rows in (
                records.stream(split) if not (number and getattr(config.data, split)) else ()
            ):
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
        """With only the pairs of the splits before that one."""
        kept = self.splits < max(SPLITS.index(split), 1)
        return replace(self, pairs=self.pairs[kept], splits=self.splits[kept])

    def among(self, catalogue: Catalogue) -> "Feedback":
        """With only the pairs whose item that catalogue has."""
        users, items = np.divmod(self.pairs, len(self.catalogue))
        items = catalogue.index_of(self.catalogue.keys)[items]
        pairs = (users * len(catalogue) + items)[items >= 0]
        return replace(self, catalogue=catalogue, pairs=pairs, splits=self.splits[items >= 0])

    @property
    def listed(self) -> "Feedback":
        listed = self.catalogue.listed
        return self if listed.all() else self.among(self.catalogue.only(np.flatnonzero(listed)))

    def chose(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        pairs = users * len(self.catalogue) + items
        return self.pairs[np.searchsorted(self.pairs, pairs).clip(max=len(self.pairs) - 1)] == pairs

    @cached_property
    def starts(self) -> np.ndarray:
        """Where each user's `items` are, and then their end."""
        return np.searchsorted(self.pairs, np.arange(len(self.users) + 1) * len(self.catalogue))

    @cached_property
    def items(self) -> np.ndarray:
        return (self.pairs % len(self.catalogue)).astype(np.int32)

    def counts(self, users: np.ndarray) -> np.ndarray:
        """0 for the user -1, who is not known."""
        return np.where(users < 0, 0, self.starts[users + 1] - self.starts[users])

    def save(self, folder: str) -> None:
        self.catalogue.save(f"{folder}/{ITEMS}")
        self.users.save(f"{folder}/{USERS}")
        about = {"version": str(VERSION), "records": self.records}
        with files.writing(f"{folder}/{PAIRS}") as stream:
            pq.write_table(
                pa.table({"pair": self.pairs, "split": self.splits}, metadata=about), stream
            )

    @classmethod
    def load(cls, folder: str) -> "Feedback | None":
        """None if the model has no catalogue."""
        if not files.exists(path := f"{folder}/{PAIRS}"):
            return None
        catalogue, users = (Catalogue.load(f"{folder}/{name}") for name in (ITEMS, USERS))
        table = pq.read_table(files.open_file(path))
        about = table.schema.metadata
        files.check_version(int(about[b"version"]), VERSION, path)
        pairs, splits = table["pair"].to_numpy(), table["split"].to_numpy()
        return cls(catalogue, users, pairs, splits, about[b"records"].decode())
