"""The interface of an objective."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pipeline.features.records import FEATURES, Records, Rows
from pipeline.runtime.libraries import LazyModule, tf
from pipeline.tasks.base import Task
from pipeline.tasks.metrics import Metric

if TYPE_CHECKING:
    from fm_layers.head import Gathered, Reduced
    from pipeline.config import Config
    from pipeline.model import kernels
    from pipeline.model.model import Model
else:
    kernels = LazyModule("pipeline.model.kernels")


UNDAMPED_ROW_WIDTH = 10  # a wider row's bias gradient is scaled down to that of this many fields


class Batch(NamedTuple):
    """The inputs of one training step."""

    rows: Rows  # the features
    targets: dict[str, np.ndarray]  # a vector under each of the objective's `targets`


class Objective:
    """A loss for a task. By default rows are independent of each other.

    The class describes the objective to the config, the metrics and the export. An instance cuts
    a window of rows into batches, and gives a batch's loss: summed, not averaged. To add one,
    write `loss` and `row_losses`, and name it as `module:Class` or in `config/registry.py`.

    Args:
        model: the model that is being trained.
        config: the config, with all defaults resolved.
        records: the preprocessed training data.
        size: the rows in a batch.

    Example:
        class Absolute(Objective):
            own_metric = "mae"

            def loss(self, rows, targets):
                return tf.reduce_sum(targets["weight"] * abs(self.score(rows) - targets["label"]))

            @staticmethod
            def row_losses(outputs, labels):
                return abs(outputs - labels)
    """

    task: type[Task] = Task  # what its labels mean
    own_metric = "ndcg"  # the default metric for early stopping
    row_losses: Any = None  # a function of scores and labels, whose mean defines `own_metric`
    loss_is_own_metric = False  # whether the training loss is comparable with `own_metric`
    compares_rows = False  # whether its loss compares the rows of a batch with each other
    on_implicit_data: type[Objective] | None = None  # the class to use for a log of positives
    trainer = "sgd"  # a name in `config/registry.py`
    default_sampler: str | None = None
    targets: tuple[str, ...] = ("label", "weight")
    needs_slots = False  # whether the loss needs each slot's vector, and not just primitives
    primitives: tuple[Any, ...] = ()  # the primitives that the loss needs beyond the head's
    reads_model = False  # whether making a batch uses the model's current scores

    def __init_subclass__(cls) -> None:
        if cls.row_losses and cls.own_metric == Objective.own_metric:
            cls.own_metric = "mean_loss"

    @classmethod
    def check(cls, config: Config) -> None:
        """Raise ValueError if the config does not suit the objective."""

    @classmethod
    def suits(cls, config: Config) -> bool:
        """Return whether it is a good default for a config that passes `check`."""
        return True

    @classmethod
    def metrics(cls, config: Config) -> Sequence[str | Metric]:
        """Return the metrics to report: by name, or as objects that define new ones."""
        return cls.task.metric_names(config)

    @classmethod
    def start(cls, labels: dict[str, Any], config: Config) -> tuple[float, float]:
        """Return an untrained model's logit scale and offset, from the data report's `labels`."""
        return cls.task.start(labels, config)

    @classmethod
    def link(cls, logits: tf.Tensor, label_range: tuple[float, float]) -> tf.Tensor:
        """Convert logits to served scores."""
        return cls.task.link(logits, label_range)

    @staticmethod
    def from_mean_loss(mean: float) -> float:
        """Convert the mean of `row_losses` to `own_metric`."""
        return mean

    def __init__(self, model: Model, config: Config, records: Records, size: int) -> None:
        self.model, self.config, self.records = model, config, records
        self.size = self.batch_rows = size
        self.mean_weight = records.report["splits"]["train"]["mean_weight"]
        self.slot_l2_scales = np.ones(len(model.head.fields), np.float32)
        self.prepare()

    def prepare(self) -> None:
        """Set up whatever `batch` and `loss` need."""

    def plan(self, window: Rows, random: np.random.Generator) -> list[np.ndarray]:
        """Shuffle a window, and return the row indices of each of its batches."""
        order = random.permutation(len(window["label"]))
        return [order[start : start + self.size] for start in range(0, len(order), self.size)]

    def batch(self, window: Rows, picks: np.ndarray, seed: tuple[int, ...]) -> Batch:
        """Make one batch.

        Args:
            window: the rows that were given to `plan`.
            picks: one of the index arrays that `plan` returned.
            seed: for any random sampling.

        Returns:
            The batch. A short one is padded with rows of weight 0, so that XLA sees one shape.
        """
        real = len(picks)
        picks = self.padded(picks)
        weights = np.ones(self.size, np.float32)
        if "weight" in window:
            weights[:] = window["weight"][picks] / self.mean_weight
        weights[real:] = 0
        targets = {"label": window["label"][picks], "weight": weights}
        names = window.keys() & FEATURES
        return Batch({name: kernels.rows_at(window[name], picks) for name in names}, targets)

    def padded(self, picks: np.ndarray) -> np.ndarray:
        """Repeat the indices until they make a whole batch."""
        return picks if len(picks) == self.size else np.resize(picks, self.size)

    def score(self, rows: Gathered | Reduced) -> tf.Tensor:
        """Return the logits, with the gradient of the batch's mean error damped for wide rows.

        Many ids of a wide row occur in most rows. Each would correct the whole mean error, and
        together they would overshoot it.
        """
        logits = self.model.head.score(rows, training=True)
        excess_share = max(1 - UNDAMPED_ROW_WIDTH / self.model.row_width, 0)
        removed = round(excess_share * (1 - 1 / self.size), 2)
        mean = tf.reduce_mean(logits)
        return logits - removed * (mean - tf.stop_gradient(mean)) if removed else logits

    def dispersion(self, mean_loss: float) -> float:
        """Return the divisor that turns the loss into a negative log likelihood."""
        return 1.0

    def loss(self, rows: Any, targets: dict[str, tf.Tensor]) -> tf.Tensor:
        """Compute a batch's loss.

        Args:
            rows: the embeddings, to pass to `score`. They are `Gathered` if the objective
                `needs_slots`, and may otherwise be `Reduced`.
            targets: a vector for each name in the class's `targets`.

        Returns:
            The weighted sum of the rows' losses, as a scalar.
        """
        raise NotImplementedError
