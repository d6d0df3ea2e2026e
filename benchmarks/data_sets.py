"""Seven public data sets, each as a training and a test file. `XFM_DATA` holds the originals.

Test rows are the set's own test file, or else every fifth row.

- criteo: Criteo Labs, 2014: the first 19,999 rows of the display-ads log
- coupon: Wang, Rudin, Doshi-Velez, Liu, Klampfl and MacNeille, 2017 (UCI 603)
- frappe: Baltrunas, Church, Karatzoglou and Oliver, 2015; training negatives re-drawn
- adult: Becker and Kohavi, 1996 (UCI 2)
- movietweetings: Simon Dooms: the 100K snapshot, with genres
- movielens: GroupLens (Harper and Konstan, 2015): ml-latest-small of 2016, with genres
- wine: Cortez, Cerdeira, Almeida, Matos and Reis, 2009 (UCI 186): the white wines
"""

import os
from dataclasses import dataclass
from typing import Any

import pandas as pd

from benchmarks.harness import FOLDER
from pipeline.config import Config
from pipeline.config.loading import changed, validate
from pipeline.runtime import files

NAMES = ("criteo", "coupon", "frappe", "adult", "movietweetings", "movielens", "wine")


@dataclass
class DataSet:
    name: str
    train: pd.DataFrame  # the label is in `y`
    test: pd.DataFrame
    numeric: list[str]

    @property
    def binary(self) -> bool:
        return bool(self.train["y"].isin([0, 1]).all())

    def config(self, **changes: Any) -> Config:
        """Default settings, with a tenth of the training rows for validation."""
        paths = {
            split: str(FOLDER / f"sets/{self.name}-{split}.csv") for split in ("train", "test")
        }
        for split, path in paths.items():
            if not files.exists(path):
                files.write_bytes(path, getattr(self, split).to_csv(index=False).encode())
        kinds = dict.fromkeys(self.numeric, "numeric") | {"genres": "multi"}
        settings = {
            "name": "run",
            "workdir": str(FOLDER / f"sets/{self.name}"),
            "data": paths | {"label": "y"},
            "fields": {c: {"type": kinds.get(c, "categorical")} for c in self.train if c != "y"},
            "train": {"objective": "logistic" if self.binary else "squared"},
        }
        dotted = {key.replace("__", "."): value for key, value in changes.items()}
        return changed(validate(settings, self.name), dotted)


def load(name: str) -> DataSet:
    def read(file: str, **options: Any) -> pd.DataFrame:
        path = f"{os.environ.get('XFM_DATA', 'data')}/{name}/{file}.gz"
        return pd.read_csv(path, dtype=str, keep_default_na=False, **options)

    numeric: list[str] = []
    if name == "criteo":
        numeric = [f"i{index}" for index in range(13)]
        names = ["y", *numeric, *(f"c{index}" for index in range(26))]
        parts = [read("sample.tsv", sep="\t", names=names)]
    elif name == "coupon":
        parts = [read("coupons.csv").rename(columns={"Y": "y"})]
    elif name == "frappe":
        parts = [read(f"{split}.csv").rename(columns={"label": "y"}) for split in ("train", "test")]
    elif name == "adult":
        numeric = ["age", "fnlwgt", "education_years", "gain", "loss", "hours"]
        parts = [read(f"{split}.csv") for split in ("train", "test")]
        parts = [part.assign(y=part.pop("income") == ">50K") for part in parts]
    elif name == "wine":
        parts = [read("white.csv").rename(columns={"quality": "y"})]
        numeric = list(parts[0].columns[:-1])
    else:
        log = read("ratings.csv")
        if name == "movielens":
            log = log.merge(read("movies.csv"), on="movieId", how="left")
        parts = [log.drop(columns=["title", "timestamp"]).rename(columns={"rating": "y"})]
    parts = [part.astype({"y": float}) for part in parts]
    if len(parts) == 1:
        parts = [parts[0][parts[0].index % 5 != 0], parts[0][::5]]
    return DataSet(name, parts[0], parts[1], numeric)
