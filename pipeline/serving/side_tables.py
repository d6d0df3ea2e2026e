"""Side tables as an export holds them: already encoded, and found by their keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import tensorflow as tf

from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.features.feedback import Feedback
from pipeline.features.records import Records
from pipeline.features.schema import Schema
from pipeline.model.model import Model
from pipeline.preprocess import side_tables
from pipeline.preprocess.encoding import encode_table
from pipeline.preprocess.items import listed_in
from pipeline.runs import digests
from pipeline.serving.index import KeyIndex
from pipeline.serving.tables import ServedTables

Prepared = dict[str, pa.RecordBatch]


@contextmanager
def current_tables(
    config: Config, schema: Schema, records: Records | None, force: bool
) -> Iterator[Prepared]:
    """Those of the records, unless their files have changed since."""
    names = list(filter(None, {*config.data.joined_keys, config.data.catalogue_table}))
    known = {name: side_tables.read(records.folder, name) for name in names} if records else {}
    if not names or (records and digests.of_tables(config) in (None, records.source["tables"])):
        yield known
        return
    with TemporaryDirectory() as folder:
        for name in names:
            side_tables.prepare(name, config.data, schema.with_columns(config.fields), folder)
        tables = {name: side_tables.read(folder, name) for name in names}
        for name, old in () if force else known.items():
            found = side_tables.find(tables[name], old["_key"].to_numpy()[:-1])
            if (lost := np.mean(found == len(tables[name]) - 1)) > 0.5:
                raise UserError(
                    f"the export is withheld: the table {name} has lost {lost:.0%} of its keys. If "
                    "that is right, use `xfm update --force`"
                )
        yield tables


def current_feedback(model: Model, config: Config, sides: Prepared) -> Feedback | None:
    """The model's, with only the items that can be recommended now."""
    feedback, schema = model.feedback if config.data.item else None, model.schema
    if feedback and (name := config.data.catalogue_table):
        kinds = schema.with_columns(config.fields)
        feedback = feedback.among(
            listed_in(sides[name], feedback.catalogue, config.data, kinds, schema)
        )
    return feedback and feedback.listed


class JoinedTable(tf.Module):
    """A `Join` for the encoder."""

    def __init__(
        self, name: str, table: pa.RecordBatch, model: Model, served: ServedTables
    ) -> None:
        super().__init__()
        self.index = KeyIndex(f"table-{name}", {"key": table["_key"].to_numpy()[:-1]})
        self.keys = self.index.keys
        # The index gives 0 for no key and 1 for an unknown one, and both get the missing values.
        order = np.arange(-2, len(table) - 1).clip(-1)
        crossed = {part for field in model.schema.fields for part in field.settings.parts}
        stored: dict[str, np.ndarray] = {}
        for field, ours in zip(model.schema.fields, served.schema.fields, strict=True):
            if field.settings.table == name:
                rows = encode_table(pa.table(table), [field])
                rows["ids"] = served.from_model_ids(rows["ids"], model).numpy() - ours.offset
                rows |= {"prepared": table[field.name].to_numpy()} if field.name in crossed else {}
                stored |= {f"{field.name}/{part}": rows[part][order] for part in rows}
        self.names = tuple(stored)
        self.columns = [tf.Variable(column, trainable=False) for column in stored.values()]

    def __call__(self, fingerprints: tf.Tensor) -> dict[str, tf.Tensor]:
        rows = self.index(["key"], fingerprints)[0]
        return {name: tf.gather(c, rows) for name, c in zip(self.names, self.columns, strict=True)}
