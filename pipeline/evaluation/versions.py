"""`xfm evaluate --data`: an export's metrics on any labelled file. It needs only the export."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import logit

from pipeline.config import Config, load_config, standalone
from pipeline.config.loading import changed
from pipeline.errors import UserError
from pipeline.evaluation.metrics import Scored, measure
from pipeline.evaluation.recommendations import depth_for, scored_lists
from pipeline.features.fingerprints import MISSING, as_tensor, fingerprint
from pipeline.features.records import concatenate
from pipeline.preprocess import rejects
from pipeline.preprocess.job import class_columns, target_columns
from pipeline.reading.block import OWN_WEIGHT
from pipeline.reading.coded import distinct_of, plain, plain_table
from pipeline.reading.sources import has_weights
from pipeline.runtime import files, listing
from pipeline.runtime.console import say
from pipeline.runtime.process import contained
from pipeline.serving.batch import Scorer
from pipeline.serving.exports import Export
from pipeline.serving.reader import Reader
from pipeline.serving.recommending import Recommender

CERTAIN = 30  # the logit of a probability that has been rounded to 0 or 1


@contained()
def evaluate_version(config: Config, patterns: Sequence[str], number: int | None) -> dict[str, Any]:
    folder = Export.of(config, number).folder
    own = load_config(folder) if files.exists(f"{folder}/{standalone.PATH}") else config
    if own.train.objective != config.train.objective:
        config = changed(own, {"data": config.data.model_dump(), "train.k": config.train.k})
    if not config.data.weight and has_weights(listing.expand(patterns), config.data):
        config = config.model_copy(
            update={"data": config.data.model_copy(update={"weight": OWN_WEIGHT})}
        )
    if config.data.implicit:
        return measure(
            _recommended(
                Recommender(config, depth_for(config), False, number), patterns, config.train.k
            ),
            config,
        )
    scorer, parts = Scorer(config, number), []
    for table in _good_rows(scorer, patterns, config.objective.binary):
        scores = scorer.run("serving_default", table, scorer.about["batch_rows"])["score"].astype(
            float
        )
        part = {
            "output": logit(scores).clip(-CERTAIN, CERTAIN) if config.objective.binary else scores
        }
        part["label"] = plain(table["_label"]).to_numpy()
        part["weight"] = (
            plain(table["_weight"]).to_numpy() if config.data.weight else np.ones(len(table))
        )
        parts.append(part | ({"group": _keys(table["_group"])} if config.data.group else {}))
    outputs, labels, weights, *groups = concatenate(parts).values()
    alone = [np.where(each == MISSING, np.arange(len(each)), each) for each in groups]
    return measure(Scored(outputs, labels, weights, next(iter(alone), None)), config)


def _keys(cells: pa.ChunkedArray) -> np.ndarray:
    values, indices = distinct_of(cells)
    return np.asarray(fingerprint(as_tensor(values)).numpy()[indices])


def _good_rows(reader: Reader, patterns: Sequence[str], binary: bool) -> Iterator[pa.Table]:
    """Bad rows are judged as in preprocessing."""
    data, accounts = reader.data, []
    reader.columns += target_columns(data, binary) + class_columns(data, binary)
    for pattern in patterns:
        reader.check_keys(pattern)
        for chunk, block in (
            (c, block) for c in reader.chunks(pattern) for block in reader.read(c)
        ):
            accounts.append(rejects.account_for(block, chunk.path, data))
            if len(table := block.only(block.good).table):
                yield table
    rejects.check(accounts, ", ".join(patterns), data)
    if (rejected := sum(each.rejected for each in accounts)) == sum(each.rows for each in accounts):
        raise UserError(f"{', '.join(patterns)} has no rows")
    if rejected:
        say("evaluate", f"{rejected:,} rows cannot be read, and are left out")


def _recommended(recommender: Recommender, patterns: Sequence[str], k: int) -> Scored:
    held = recommender.held
    table = pa.concat_tables(map(plain_table, _good_rows(recommender, patterns, False)))
    if recommender.data.label:
        table = table.filter(table["_label"].to_numpy() > 0)
    if not len(table):
        raise UserError(f"{', '.join(patterns)} has no positive rows")
    known = held.users_of(table["_group"].combine_chunks()) >= 0
    table = table.filter(known) if known.any() else table
    contexts = pd.DataFrame({name: table[name].to_pandas().map(str) for name in recommender.kinds})
    contexts["_group"] = _keys(table["_group"])
    queries = contexts.groupby(list(contexts), sort=False).ngroup().to_numpy()
    firsts = np.unique(queries, return_index=True)[1]
    tops = recommender.in_batches(lambda rows: recommender.top_of(table.take(rows)).items, firsts)
    keys = fingerprint(as_tensor(held["item_names"])).numpy()
    return scored_lists(np.concatenate(list(tops)), queries, _keys(table["_item"]), keys, k)
