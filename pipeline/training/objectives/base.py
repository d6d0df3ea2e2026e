"""What an objective is."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pipeline.errors import UserError
from pipeline.features.records import FEATURES, Records, Rows
from pipeline.runtime.libraries import Deferred, tf

if TYPE_CHECKING:
    from fm_layers.head import Gathered, Reduced
    from pipeline.config import Config
    from pipeline.model import kernels
    from pipeline.model.model import Model
else:
    kernels = Deferred("pipeline.model.kernels")


NARROW_ROW = 10
LONG_LIST = 100
LIST_METRICS = ("ndcg", "recall", "mrr", f"ndcg@{LONG_LIST}")  # of implicit data


class Batch(NamedTuple):
    rows: Rows  # their features
    targets: dict[str, np.ndarray]  # a vector under each of the objective's `targets`


class Objective:
    """A loss, with its link, metrics and defaults. By default rows are independent of each other.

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

    own_metric = "ndcg"  # what early stopping follows; unless it `ranks`, from `row_losses`
    binary = False  # labels are two classes, and scores are probabilities
    ranks = False  # scores only order the rows of a group
    implicit = False  # it learns from positives alone
    on_implicit_data: type[Objective] | None = None  # its form for that, if it has another
    solver: type | None = None  # the `Optimizer` that fits it, if gradient descent does not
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
    def metrics(cls, config: Config) -> list[str]:
        if cls.implicit:
            return list(LIST_METRICS)
        of_lists = ["gauc", "ndcg", "mrr"] if config.data.group else []
        return [*([] if cls.ranks else [cls.own_metric]), "auc", *of_lists]

    @classmethod
    def start(cls, labels: dict[str, Any], config: Config) -> tuple[float, float]:
        """The scale and offset of an untrained model's logit, from the data report's `labels`."""
        one_class = cls.binary and labels["positive_share"] in (0, 1)
        if not cls.implicit and (one_class or labels["label_min"] == labels["label_max"]):
            raise UserError(
                f"every training row has the same {config.data.label!r}: there is nothing to "
                "learn. For a log of positives alone, see data.implicit"
            )
        return 1, 0

    @classmethod
    def check_records(cls, records: Records, config: Config) -> None:
        """Raise UserError if nothing useful can be learned from these."""

    @staticmethod
    def link(logits: tf.Tensor, label_range: tuple[float, float]) -> tf.Tensor:
        """From logit to served score."""
        return tf.identity(logits)

    @staticmethod
    def row_losses(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """`outputs` are logits if the objective is `binary`, and otherwise scores."""
        raise NotImplementedError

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
