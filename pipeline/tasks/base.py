"""What a task is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from pipeline.errors import UserError, suggest
from pipeline.features.records import BlockRange, Records, Rows, Targets, concatenate, take
from pipeline.runtime.cluster import ONE_WORKER, Cluster
from pipeline.runtime.libraries import tf
from pipeline.runtime.threads import prefetch_map
from pipeline.tasks.list_metrics import AUC, group_metrics
from pipeline.tasks.metrics import MAE, R2, RMSE, Metric, Predictions, mean_loss

if TYPE_CHECKING:
    from pipeline.config import Config
    from pipeline.model.model import Model

BLOCKS_AT_ONCE = 16
LabelStatistics = dict[str, Any]  # a split's part of the data report


class LabelledFiles(Protocol):
    """Raw rows and an export, which can score each row or recommend to each user."""

    def scores(self) -> Predictions: ...

    def recommendations(self) -> Predictions: ...


class Task:
    """What a label means. This class takes it as a plain number, which suits a custom objective.

    An objective names its task, and may override `link`, `start` and `metrics`. Other code uses
    a task's methods and attributes, and never asks which task it has.
    """

    targets = Targets()
    baseline, baseline_description = "constant", "a constant"
    predicts_label = True  # scores are on the labels' scale, and do not only order rows
    scores_rows = True  # each of its predictions belongs to one row
    refits_on_test = False  # a first training learns its test rows too, once they are scored

    def __init__(self, config: Config) -> None:
        self.config, self.objective = config, config.objective

    @staticmethod
    def link(logits: tf.Tensor, label_range: tuple[float, float]) -> tf.Tensor:
        """From logit to served score."""
        return tf.identity(logits)

    @classmethod
    def start(cls, labels: LabelStatistics, config: Config) -> tuple[float, float]:
        """The scale and offset of an untrained model's logit. Refuses labels of one value."""
        one_class = cls.targets.binary and labels["positive_share"] in (0, 1)
        if one_class or labels["label_min"] == labels["label_max"]:
            raise UserError(
                f"every training row has the same {config.data.label!r}: there is nothing to "
                "learn. For a log of positives alone, see data.implicit"
            )
        return 1, 0

    @classmethod
    def metric_names(cls, config: Config) -> list[str]:
        """Those that are reported by default."""
        loss = [config.objective.own_metric] if cls.predicts_label else []
        return [*loss, "auc", *(["gauc", "ndcg", "mrr"] if config.data.group else [])]

    @property
    def description(self) -> str:
        """What is predicted."""
        return repr(self.config.data.label)

    def check_records(self, records: Records) -> None:
        """Raise UserError if nothing useful can be learned from these."""

    def available_metrics(self) -> dict[str, Metric]:
        """By the names that a config or an objective may give."""
        of_groups = group_metrics(self.config.train.k) if self.config.data.group else {}
        return {"rmse": RMSE, "mae": MAE, "r2": R2, "auc": AUC} | of_groups

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """Those that are reported. Raises ValueError for a name that has no definition."""
        objective, known, metrics = self.objective, self.available_metrics(), {}
        if objective.row_losses:
            name = objective.own_metric
            known[name] = mean_loss(name, objective.row_losses, objective.from_mean_loss)
        for each in (*objective.metrics(self.config), objective.own_metric):
            if isinstance(each, Metric):
                metrics[each.name] = known[each.name] = each
            elif each in known:
                metrics[each] = known[each]
            else:
                raise ValueError(
                    f"objective {self.config.train.objective} names the metric {each!r}, which "
                    f"has no definition. {suggest(each, known)} Or give a `Metric` object"
                )
        return metrics

    @property
    def own_metric(self) -> Metric:
        """The objective's, on which a model has to beat the baseline."""
        return self.metrics[self.objective.own_metric]

    @property
    def monitor(self) -> Metric:
        """What early stopping follows."""
        return self.metrics[self.config.train.monitor or self.objective.own_metric]

    def measure(self, predictions: Predictions) -> dict[str, Any]:
        """Every metric, as `metrics.json` has them for a split."""
        values = {metric.name: metric(predictions) for metric in self.metrics.values()}
        pairs = self.scores_and_labels(predictions)
        score, label = np.average(pairs, axis=1, weights=predictions.weights).tolist()
        return {"rows": len(predictions.labels), **values, "mean_score": score, "mean_label": label}

    def scores_and_labels(self, predictions: Predictions) -> np.ndarray:
        """On one scale, as the two rows of a matrix."""
        return np.stack([predictions.outputs, predictions.labels])

    def outputs(self, model: Model, logits: np.ndarray) -> np.ndarray:
        """What the metrics are computed from."""
        return np.asarray(model.link(logits))

    def residual_variance(self, scores: np.ndarray) -> np.ndarray | float:
        """Of labels around these scores, up to a constant factor."""
        return 1.0

    def calibration(self, rows: Predictions) -> tuple[float, float] | None:
        """The scale and offset that make an uncalibrated model's logits right for these rows."""
        return None

    def predict(
        self, model: Model, records: Records, split: str, cluster: Cluster = ONE_WORKER
    ) -> Predictions:
        """On a held-out split. Raises `AlreadyLearned` if the model has learned those rows."""
        model.require_held_out(records, split)
        return self._predict(model, records.under(model.schema), split, cluster)

    def _predict(self, model: Model, records: Records, split: str, cluster: Cluster) -> Predictions:
        """Each worker scores some of the blocks, and all get the whole result."""

        def score(blocks: list[BlockRange]) -> Rows:
            rows = records.read(blocks)
            kept = {name: rows[name] for name in ("label", "weight", "group") if name in rows}
            return kept | {"logit": model.logits(rows)}

        blocks = records.blocks(split)
        low, high = (len(blocks) * n // cluster.size for n in (cluster.index, cluster.index + 1))
        is_idle, blocks = low == high, blocks[low:high] or blocks[:1]
        parts = [blocks[at : at + BLOCKS_AT_ONCE] for at in range(0, len(blocks), BLOCKS_AT_ONCE)]
        rows = concatenate(list(prefetch_map(score, parts)))
        if cluster.size > 1:
            rows = concatenate(cluster.exchange_arrays(take(rows, slice(0 if is_idle else None))))
        return self.from_logits(model, rows["logit"], rows)

    def from_logits(self, model: Model, logits: np.ndarray, rows: Rows) -> Predictions:
        parts = self.outputs(model, logits), rows["label"], rows.get("weight", np.ones(len(logits)))
        outputs, labels, weights = (part.astype(float) for part in parts)
        return Predictions(outputs, labels, weights, rows.get("group"))

    def predict_baseline(
        self, model: Model, records: Records, split: str, like: Predictions
    ) -> Predictions:
        """What a model has to beat on the rows of `like`: the mean training label."""
        _, offset = self.objective.start(records.report["splits"]["train"], self.config)
        logits = np.full(len(like.labels), offset, np.float32)
        return replace(like, outputs=self.outputs(model, logits).astype(float))

    def predict_sample(
        self, model: Model, records: Records, splits: Sequence[str], sample: Rows
    ) -> Predictions:
        """What stands for those splits, of which `sample` has some rows."""
        return self.from_logits(model, model.logits(sample), sample)

    def contrasts(self, model: Model, rows: Rows) -> Predictions:
        """Scores that a good model puts in the order of their labels, within any groups."""
        predictions = self.from_logits(model, model.logits(rows), rows)
        return replace(predictions, groups=None) if self.predicts_label else predictions

    def predict_files(self, files: LabelledFiles) -> Predictions:
        return files.scores()

    def figures(self, model: Model, records: Records) -> dict[str, Any]:
        """What it adds to `metrics.json`."""
        return {}
