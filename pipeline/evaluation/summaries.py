"""What the checks of an update compare: summaries of a day's rows, and of a model on them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.stats import rankdata

from pipeline.config import Config
from pipeline.evaluation.comparison import Comparison
from pipeline.features.keys import FIRST_VOCABULARY_ID
from pipeline.features.records import SPLITS, Records, Rows, concatenate, mean_label, take
from pipeline.model.model import Model
from pipeline.preprocess import log_sample
from pipeline.preprocess.log_sample import LogSample
from pipeline.preprocess.row_hashes import hash_rows
from pipeline.runs.ledger import DataSummary, FieldSummary, ModelSummary
from pipeline.tasks.metrics import Estimate, Metric, Predictions, weighted_mean

DEGRADATION_SIGMAS = 3
# The share of the rank correlation that a change may cost. It is about 0.025 of an AUC of 0.75.
CORRELATION_TOLERANCE = 0.1
SAMPLE_BLOCKS = 256  # about 260,000 rows, evenly spread
MIN_VALUES = 50  # of a field in the sample, for its share of known values to mean anything


def summarize_data(records: Records, config: Config) -> DataSummary | None:
    """Summarize all splits cut from `data.train`, correcting for negative downsampling."""
    if not records.rows("train"):  # an update that brings only corrections or waiting rows
        return None
    report, keep = records.report, config.data.keep_negatives
    of_log = [split for split in SPLITS if split == "train" or not getattr(config.data, split)]
    splits = [report["splits"][split] for split in of_log if records.rows(split)]
    weights = np.array([split["rows"] * split["mean_weight"] for split in splits])
    means = np.array([mean_label(split) for split in splits])
    sums = weights * means
    weights[0] *= means[0] + (1 - means[0]) / keep if keep < 1 else 1
    kinds = records.schema.settings
    return DataSummary(
        rows=sum(split["rows"] for split in splits) + report["rows"]["sampled_out"],
        binary=all(split["binary"] for split in splits),
        label_mean=sums.sum() / weights.sum(),
        label_deviation=splits[0]["label_deviation"],
        fields={
            name: FieldSummary(
                present_share=1 - field["missing_share"],
                distinct=0 if kinds[name].derived else field["distinct"],
            )
            for name, field in report["fields"].items()
        },
    )


def summarize_model(
    model: Model, records: Records, splits: Sequence[str], config: Config
) -> ModelSummary:
    """Evaluate the model on a sample of `splits`. Raises `AlreadyLearned` if it learned any."""
    for split in splits:
        model.require_held_out(records, split)
    rows = sample_rows(records.under(model.schema), splits, config)
    correlated = config.task.check_predictions(model, rows)
    metrics = config.task.measure(config.task.predict_sample(model, records, splits, rows))
    return _model_summary(correlated, metrics, _known_shares(model, rows))


def _model_summary(
    predictions: Predictions, metrics: dict[str, Any], known_shares: dict[str, float]
) -> ModelSummary:
    return ModelSummary(
        metrics=metrics,
        correlation=_rank_correlation(predictions).value,
        correlation_error=float(np.linalg.norm(predictions.weights) / predictions.weights.sum()),
        known_shares=known_shares,
    )


class SampleSummaries:
    """Data and model summaries for subsets of a log's sample, such as one file or one day.

    Args:
        sample, records: of the same log.
        config: the run's.
        model: one that has not learned these rows, if its results are wanted.
    """

    def __init__(
        self, sample: LogSample, records: Records, config: Config, model: Model | None = None
    ) -> None:
        table, schema = sample.joined(records.folder), records.schema
        self.task, self.model, self.fields = config.task, model, schema.fields
        self.rows = log_sample.encode(table, schema)
        self.binary = bool(np.isin(self.rows["label"], (-1, 0, 1)).all())
        self.first_ids = {
            f.name: self.rows["ids"][:, schema.columns([f])["ids"][0]] for f in self.fields
        }
        self.values = {
            field.name: np.unique(hash_rows(table.select([field.name])), return_inverse=True)[1]
            for field in self.fields
            if not field.settings.derived
        }
        self.counts = {name: np.bincount(values) for name, values in self.values.items()}
        if model:
            self.rows = records.under(model.schema).renumbered(self.rows)
            self.is_known = _known_values(model, self.rows)

    def of(self, mask: np.ndarray) -> tuple[DataSummary, ModelSummary | None]:
        picks, fields, known = np.flatnonzero(mask), {}, {}
        for field in self.fields:
            present, distinct = picks[self.first_ids[field.name][picks] > field.offset], 0
            if (values := self.values.get(field.name)) is not None:
                _, places, counts = np.unique(
                    values[present], return_inverse=True, return_counts=True
                )
                distinct = len(counts)
                if self.model and field.has_oov_id and len(present) >= MIN_VALUES:
                    # An unknown value that also occurs outside this subset is new, not misspelt.
                    is_elsewhere = self.counts[field.name][values[present]] > counts[places]
                    known[field.name] = float(
                        np.mean(self.is_known[field.name][present] | is_elsewhere)
                    )
            fields[field.name] = FieldSummary(
                present_share=len(present) / len(picks), distinct=distinct
            )
        rows = take(self.rows, picks)
        rows["weight"] = rows["weight"] + (not rows["weight"].any())
        labels = rows["label"] > 0 if self.binary else rows["label"]
        mean = np.average(labels, weights=rows["weight"])
        data = DataSummary(
            rows=len(picks),
            binary=self.binary,
            label_mean=mean,
            label_deviation=np.average((labels - mean) ** 2, weights=rows["weight"]) ** 0.5,
            fields=fields,
        )
        if not self.model:
            return data, None
        return data, _model_summary(self.task.check_predictions(self.model, rows), {}, known)


def score_agreement(one: Model, other: Model, records: Records, config: Config) -> float:
    """The rank correlation of two models' scores on training rows. It reads no label."""
    samples = (
        sample_rows(records.under(model.schema), ["train"], config) for model in (one, other)
    )
    first, second = map(config.task.check_predictions, (one, other), samples)
    return _rank_correlation(replace(first, labels=second.outputs)).value


