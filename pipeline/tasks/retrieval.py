"""Retrieval from implicit feedback, measured on the lists that `xfm recommend` would give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.features.records import (
    FEATURES,
    Records,
    Rows,
    Targets,
    concatenate,
    features_of,
    shuffled,
)
from pipeline.model import top_k
from pipeline.model.top_k import Seen, Top
from pipeline.runtime.console import say
from pipeline.runtime.libraries import pd
from pipeline.runtime.threads import one_blas_thread, prefetch_map
from pipeline.tasks.base import LabelledFiles, LabelStatistics, Task
from pipeline.tasks.metrics import Metric, Predictions, weighted_mean

if TYPE_CHECKING:
    from pipeline.config import Config
    from pipeline.features.feedback import Feedback
    from pipeline.model.model import Model
    from pipeline.runtime.cluster import Cluster

LONG_LIST = 100
COLUMNS = ("ndcg", "recall", "mrr", f"ndcg@{LONG_LIST}")  # of a query's outputs
# Beyond this many scores, evenly spaced queries stand for all. Validation comes every epoch.
MAX_SCORES = {"validation": 1e9, "test": 5e10}
FULL_SCORE_COST = 300  # in dot products, for a model that is none
MIN_HITS = 5  # fewer queries with any hit are no sign that a model has learned anything
MIN_QUERIES, REPEATS_SAMPLE = 500, 2000

Ranker = Callable[[Rows, Seen], Top]


class Retrieval(Task):
    """Every row is a user choosing an item, and the model ranks the whole catalogue.

    A query is a known user in one context. Its held-out items are relevant, and it counts once.
    """

    targets = Targets(positives_only=True)
    baseline = baseline_description = "popularity"
    predicts_label = scores_rows = False
    refits_on_test = True  # a user's latest rows say the most about what comes next

    @classmethod
    def start(cls, labels: LabelStatistics, config: Config) -> tuple[float, float]:
        return 1, 0

    @classmethod
    def metric_names(cls, config: Config) -> list[str]:
        return list(COLUMNS)

    @property
    def description(self) -> str:
        return f"which {self.config.data.item!r} a {self.config.data.group!r} chooses"

    def available_metrics(self) -> dict[str, Metric]:
        def metric(name: str, column: int) -> Metric:
            key = f"{name}@{self.config.train.k}" if name in ("ndcg", "recall") else name
            return Metric(key, lambda rows: weighted_mean(rows.outputs[:, column], rows.weights))

        return {name: metric(name, column) for column, name in enumerate(COLUMNS)}

    def measure(self, predictions: Predictions) -> dict[str, Any]:
        values = {metric.name: metric(predictions) for metric in self.metrics.values()}
        return {"users": len(predictions.labels)} | values | predictions.extras

    def _predict(self, model: Model, records: Records, split: str, cluster: Cluster) -> Predictions:
        feedback, depth = _history(model, records, split), list_depth(self.config)
        catalogue, sides = feedback.catalogue, model.split
        model.update_head()
        vectors = model.item_vectors(catalogue.rows) if sides.is_dot_product else None

        def rank(rows: Rows, seen: Seen) -> Top:
            if vectors is not None:
                queries = sides.context_vectors(sides.sides(model.gather(rows))[0]).numpy()
                return top_k.of_products(queries, vectors, seen, depth)
            count = len(rows["ids"])
            blocks = np.array_split(np.arange(len(catalogue)), len(catalogue) // top_k.ITEMS + 1)
            items = (np.tile(block, (count, 1)) for block in blocks)
            pairs = (catalogue.paired_with(rows, each, model.item_columns) for each in items)
            return top_k.of_scores((model.logits(p).reshape(count, -1) for p in pairs), seen, depth)

        return self._ranked(rank, feedback, model, records, split)

    def predict_baseline(
        self, model: Model, records: Records, split: str, like: Predictions
    ) -> Predictions:
        """The items with the most users."""
        feedback = _history(model, records, split)
        counts = np.bincount(feedback.items, minlength=len(feedback.catalogue)).astype(np.float32)

        def rank(rows: Rows, seen: Seen) -> Top:
            ones = np.ones((len(rows["ids"]), 1), np.float32)
            return top_k.of_products(ones, counts[:, None], seen, list_depth(self.config))

        return self._ranked(rank, feedback, model, records, split)

    def predict_sample(
        self, model: Model, records: Records, splits: Sequence[str], sample: Rows
    ) -> Predictions:
        return self.predict(model, records, splits[0])

    def check_predictions(self, model: Model, rows: Rows) -> Predictions:
        """There are no negatives, so each row also gets another row's item."""
        swapped = shuffled(rows, model.item_columns)
        outputs = np.concatenate([model.logits(rows), model.logits(swapped)])
        labels = np.repeat([1.0, 0.0], len(rows["label"]))
        return Predictions(outputs, labels, np.tile(rows["weight"], 2))

    def reason_unusable(self, predictions: Predictions) -> str | None:
        hits, queries = np.count_nonzero(predictions.outputs[:, -1]), len(predictions.outputs)
        if hits >= min(MIN_HITS, queries / 2):
            return None
        return (
            f"the lists of {LONG_LIST} items hold a held-out item for only {hits} of {queries:,} "
            f"users. data.item, now {self.config.data.item!r}, must name things that many users "
            "choose, and not orders. If users choose only what they have had before, set "
            "export.exclude_seen: false"
        )

    def predict_files(self, files: LabelledFiles) -> Predictions:
        return files.recommendations()

    def extra_results(self, model: Model, records: Records) -> dict[str, Any]:
        """`repeats`: the share of validation rows whose user had had the item before."""
        if not (self.config.excludes_seen and records.rows("validation")):
            return {}
        feedback, rows = _history(model, records, "validation"), next(records.stream("validation"))
        users = feedback.users.index_of(rows["group"][:REPEATS_SAMPLE])
        items = feedback.catalogue.index_of(rows["item"][:REPEATS_SAMPLE])
        repeats = float(np.mean(feedback.chose(users, items) & (users >= 0) & (items >= 0)))
        if repeats > 0.5:
            say(
                "evaluate",
                f"in {repeats:.0%} of the validation rows a user comes back to an item. Seen items "
                "are left out of the lists, so those count as misses. To recommend them too, set "
                "export.exclude_seen: false",
            )
        return {"repeats": repeats}

    def _ranked(
        self, rank: Ranker, feedback: Feedback, model: Model, records: Records, split: str
    ) -> Predictions:
        rows, config = concatenate(list(records.stream(split))), self.config
        users = feedback.users.index_of(rows["group"])
        known = feedback.counts(users) > 0
        # Where every user is new, as in a split by user, they are all that can be measured.
        picks = np.flatnonzero(known if known.any() else ~known)
        columns = model.schema.columns(model.schema.side("context"))
        contexts = [rows[n][picks][:, columns[n]].view(np.int32) for n in FEATURES if n in rows]
        table = pd.DataFrame(np.hstack(contexts)).assign(user=rows["group"][picks])
        queries = table.groupby(list(table), sort=False).ngroup().to_numpy()
        cost = len(feedback.catalogue) * (1 if model.split.is_dot_product else FULL_SCORE_COST)
        most = max(MAX_SCORES.get(split, MAX_SCORES["validation"]) / cost, MIN_QUERIES)
        queries, skipped = np.divmod(queries, int(np.ceil((queries.max() + 1) / most)))
        queries, picks = queries[skipped == 0], picks[skipped == 0]
        firsts = picks[np.unique(queries, return_index=True)[1]]

        def ranked(batch: np.ndarray) -> np.ndarray:
            whose = users[batch] if config.excludes_seen else np.full(len(batch), -1)
            seen = Seen.of(whose, feedback.starts, feedback.items)
            return rank(features_of(rows, batch), seen).items

        with one_blas_thread():
            batches = np.split(firsts, range(top_k.QUERIES, len(firsts), top_k.QUERIES))
            top = np.concatenate(list(prefetch_map(ranked, batches)))
        relevant = queries, rows["item"][picks]
        return query_results(top, relevant, feedback.catalogue.keys, firsts, config.train.k)


