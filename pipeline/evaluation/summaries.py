"""What the checks of an update compare: summaries of a day's rows, and of a model on them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.stats import rankdata

from pipeline.config import Config
from pipeline.features.records import SPLITS, Records, Rows, concatenate, mean_label
from pipeline.model.model import Model
from pipeline.runs.ledger import DataSummary, FieldSummary, ModelSummary
from pipeline.tasks.metrics import Predictions

SAMPLE_BLOCKS = 256  # about 260,000 rows, evenly spread
MIN_VALUES = 50  # of a field in the sample, for its share of known values to mean anything


def summarize_data(records: Records, config: Config) -> DataSummary:
    """Of all rows of the training files, as they were before negatives were sampled out."""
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
    """On a sample of those splits, which must have rows that the model has not learned."""
    for split in splits:
        model.require_held_out(records, split)
    rows = _sample(records.under(model.schema), splits, config)
    correlated = config.task.contrasts(model, rows)
    return ModelSummary(
        metrics=config.task.measure(config.task.predict_sample(model, records, splits, rows)),
        correlation=_rank_correlation(correlated),
        correlation_error=float(np.linalg.norm(correlated.weights) / correlated.weights.sum()),
        known_shares=_known_shares(model, rows),
    )


def score_agreement(one: Model, other: Model, records: Records, config: Config) -> float:
    """The rank correlation of two models' scores on training rows. It reads no label."""
    samples = (_sample(records.under(model.schema), ["train"], config) for model in (one, other))
    first, second = map(config.task.contrasts, (one, other), samples)
    return _rank_correlation(replace(first, labels=second.outputs))


def _sample(records: Records, splits: Sequence[str], config: Config) -> Rows:
    blocks = {split: records.blocks(split) for split in splits}
    stride, parts = -(-sum(map(len, blocks.values())) // SAMPLE_BLOCKS), []
    for split in splits:
        rows = records.read(blocks[split][::stride])
        weights = rows.get("weight", np.ones(len(rows["label"]), np.float32))
        if split == "train":
            weights = np.where(rows["label"] > 0, weights, weights / config.data.keep_negatives)
        parts.append(rows | {"weight": weights})
    return concatenate(parts)


def _rank_correlation(rows: Predictions) -> float:
    """Spearman's, weighted, and within any groups. It is the same measure for every task."""
    weights, groups = rows.weights, np.zeros(len(rows.labels), int)
    if rows.groups is not None:
        groups = np.unique(rows.groups, return_inverse=True)[1]
    totals = np.maximum(np.bincount(groups, weights), 1e-30)
    scores, labels = (
        ranks - (np.bincount(groups, weights * ranks) / totals)[groups]
        for ranks in map(rankdata, (rows.outputs, rows.labels))
    )
    spread = np.sqrt((weights @ scores**2) * (weights @ labels**2))
    return float(weights @ (scores * labels) / spread) if spread > 1e-6 else 0.0


def _known_shares(model: Model, rows: Rows) -> dict[str, float]:
    """For each categorical field, the share of its values that are in the vocabulary."""
    shares = {}
    for index, field in enumerate(model.schema.fields):
        ids = rows["ids"][:, np.equal(model.head.fields, index)] - field.offset
        if len(ids := ids[ids > 0]) >= MIN_VALUES and not field.settings.derived:
            live = model.table.live[field.span]
            shares[field.name] = field.settings.known_share(field, ids, live)
    return {name: share for name, share in shares.items() if share is not None}
