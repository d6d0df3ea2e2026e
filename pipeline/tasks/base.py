"""The base class of tasks, which define the labels' meaning, the metrics and the baseline."""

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
    """Labelled raw files paired with an export, which scores their rows or recommends items."""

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
    scores_rows = True  # there is one prediction per row, not per query as in retrieval
    refits_on_test = False  # a first training learns its test rows too, once they are scored

    def __init__(self, config: Config) -> None:
        self.config, self.objective = config, config.objective

    @staticmethod
    def link(logits: tf.Tensor, label_range: tuple[float, float]) -> tf.Tensor:
        """Convert logits to served scores (a GLM's inverse link). The default is the identity.

        It is traced into the SavedModel, so it must use TensorFlow ops.

        Args:
            logits: the model's raw outputs.
            label_range: the lowest and the highest training label.

        Returns:
            The scores, in the shape of `logits`.
        """
        return tf.identity(logits)

    @classmethod
    def start(cls, labels: LabelStatistics, config: Config) -> tuple[float, float]:
        """Choose the initial scale and offset of the logit.

        Args:
            labels: the training split's statistics, such as `label_mean`, `label_deviation`,
                `label_min`, `label_max` and `positive_share`.
            config: the run's config.

        Returns:
            `(scale, offset)`, such that the logit is `scale * raw output + offset`.
            The default is `(1, 0)`.

        Raises:
            UserError: if all training rows have the same label.
        """
        one_class = cls.targets.binary and labels["positive_share"] in (0, 1)
        if one_class or labels["label_min"] == labels["label_max"]:
            raise UserError(
                f"every training row has the same {config.data.label!r}: there is nothing to "
                "learn. For a log of positives alone, see data.implicit"
            )
        return 1, 0

    @classmethod
    def metric_names(cls, config: Config) -> list[str]:
        """Name the metrics that are reported, unless the objective overrides `metrics`.

        Only reported metrics can be used in `train.monitor` and `export.gate.metric`.

        Args:
            config: the run's config.

        Returns:
            Keys of `available_metrics`, or the objective's `own_metric`.
        """
        loss = [config.objective.own_metric] if cls.predicts_label else []
        return [*loss, "auc", *(["gauc", "ndcg", "mrr"] if config.data.group else [])]

    @property
    def description(self) -> str:
        """The phrase that follows "predicts" in the description of an export."""
        return repr(self.config.data.label)

    def check_records(self, records: Records) -> None:
        """Check the data before a model is built. The default accepts any.

        Args:
            records: the preprocessed data, with its statistics in `records.report`.

        Raises:
            UserError: if nothing useful can be learned from it.
        """

    def available_metrics(self) -> dict[str, Metric]:
        """Define the metrics that can be chosen by name.

        Returns:
            Each metric under the name that `metric_names` or an objective's `metrics` may list.
            Only those that are listed there, and the objective's `own_metric`, are computed.
        """
        of_groups = group_metrics(self.config.train.k) if self.config.data.group else {}
        return {"rmse": RMSE, "mae": MAE, "r2": R2, "auc": AUC} | of_groups

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        """The reported metrics, by name. Raises ValueError for a name that has no definition."""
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
        """The objective's primary metric, on which a model is compared with the baseline."""
        return self.metrics[self.objective.own_metric]

    @property
    def monitor(self) -> Metric:
        """The early-stopping metric: `train.monitor`, or else `own_metric`."""
        return self.metrics[self.config.train.monitor or self.objective.own_metric]

    def measure(self, predictions: Predictions) -> dict[str, Any]:
        """Compute the reported metrics.

        Args:
            predictions: the model's or the baseline's predictions on one split.

        Returns:
            The split's section of `metrics.json`: `rows`, each metric (None where it is
            undefined), `mean_score` and `mean_label`.
        """
        values = {metric.name: metric(predictions) for metric in self.metrics.values()}
        pairs = self.scores_and_labels(predictions)
        score, label = np.average(pairs, axis=1, weights=predictions.weights).tolist()
        return {"rows": len(predictions.labels), **values, "mean_score": score, "mean_label": label}

    def scores_and_labels(self, predictions: Predictions) -> np.ndarray:
        """Put scores and labels on one scale, so that their means can be compared.

        Args:
            predictions: with `outputs` as that method returns them.

        Returns:
            An array of shape `(2, rows)`: the scores, then the labels.
        """
        return np.stack([predictions.outputs, predictions.labels])

    def outputs(self, model: Model, logits: np.ndarray) -> np.ndarray:
        """Convert logits to `Predictions.outputs`, which metrics and `row_losses` receive.

        Args:
            model: the model that gave the logits.
            logits: one for each row.

        Returns:
            One value for each row: by default the served score. `Binary` keeps the logits.
        """
        return np.asarray(model.link(logits))

    def residual_variance(self, scores: np.ndarray) -> np.ndarray | float:
        """Return the label's variance given its score (a GLM's variance function).

        The search for feature crosses uses it as the loss's second derivative.

        Args:
            scores: one served score for each row.

        Returns:
            One variance for each row, or one for all, up to a constant factor.
        """
        return 1.0

    def calibration(self, rows: Predictions) -> tuple[float, float] | None:
        """Fit an affine calibration of the logits, such as Platt scaling.

        It is called after each epoch, and only if `config.trains_calibrated` is false.

        Args:
            rows: the uncalibrated predictions on the validation split.

        Returns:
            `(scale, offset)` for `scale * logit + offset`, or None to leave the logits unchanged.
        """
        return None

    def predict(
        self, model: Model, records: Records, split: str, cluster: Cluster = ONE_WORKER
    ) -> Predictions:
        """Score a held-out split. Raises `AlreadyLearned` if the model has learned those rows."""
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
        """Predict with the baseline: the mean training label, for every row.

        Args:
            model: the trained model.
            records: the preprocessed data.
            split: the name of the held-out split.
            like: the model's predictions on that split.

        Returns:
            A copy of `like` with the baseline's outputs.
        """
        constant = self.constant_output(records.report["splits"]["train"])
        return replace(like, outputs=np.full(len(like.labels), constant, float))

    def constant_output(self, labels: LabelStatistics) -> float:
        """Return the value of `outputs` that predicts the mean training label."""
        return float(labels["label_mean"])

    def predict_sample(
        self, model: Model, records: Records, splits: Sequence[str], sample: Rows
    ) -> Predictions:
        """Score `sample`, which is drawn from `splits`, as a cheap estimate for those splits."""
        return self.from_logits(model, model.logits(sample), sample)

    def check_predictions(self, model: Model, rows: Rows) -> Predictions:
        """Score rows for the checks that use the rank correlation of scores and labels.

        Args:
            model: the model to check.
            rows: encoded rows with their labels.

        Returns:
            Predictions whose outputs should rise with their labels. They keep their groups only if
            `predicts_label` is false, and the correlation is then taken within groups.
        """
        predictions = self.from_logits(model, model.logits(rows), rows)
        return replace(predictions, groups=None) if self.predicts_label else predictions

    def lack_of_evidence(self, predictions: Predictions) -> str | None:
        """Say whether the held-out sample is too small to compare a model with the baseline.

        Args:
            predictions: on all held-out splits, pooled.

        Returns:
            A reason, which is printed and widens the baseline check's tolerance, or None.
        """
        return None

    def reason_unusable(self, predictions: Predictions) -> str | None:
        """Say whether a model is useless even if it beats the baseline. Updates skip this check.

        Args:
            predictions: on all held-out splits, pooled.

        Returns:
            The reason to withhold the export, or None.
        """
        return None

    def predict_files(self, files: LabelledFiles) -> Predictions:
        return files.scores()

    def extra_results(self, model: Model, records: Records) -> dict[str, Any]:
        """Compute task-specific statistics. The default is none.

        Args:
            model: the trained model.
            records: its preprocessed data.

        Returns:
            Extra top-level entries for `metrics.json`.
        """
        return {}