def list_depth(config: Config) -> int:
    return max(config.train.k, LONG_LIST)


def query_results(
    top: np.ndarray,
    relevant: tuple[np.ndarray, np.ndarray],
    catalogue: np.ndarray,
    first_rows: np.ndarray,
    k: int,
) -> Predictions:
    """Each query's `COLUMNS`.

    Args:
        top: each query's list, as indices into `catalogue`, which holds the items' fingerprints.
        relevant: the query and the item's fingerprint of each held-out row.
        first_rows: each query's first row, by which two models' queries are paired.
        k: the cut-off.
    """
    pairs = pd.MultiIndex.from_arrays(relevant).unique()
    count, depth = top.shape
    listed = pd.MultiIndex.from_arrays([np.arange(count).repeat(depth), catalogue[top.ravel()]])
    hits = listed.isin(pairs).reshape(top.shape) & (top >= 0)
    sizes, ranks = np.bincount(pairs.get_level_values(0), minlength=count), np.arange(1, depth + 1)

    def ndcg(cut: int) -> np.ndarray:
        discounts = (ranks <= cut) / np.log2(ranks + 1)
        return np.asarray(hits @ discounts / discounts.cumsum()[np.minimum(sizes, depth) - 1])

    recall, mrr = hits[:, :k].sum(axis=1) / sizes, (hits / ranks)[:, :k].max(axis=1)
    outputs, ones = np.column_stack([ndcg(k), recall, mrr, ndcg(LONG_LIST)]), np.ones(count)
    coverage = len(np.setdiff1d(top[:, :k], -1)) / len(catalogue)
    extras = {"rows": len(relevant[0]), "coverage": coverage}
    return Predictions(outputs, ones, ones, keys=first_rows, extras=extras)


def _history(model: Model, records: Records, split: str) -> Feedback:
    """What users had seen when those rows were new."""
    assert model.feedback
    feedback = model.feedback
    return (feedback.before(split) if feedback.records == records.id else feedback).listed
