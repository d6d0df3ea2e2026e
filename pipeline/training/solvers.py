"""Learners that are not gradient descent. They number only the features that occur."""

from collections.abc import Iterator

import numpy as np

from fm_layers.solvers.discrete import DiscreteFM
from fm_layers.solvers.sketched import SketchedFTRL
from pipeline.console import size
from pipeline.errors import UserError
from pipeline.features.records import Rows, concatenate, take
from pipeline.training.learner import Learner, Stretch
from pipeline.training.windows import plan_windows, read_ahead

SKETCH_FEATURES = 20_000
DISCRETE_BYTES = 8e9


class CompactLearner(Learner):
    def find_features(self) -> None:
        for rows in self.records.stream("train"):
            self.model.live[rows["ids"]] = True
        self.features = np.flatnonzero(self.model.live)
        self.scale, self.offset = self.model.view(self.model.head.calibration).tolist()

    def examples(self, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Feature numbers, values and row weights."""
        mean_weight = self.records.report["splits"]["train"]["mean_weight"]
        weights = rows.get("weight", np.ones(len(rows["label"]))) / mean_weight
        values = rows.get("values", np.ones(rows["ids"].shape))
        return (
            np.searchsorted(self.features, rows["ids"]),
            values.astype(float),
            weights.astype(float),
        )

    def publish(self, bias: float, weights: np.ndarray, factors: np.ndarray) -> None:
        model = self.model
        model.view(model.head.bias)[:] = bias
        model.weights[self.features, 0], model.factors[self.features] = weights, factors


class SketchLearner(CompactLearner):
    def prepare(self) -> None:
        fields = self.records.report["fields"].values()
        count = sum(min(field["distinct"] + 1, field["table_rows"]) for field in fields)
        if count > SKETCH_FEATURES:
            raise UserError(
                f"sketched_ftrl keeps dense sketches and takes up to {SKETCH_FEATURES:,} features, "
                f"but there are {count:,}. Use min_count or buckets, or `optimizer: ftrl`"
            )
        self.find_features()
        train, size = self.config.train, len(self.model.schema.fields) + 1
        # A step moves its own row's score by rate * g * (|a|^2 + |a|^4), and |a|^2 is about `size`.
        rate = (train.learning_rate or 0) / (size + size**2)
        self.solver = SketchedFTRL(
            len(self.features),
            self.model.architecture.dim // 2,
            rate,
            train.objective == "logistic",
        )
        self.other_state = self.solver.state

    def epoch(self, epoch: int, skip: int) -> Iterator[Stretch]:
        seed, logistic = self.config.train.seed, self.config.train.objective == "logistic"
        windows = plan_windows(self.records.blocks("train"), seed, epoch)[skip:]
        for number, window in enumerate(read_ahead(self.records, windows), skip):
            assert window is not None
            random = np.random.default_rng([seed, epoch, number, 1])
            rows = take(window, random.permutation(len(window["label"])))
            features, values, weights = self.examples(rows)
            labels = rows["label"].astype(float)
            labels = (
                np.where(labels > 0, 1.0, -1.0) if logistic else (labels - self.offset) / self.scale
            )
            start = self.offset if logistic else 0.0
            loss = self.solver.learn(features, values, labels, weights, start)
            self.publish(*self.solver.as_signed_fm())
            yield Stretch(len(labels), loss)


class DiscreteLearner(CompactLearner):
    """An epoch is one round of the solver. The first begins with the relaxed problem."""

    def prepare(self) -> None:
        model, settings = self.model, self.config.train.discrete
        dim, count = model.architecture.dim, self.records.rows("train")
        if (needed := count * (48 * len(model.head.fields) + 16 * dim)) > DISCRETE_BYTES:
            raise UserError(
                f"the discrete solver holds all training rows in memory: {size(needed)}, and the "
                f"limit is {size(DISCRETE_BYTES)}. Use fewer rows, or `export.precision: int8`"
            )
        self.find_features()
        if len(self.features) <= dim:
            raise UserError(
                f"{dim} uncorrelated bits need more than {dim} features, but there are "
                f"{len(self.features)}. Lower model.dim"
            )
        rows = concatenate(list(self.records.stream("train")))
        features, values, weights = self.examples(rows)
        labels = rows["label"].astype(float)
        if self.config.train.objective == "logistic":
            # The solver's loss is squared. These are the targets of a Newton step on the log loss.
            share = 1 / (1 + np.exp(-self.offset))
            self.scale = (share * (1 - share)) ** -0.5
            labels = ((labels > 0) - share) * self.scale
            model.view(model.head.calibration)[0] = self.scale
        else:
            labels = (labels - self.offset) / self.scale
        self.solver = DiscreteFM(
            features, values, labels, weights, dim, settings.balance, self.config.train.seed
        )
        self.other_state = self.solver.state

    def epoch(self, epoch: int, skip: int) -> Iterator[Stretch]:
        if skip:
            return
        solver = self.solver
        solver.refresh()
        if epoch == 0:
            solver.start(self.config.train.discrete.relaxed_rounds)
        solver.round()
        self.publish(solver.bias, solver.weights, solver.factors)
        yield Stretch(self.records.rows("train"), solver.squared_error() / 2)
