"""Side tables inside an export, stored already encoded and looked up by join key."""

import numpy as np
import pyarrow as pa
import tensorflow as tf

from pipeline.config import Config
from pipeline.features.feedback import Feedback
from pipeline.model.model import Model
from pipeline.preprocess.encoding import encode_table
from pipeline.preprocess.items import catalogue_from_side_table
from pipeline.serving.index import KeyIndex
from pipeline.serving.tables import ServedTables

Prepared = dict[str, pa.RecordBatch]  # side tables by name; the last row has the missing values


def current_feedback(model: Model, config: Config, sides: Prepared) -> Feedback | None:
    """Return the model's feedback, restricted to the items that can be recommended now."""
    schema = model.schema
    feedback = model.feedback if config.data.item else None
    if feedback and (name := config.data.catalogue_table):
        kinds = schema.with_columns(config.fields)
        feedback = feedback.among(
            catalogue_from_side_table(sides[name], feedback.catalogue, config.data, kinds, schema)
        )
    return feedback and feedback.listed


class JoinedTable(tf.Module):
    """An in-graph side table, which maps join keys to encoded fields (the encoder's `Join`)."""

    def __init__(
        self, name: str, table: pa.RecordBatch, model: Model, served: ServedTables
    ) -> None:
        super().__init__()
        self.index = KeyIndex(f"table-{name}", {"key": table["_key"].to_numpy()[:-1]})
        self.keys = self.index.keys
        # The index gives 0 for a missing key and 1 for an OOV key. Both get the missing values.
        order = np.arange(-2, len(table) - 1).clip(-1)
        crossed = {part for field in model.schema.fields for part in field.settings.parts}
        stored: dict[str, np.ndarray] = {}
        for field, exported in zip(model.schema.fields, served.schema.fields, strict=True):
            if field.settings.table == name:
                rows = encode_table(pa.table(table), [field])
                rows["ids"] = served.from_model_ids(rows["ids"], model).numpy() - exported.offset
                if field.name in crossed:
                    rows["prepared"] = table[field.name].to_numpy()
                stored |= {f"{field.name}/{part}": rows[part][order] for part in rows}
        self.names = tuple(stored)
        self.columns = [tf.Variable(column, trainable=False) for column in stored.values()]

    def __call__(self, fingerprints: tf.Tensor) -> dict[str, tf.Tensor]:
        rows = self.index(["key"], fingerprints)[0]
        return {name: tf.gather(c, rows) for name, c in zip(self.names, self.columns, strict=True)}
