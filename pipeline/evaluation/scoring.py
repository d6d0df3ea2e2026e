"""Running a model over a split's records."""

import numpy as np

from pipeline.config import Config
from pipeline.evaluation import recommendations
from pipeline.evaluation.metrics import Scored
from pipeline.features.records import BlockRange, Records, Rows, concatenate, take
from pipeline.model.model import Model
from pipeline.runtime.threads import ahead
from pipeline.training.cluster import Cluster

BLOCKS_AT_ONCE, ALONE = 16, Cluster()


def score_split(
    model: Model, records: Records, split: str, config: Config, cluster: Cluster = ALONE
) -> Scored:
    """Each of a cluster's workers scores a share of the blocks, and all get the whole result."""
    records = records.under(model.schema)
    if config.data.implicit:
        return recommendations.by_model(model, records, split, config)

    def score(blocks: list[BlockRange]) -> Rows:
        rows = records.read(blocks)
        kept = {name: rows[name] for name in ("label", "weight", "group") if name in rows}
        return kept | {"output": model.logits(rows)}

    blocks = records.blocks(split)
    low, high = (len(blocks) * n // cluster.size for n in (cluster.index, cluster.index + 1))
    is_idle, blocks = low == high, blocks[low:high] or blocks[:1]
    parts = [
        blocks[start : start + BLOCKS_AT_ONCE] for start in range(0, len(blocks), BLOCKS_AT_ONCE)
    ]
    rows = concatenate(list(ahead(score, parts)))
    if cluster.size > 1:
        rows = concatenate(cluster.exchange_arrays(take(rows, slice(0 if is_idle else None))))
    return as_scored(model, rows["output"], rows, config)


def as_scored(model: Model, logits: np.ndarray, rows: Rows, config: Config) -> Scored:
    return _scored(logits if config.objective.binary else model.link(logits).numpy(), rows)


def evenly_spaced(records: Records, split: str, limit: int) -> tuple[Rows, int]:
    """At most `limit` rows: every n-th of the split. Also returns n."""
    stride, seen, parts = -(-records.rows(split) // limit), 0, []
    for rows in records.stream(split):
        parts.append(take(rows, np.arange(-seen % stride, len(rows["label"]), stride)))
        seen += len(rows["label"])
    return concatenate(parts), stride


def _scored(outputs: np.ndarray, rows: Rows) -> Scored:
    weights = rows.get("weight", np.ones(len(outputs)))
    return Scored(
        outputs.astype(float), rows["label"].astype(float), weights.astype(float), rows.get("group")
    )
