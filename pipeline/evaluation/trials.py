"""What the checks of an update measure: a day's data, and a model on rows that are new to it."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

from pipeline.config import Config
from pipeline.evaluation.metrics import Scored, measure
from pipeline.evaluation.scoring import as_scored, score_split
from pipeline.features.records import SPLITS, Records, Rows, concatenate, mean_label, shuffled
from pipeline.model.model import Model
from pipeline.runs.ledger import DataSummary, FieldSummary, Trial

TRIAL_BLOCKS = 256  # about 260,000 rows, evenly spread
MIN_VALUES = 50


def summarise(records: Records, config: Config) -> DataSummary:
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


def try_model(model: Model, records: Records, splits: Sequence[str], config: Config) -> Trial:
    """On an even sample of those splits, which must have rows."""
    rows = _sample(records.under(model.schema), splits, config)
    if config.data.implicit:
        metrics = measure(score_split(model, records, splits[0], config), config)
        scored = _against_other_rows_items(model, rows)
    else:
        scored = as_scored(model, model.logits(rows), rows, config)
        metrics = measure(scored, config)
    weights = scored.weights
    return Trial(
        metrics=metrics,
        correlation=_rank_correlation(scored, within_groups=config.train.ranks),
        correlation_error=float(np.linalg.norm(weights) / weights.sum()),
        known_shares=_known_shares(model, rows),
    )


def _sample(records: Records, splits: Sequence[str], config: Config) -> Rows:
    blocks = {split: records.blocks(split) for split in splits}
    stride, parts = -(-sum(map(len, blocks.values())) // TRIAL_BLOCKS), []
    for split in splits:
        rows = records.read(blocks[split][::stride])
        weights = rows.get("weight", np.ones(len(rows["label"]), np.float32))
        if split == "train":
            weights = np.where(rows["label"] > 0, weights, weights / config.data.keep_negatives)
        parts.append(rows | {"weight": weights})
    return concatenate(parts)


def _against_other_rows_items(model: Model, rows: Rows) -> Scored:
    """Implicit data has no negatives, so each row is also given the item of a random other."""
    count, swapped = len(rows["label"]), shuffled(rows, model.item_columns)
    outputs = np.concatenate([model.logits(rows), model.logits(swapped)])
    return Scored(outputs, np.repeat([1.0, 0.0], count), np.tile(rows["weight"], 2))


def _rank_correlation(scored: Scored, within_groups: bool) -> float:
    """Spearman's, weighted. Unlike a loss, it is the same measure under every objective."""
    weights, units = scored.weights, np.zeros(len(scored.labels), int)
    if within_groups and scored.groups is not None:
        units = np.unique(scored.groups, return_inverse=True)[1]
    totals = np.maximum(np.bincount(units, weights), 1e-30)
    scores, labels = (
        ranks - (np.bincount(units, weights * ranks) / totals)[units]
        for ranks in map(rankdata, (scored.outputs, scored.labels))
    )
    spread = np.sqrt((weights @ scores**2) * (weights @ labels**2))
    return float(weights @ (scores * labels) / spread) if spread > 1e-6 else 0.0


def _known_shares(model: Model, rows: Rows) -> dict[str, float]:
    """For each field of categories, the share of its values that the model has learned."""
    shares = {}
    for index, field in enumerate(model.schema.fields):
        ids = rows["ids"][:, np.equal(model.head.fields, index)] - field.offset
        if len(ids := ids[ids > 0]) >= MIN_VALUES and not field.settings.derived:
            live = model.table.live[field.span]
            shares[field.name] = field.settings.known_share(field, ids, live)
    return {name: share for name, share in shares.items() if share is not None}
