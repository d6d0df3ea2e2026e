"""Running a model over a split's records."""

from collections.abc import Callable

import numpy as np

from pipeline.config import Config
from pipeline.evaluation.metrics import Scored
from pipeline.features.feedback import Feedback
from pipeline.features.records import BlockRange, Records, Rows, concatenate, take
from pipeline.model.model import Model
from pipeline.runtime.threads import ahead

BLOCKS_AT_ONCE = 16
CATALOGUE_ROWS = 20_000  # ranking all items is costly, so only this many rows are measured
SCORES_AT_ONCE = 1 << 22
NOT_IN_CATALOGUE = 1e30


def score_split(
    model: Model, records: Records, split: str, config: Config, feedback: Feedback | None = None
) -> Scored:
    """Implicit data is ranked in the catalogue of `feedback`; by default, in the records' own."""
    records = records.under(model.schema)
    if config.data.implicit:
        feedback = feedback or Feedback.of(records)
        return _rank_in_catalogue(_catalogue_scorer(model, feedback), feedback, records, split)

    def score(blocks: list[BlockRange]) -> Rows:
        rows = records.read(blocks)
        kept = {name: rows[name] for name in ("label", "weight", "group") if name in rows}
        return kept | {"output": model.logits(rows)}

    blocks = records.blocks(split)
    parts = [
        blocks[start : start + BLOCKS_AT_ONCE] for start in range(0, len(blocks), BLOCKS_AT_ONCE)
    ]
    rows = concatenate(list(ahead(score, parts)))
    return as_scored(model, rows["output"], rows, config)


def as_scored(model: Model, logits: np.ndarray, rows: Rows, config: Config) -> Scored:
    return _scored(logits if config.objective.binary else model.link(logits).numpy(), rows)


def rank_by_popularity(records: Records, split: str) -> Scored:
    """The baseline for implicit data."""
    feedback = Feedback.of(records)
    counts = feedback.catalogue.counts.astype(np.float32)
    return _rank_in_catalogue(
        lambda rows: np.tile(counts, (len(rows["ids"]), 1)), feedback, records, split
    )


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


def _rank_in_catalogue(
    scorer: Callable[[Rows], np.ndarray], feedback: Feedback, records: Records, split: str
) -> Scored:
    """Each row's item among all items, less the user's other training items. Ties count against."""
    rows, _ = evenly_spaced(records, split, CATALOGUE_ROWS)
    users, items = feedback.user_index(rows["group"]), feedback.catalogue.index_of(rows["item"])
    ranks, step = np.empty(len(items)), max(SCORES_AT_ONCE // len(feedback.catalogue), 1)
    for start in range(0, len(items), step):
        part = slice(start, start + step)
        scores = scorer(take(rows, part))
        ahead = ~(scores < scores[np.arange(len(scores)), items[part], None])
        for row, (user, item) in enumerate(zip(users[part], items[part], strict=True)):
            ahead[row, feedback.items_of(user)] = False
            ahead[row, item] = True
        ranks[part] = ahead.sum(axis=1)
    return _scored(np.where(items < 0, NOT_IN_CATALOGUE, ranks), rows)


def _catalogue_scorer(model: Model, feedback: Feedback) -> Callable[[Rows], np.ndarray]:
    """A function from rows to the scores of every item in each row's context."""
    catalogue, split = feedback.catalogue, model.split
    if split.is_dot_product:
        model.update_head()
        items = split.item_vectors(model.gather(catalogue.rows, "item"))
        return lambda rows: (
            split.context_vectors(split.sides(model.gather(rows))[0]) @ np.transpose(items)
        ).numpy()

    def score_each(rows: Rows) -> np.ndarray:
        every_item = np.arange(len(catalogue))[None]
        contexts = (take(rows, slice(row, row + 1)) for row in range(len(rows["ids"])))
        return np.stack(
            [
                model.logits(catalogue.paired_with(context, every_item, model.item_columns))
                for context in contexts
            ]
        )

    return score_each
