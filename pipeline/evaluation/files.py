"""An export's predictions on labelled files, for `evaluate --data` and `update.reference`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pipeline.config import Config
from pipeline.config.loading import changed
from pipeline.errors import AlreadyLearned, UserError
from pipeline.features.fingerprints import MISSING, as_tensor, fingerprint
from pipeline.features.records import concatenate
from pipeline.preprocess import rejects
from pipeline.preprocess.job import class_columns, target_columns
from pipeline.reading.block import FILE_WEIGHT
from pipeline.reading.dictionaries import distinct_of, plain, plain_table
from pipeline.reading.sources import has_weights
from pipeline.runs import configs
from pipeline.runtime import files, listing
from pipeline.runtime.console import say
from pipeline.runtime.process import library_settings
from pipeline.serving.batch import Scorer
from pipeline.serving.exports import Export
from pipeline.serving.reader import Reader
from pipeline.serving.recommending import Recommender
from pipeline.tasks.metrics import Predictions
from pipeline.tasks.retrieval import list_depth, query_results


@library_settings()
def evaluate_export(config: Config, export: Export, patterns: Sequence[str]) -> dict[str, Any]:
    """The metrics of the task that the export was trained for, whatever the config has now."""
    has_config = files.exists(f"{export.folder}/{configs.EXPORT_CONFIG}")
    own = configs.load_config(export.folder) if has_config else config
    if own.train.objective != config.train.objective:
        config = changed(own, {"data": config.data.model_dump(), "train.k": config.train.k})
    return config.task.measure(predict_files(config, export, patterns))


def predict_files(config: Config, export: Export, patterns: Sequence[str]) -> Predictions:
    """Raises `AlreadyLearned` for a file that the export's model was trained on."""
    paths = listing.expand(patterns)
    for path in paths:
        if files.content_digest(path)[1] in export.about["learned"]:
            raise AlreadyLearned(
                f"the model has learned {path}, so its metrics there would be too good. Give "
                "other rows, or a version from before that file"
            )
    if not config.data.weight and has_weights(paths, config.data):
        data = config.data.model_copy(update={"weight": FILE_WEIGHT})
        config = config.model_copy(update={"data": data})
    return config.task.predict_files(_LabelledFiles(config, export, patterns))


@dataclass
class _LabelledFiles:
    config: Config
    export: Export
    patterns: Sequence[str]

    def scores(self) -> Predictions:
        scorer, data, parts = Scorer(self.config, self.export), self.config.data, []
        for table in self._good_rows(scorer):
            weights = plain(table["_weight"]).to_numpy() if data.weight else np.ones(len(table))
            part = {"outputs": scorer.scores(table).astype(float), "weights": weights}
            part["labels"] = plain(table["_label"]).to_numpy()
            parts.append(part | ({"groups": _keys(table["_group"])} if data.group else {}))
        rows: dict[str, Any] = concatenate(parts)
        if data.group:  # a row with no group is a group by itself
            groups = rows["groups"]
            rows["groups"] = np.where(groups == MISSING, np.arange(len(groups)), groups)
        return Predictions(**rows)

    def recommendations(self) -> Predictions:
        recommender = Recommender(self.config, self.export, list_depth(self.config))
        held, table = (
            recommender.held,
            pa.concat_tables(map(plain_table, self._good_rows(recommender))),
        )
        if recommender.data.label:
            table = table.filter(table["_label"].to_numpy() > 0)
        if not len(table):
            raise UserError(f"{', '.join(self.patterns)} has no positive rows")
        known = held.users_of(table["_group"].combine_chunks()) >= 0
        picks = np.flatnonzero(known if known.any() else ~known)
        table = table.take(picks)
        contexts = pd.DataFrame({n: table[n].to_pandas().map(str) for n in recommender.kinds})
        contexts["_group"] = _keys(table["_group"])
        queries = contexts.groupby(list(contexts), sort=False).ngroup().to_numpy()
        firsts = np.unique(queries, return_index=True)[1]
        tops = recommender.in_batches(lambda at: recommender.top_of(table.take(at)).items, firsts)
        top, relevant = np.concatenate(list(tops)), (queries, _keys(table["_item"]))
        catalogue = fingerprint(as_tensor(held["item_names"])).numpy()
        return query_results(top, relevant, catalogue, picks[firsts], self.config.train.k)

    def _good_rows(self, reader: Reader) -> Iterator[pa.Table]:
        """Bad rows are judged as in preprocessing."""
        data, binary, accounts = reader.data, self.config.task.targets.binary, []
        reader.columns += target_columns(data, binary) + class_columns(data, binary)
        for pattern in self.patterns:
            reader.check_keys(pattern)
            for chunk in reader.chunks(pattern):
                for block in reader.read(chunk):
                    accounts.append(rejects.count_rows(block, chunk.path, data))
                    if len(table := block.only(block.good).table):
                        yield table
        rejects.check(accounts, name := ", ".join(self.patterns), data)
        rejected = sum(each.rejected for each in accounts)
        if rejected == sum(each.rows for each in accounts):
            raise UserError(f"{name} has no rows")
        if rejected:
            say("evaluate", f"{rejected:,} rows cannot be read, and are left out")


def _keys(cells: pa.ChunkedArray) -> np.ndarray:
    values, indices = distinct_of(cells)
    return np.asarray(fingerprint(as_tensor(values)).numpy()[indices])
