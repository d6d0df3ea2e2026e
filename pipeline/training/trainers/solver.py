"""The base class of Discrete FM and Sketched FTRL."""

from collections.abc import Iterable

import numpy as np

from pipeline.config import Config
from pipeline.config.section import require
from pipeline.features.records import Rows, concatenate, take
from pipeline.training import id_dropout
from pipeline.training.optimizers.base import Array
from pipeline.training.trainers.base import Trainer


class Solver(Trainer):
    """Fits a plain FM with its own algorithm and arrays, on one worker.

    The ids that occur in training are renumbered from 0, and are called features.
    """

    plain_fm_only, takes_vectors = True, False

    @classmethod
    def check(cls, config: Config) -> None:
        train, name = config.train, config.train.optimizer
        require(config.model.is_plain_fm, f"{name} is defined for {config.model.PLAIN_FM}")
        plain = train.objective in ("logistic", "squared") and not train.robust
        require(plain, f"{name} fits only the plain logistic and squared objectives")
        require(
            not (train.init_from or train.continue_from),
            f"{name} cannot be updated, or start from another run. Use `xfm run` on all days",
        )
        require(not train.average, f"train.average does not apply to {name}")
        require(config.data.keep_negatives == 1, f"data.keep_negatives does not apply to {name}")

    def with_id_dropout(self, rows: Rows) -> Rows:
        """Append copies of some rows with ids dropped, which train the OOV embeddings."""
        period = id_dropout.BATCH_PERIOD
        copies = take(rows, np.arange(0, len(rows["ids"]), period))
        self.id_dropout.apply(copies["ids"], self.config.train.seed)
        changed = (copies["ids"] != rows["ids"][::period]).any(axis=1)
        return concatenate([rows, take(copies, changed)])

    def find_features(self, parts: Iterable[Rows]) -> None:
        """Find the ids that occur, and read the labels' scale and offset from the model."""
        occurs = np.zeros(len(self.model.table), bool)
        for rows in parts:
            occurs[rows["ids"]] = True
        self.features = np.flatnonzero(occurs)
        self.scale, self.offset = self.model.view(self.model.head.calibration).tolist()

    def examples(self, rows: Rows) -> tuple[Array, Array, Array, Array]:
        """Return the rows' feature numbers, values, labels and row weights."""
        mean_weight = self.records.report["splits"]["train"]["mean_weight"]
        weights = (rows.get("weight", np.ones(len(rows["label"]))) / mean_weight).astype(float)
        values = rows.get("values", np.ones(rows["ids"].shape)).astype(float)
        features = np.searchsorted(self.features, rows["ids"])
        return features, values, rows["label"].astype(float), weights

    def write_to_model(self, bias: float, weights: Array, factors: Array) -> None:
        self.model.view(self.model.head.bias)[:] = bias
        self.model.table.assign(self.features, weights[:, None], factors)
