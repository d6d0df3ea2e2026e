"""What an objective is."""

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


NARROW_ROW = 10


class Batch(NamedTuple):
    rows: Rows  # their features
    targets: dict[str, np.ndarray]  # a vector under each of the objective's `targets`


class Objective:
    """A loss for a task. By default rows are independent of each other.

    The class describes the objective to the config, the metrics and the export. An instance cuts
    a window of rows into batches, and gives a batch's loss: summed, not averaged. To add one,
    write `loss` and `row_losses`, and name it as `module:Class` or in `config/registry.py`.

    Args:
        model, config, records: what is being trained, and on what.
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
    own_metric = "ndcg"  # what early stopping follows
    row_losses: Any = None  # from scores and labels; their mean defines `own_metric`
    loss_is_own_metric = False  # so that the two can be shown side by side
    compares_rows = False  # whether its loss sets the rows of a batch against each other
    on_implicit_data: type[Objective] | None = None  # its form for that, if it has another
    trainer = "sgd"  # in `config/registry.py`
    default_sampler: str | None = None
    targets: tuple[str, ...] = ("label", "weight")
    needs_slots = False  # whether the loss needs each slot's vector, and not just primitives
    primitives: tuple[Any, ...] = ()  # those that it needs beyond the head's
    reads_model = False  # whether making a batch looks at the current scores

    @classmethod
    def check(cls, config: Config) -> None:
        """Raise ValueError if the config does not suit the objective."""

    @classmethod
    def suits(cls, config: Config) -> bool:
        """Whether it is a good default, where it is allowed."""
        return True

    @classmethod
    def metrics(cls, config: Config) -> Sequence[str | Metric]:
        """Those to report: by name, or as objects that define new ones."""
        return cls.task.metric_names(config)

    @classmethod
    def start(cls, labels: dict[str, Any], config: Config) -> tuple[float, float]:
        """The scale and offset of an untrained model's logit, from the data report's `labels`."""
        return cls.task.start(labels, config)

    @classmethod
    def link(cls, logits: tf.Tensor, label_range: tuple[float, float]) -> tf.Tensor:
        """From logit to served score."""
        return cls.task.link(logits, label_range)

    @staticmethod
    def from_mean_loss(mean: float) -> float:
        """`own_metric`, from the mean of `row_losses`."""
        return mean

    def __init__(self, model: Model, config: Config, records: Records, size: int) -> None:
        self.model, self.config, self.records = model, config, records
        self.size = self.batch_rows = size
        self.mean_weight = records.report["splits"]["train"]["mean_weight"]
        self.slot_penalties = np.ones(len(model.head.fields), np.float32)
        self.prepare()

    def prepare(self) -> None:
        """Set up whatever `batch` and `loss` need."""

    def plan(self, window: Rows, random: np.random.Generator) -> list[np.ndarray]:
        """The window's rows that make up each batch."""
        order = random.permutation(len(window["label"]))
        return [order[start : start + self.size] for start in range(0, len(order), self.size)]

    def batch(self, window: Rows, picks: np.ndarray, seed: tuple[int, ...]) -> Batch:
        """A short batch is filled up with repeats of no weight, so that XLA sees one shape."""
        real, picks = len(picks), self.filled(picks)
        weights = np.ones(self.size, np.float32)
        if "weight" in window:
            weights[:] = window["weight"][picks] / self.mean_weight
        weights[real:] = 0
        targets = {"label": window["label"][picks], "weight": weights}
        names = window.keys() & FEATURES
        return Batch({name: kernels.rows_at(window[name], picks) for name in names}, targets)

    def filled(self, picks: np.ndarray) -> np.ndarray:
        return picks if len(picks) == self.size else np.resize(picks, self.size)

    def score(self, rows: Gathered | Reduced) -> tf.Tensor:
        """The logits. In a wide row many values are the same in most rows, and would all chase the
        batch's mean error at once. So most of that part of the gradient is taken out."""
        logits = self.model.head.score(rows, training=True)
        removed = round(max(1 - NARROW_ROW / self.model.row_width, 0) * (1 - 1 / self.size), 2)
        mean = tf.reduce_mean(logits)
        return logits - removed * (mean - tf.stop_gradient(mean)) if removed else logits

    def dispersion(self, mean_loss: float) -> float:
        """What the loss must be divided by to be a negative log likelihood."""
        return 1.0

    def loss(self, rows: Any, targets: dict[str, tf.Tensor]) -> tf.Tensor:
        """`rows` are `Gathered`, or perhaps `Reduced` unless the objective `needs_slots`."""
        raise NotImplementedError
