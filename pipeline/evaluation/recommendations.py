"""Metrics of implicit data, from the lists that `xfm recommend` would give.

A query is a known user in one context. Its held-out items are relevant, and each query counts once.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from pipeline.config import Config
from pipeline.evaluation.metrics import Scored
from pipeline.features.feedback import Feedback
from pipeline.features.records import FEATURES, Records, Rows, concatenate, features_of
from pipeline.model import top_k
from pipeline.model.model import Model
from pipeline.model.top_k import Seen, Top
from pipeline.runtime.threads import ahead, one_blas_thread
from pipeline.training.objectives.base import LONG_LIST

# Beyond this many scores, evenly spaced queries stand for all. Validation comes every epoch.
PRODUCTS = {"validation": 1e9, "test": 5e10}
SLOWER = 300  # a score that is no dot product
FEWEST_QUERIES, SAMPLE = 500, 2000

Ranker = Callable[[Rows, Seen], Top]


def depth_for(config: Config) -> int:
    return max(config.train.k, LONG_LIST)


def scored_lists(
    top: np.ndarray, queries: np.ndarray, items: np.ndarray, keys: np.ndarray, k: int
) -> Scored:
    """From each query's list, as places among `keys`, and the relevant queries and item keys."""
    relevant = pd.DataFrame({"query": queries, "item": items}).drop_duplicates()
    count, depth = top.shape
    listed = pd.MultiIndex.from_arrays([np.arange(count).repeat(depth), keys[top.ravel()]])
    hits = listed.isin(pd.MultiIndex.from_frame(relevant)).reshape(top.shape) & (top >= 0)
    sizes, ranks = np.bincount(relevant["query"], minlength=count), np.arange(1, depth + 1)

    def ndcg(cut: int) -> np.ndarray:
        discounts = (ranks <= cut) / np.log2(ranks + 1)
        return np.asarray(hits @ discounts / discounts.cumsum()[np.minimum(sizes, depth) - 1])

    results = (
        ndcg(k),
        hits[:, :k].sum(axis=1) / sizes,
        (hits / ranks)[:, :k].max(axis=1),
        ndcg(LONG_LIST),
    )
    coverage, ones = len(np.setdiff1d(top[:, :k], -1)) / len(keys), np.ones(count)
    return Scored(np.column_stack(results), ones, ones, None, coverage, len(queries))


def by_model(model: Model, records: Records, split: str, config: Config) -> Scored:
    feedback, k = _known(model, records, split, config), depth_for(config)
    catalogue, sides = feedback.catalogue, model.split
    if sides.is_dot_product:
        model.update_head()
        vectors = model.item_vectors(catalogue.rows)

        def rank(rows: Rows, seen: Seen) -> Top:
            queries = sides.context_vectors(sides.sides(model.gather(rows))[0]).numpy()
            return top_k.of_products(queries, vectors, seen, k)

    else:

        def rank(rows: Rows, seen: Seen) -> Top:
            count = len(rows["ids"])
            blocks = np.array_split(np.arange(len(catalogue)), len(catalogue) // top_k.ITEMS + 1)
            paired = (
                catalogue.paired_with(rows, np.tile(b, (count, 1)), model.item_columns)
                for b in blocks
            )
            return top_k.of_scores(
                (model.logits(each).reshape(count, -1) for each in paired), seen, k
            )

    return _ranked(rank, feedback, model, records, split, config)


def by_popularity(model: Model, records: Records, split: str, config: Config) -> Scored:
    """The baseline: the items with the most users."""
    feedback = _known(model, records, split, config)
    counts = np.bincount(feedback.items, minlength=len(feedback.catalogue)).astype(np.float32)

    def rank(rows: Rows, seen: Seen) -> Top:
        ones = np.ones((len(rows["ids"]), 1), np.float32)
        return top_k.of_products(ones, counts[:, None], seen, depth_for(config))

    return _ranked(rank, feedback, model, records, split, config)


def repeat_share(model: Model, records: Records, split: str, config: Config) -> float:
    """Of some of those rows, the share whose user had had the item before."""
    feedback, rows = _known(model, records, split, config), next(iter(records.stream(split)))
    users, items = feedback.users.index_of(rows["group"]), feedback.catalogue.index_of(rows["item"])
    starts, ends, seen = Seen.of(users[:SAMPLE], feedback.starts, feedback.items)
    return float(np.mean([i in seen[s:e] for i, s, e in zip(items, starts, ends, strict=False)]))


def _known(model: Model, records: Records, split: str, config: Config) -> Feedback:
    """What had been seen when those rows were new."""
    assert model.feedback
    feedback = model.feedback.completed(records, config)
    return (feedback.before(split) if feedback.records == records.id else feedback).listed


def _ranked(
    rank: Ranker, feedback: Feedback, model: Model, records: Records, split: str, config: Config
) -> Scored:
    rows = concatenate(list(records.stream(split)))
    users = feedback.users.index_of(rows["group"])
    known = feedback.counts(users) > 0
    # Where every user is new, as in a split by user, they are all that can be measured.
    picks = np.flatnonzero(known if known.any() else ~known)
    columns = model.schema.columns(model.schema.side("context"))
    contexts = [
        rows[name][picks][:, columns[name]].view(np.int32) for name in FEATURES if name in rows
    ]
    table = pd.DataFrame(np.hstack(contexts)).assign(user=rows["group"][picks])
    queries = table.groupby(list(table), sort=False).ngroup().to_numpy()
    cost = len(feedback.catalogue) * (1 if model.split.is_dot_product else SLOWER)
    most = max(PRODUCTS.get(split, PRODUCTS["validation"]) / cost, FEWEST_QUERIES)
    queries, skipped = np.divmod(queries, int(np.ceil((queries.max() + 1) / most)))
    queries, picks = queries[skipped == 0], picks[skipped == 0]
    firsts = picks[np.unique(queries, return_index=True)[1]]

    def ranked(batch: np.ndarray) -> np.ndarray:
        whose = users[batch] if config.excludes_seen else np.full(len(batch), -1)
        return rank(features_of(rows, batch), Seen.of(whose, feedback.starts, feedback.items)).items

    with one_blas_thread():
        batches = np.split(firsts, range(top_k.QUERIES, len(firsts), top_k.QUERIES))
        top = np.concatenate(list(ahead(ranked, batches)))
    return scored_lists(top, queries, rows["item"][picks], feedback.catalogue.keys, config.train.k)