def sample_rows(records: Records, splits: Sequence[str], config: Config) -> Rows:
    """Evenly spaced blocks of those splits, weighted as they were before any downsampling."""
    blocks = {split: records.blocks(split) for split in splits}
    stride, parts = -(-sum(map(len, blocks.values())) // SAMPLE_BLOCKS), []
    for split in splits:
        rows = records.read(blocks[split][::stride])
        weights = rows.get("weight", np.ones(len(rows["label"]), np.float32))
        if split == "train":
            weights = np.where(rows["label"] > 0, weights, weights / config.data.keep_negatives)
        parts.append(rows | {"weight": weights})
    return concatenate(parts)


def _rank_correlation(rows: Predictions) -> Estimate:
    """Return the weighted Spearman correlation of outputs and labels, centred within groups."""
    weights, groups = rows.weights, np.zeros(len(rows.labels), int)
    if rows.groups is not None:
        groups = np.unique(rows.groups, return_inverse=True)[1]
    totals = np.maximum(np.bincount(groups, weights), 1e-30)
    scores, labels = (
        ranks - (np.bincount(groups, weights * ranks) / totals)[groups]
        for ranks in map(rankdata, (rows.outputs, rows.labels))
    )
    spread = np.sqrt((weights @ scores**2) * (weights @ labels**2))
    products = scores * labels * (weights.sum() / spread if spread > 1e-6 else 0)
    return weighted_mean(products, weights)


CORRELATION = Metric("the rank correlation with the labels", _rank_correlation)


def degradation(config: Config, changed: Predictions, before: Predictions) -> Comparison | None:
    """Return a comparison in which `changed` is significantly worse than `before`, or None.

    Both come from `Task.check_predictions`. They are compared on rank correlation, and on the
    objective's metric too if the task predicts the label.
    """
    tolerances = {CORRELATION: CORRELATION_TOLERANCE}
    if config.task.predicts_label:  # scores can keep their order and lose their scale
        tolerances[config.task.own_metric] = config.update.tolerance
    for metric, tolerance in tolerances.items():
        result = Comparison(metric, changed, before)
        if result.is_worse(DEGRADATION_SIGMAS, tolerance * abs(result.reference)):
            return result
    return None


def known_value_shares(model: Model, rows: Rows) -> dict[str, float]:
    """For each field, the share of the rows with a value in it that the model has learned."""
    return {name: float(known.mean()) for name, known in _known_values(model, rows).items()}


def _known_values(model: Model, rows: Rows) -> dict[str, np.ndarray]:
    known = {}
    for field in model.schema.fields:
        ids = rows["ids"][:, model.schema.columns([field])["ids"][0]]
        first_value = field.offset + (FIRST_VOCABULARY_ID if field.has_oov_id else 1)
        known[field.name] = (ids >= first_value) & model.table.live[ids]
    return known


def _known_shares(model: Model, rows: Rows) -> dict[str, float]:
    """For each categorical field, the share of its values that are in the vocabulary."""
    shares = {}
    for index, field in enumerate(model.schema.fields):
        ids = rows["ids"][:, np.equal(model.head.fields, index)] - field.offset
        if len(ids := ids[ids > 0]) >= MIN_VALUES and not field.settings.derived:
            live = model.table.live[field.span]
            shares[field.name] = field.settings.known_share(field, ids, live)
    return {name: share for name, share in shares.items() if share is not None}
