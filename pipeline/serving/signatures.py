"""The SavedModel's signatures, which map raw feature values to scores."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from fm_layers.head import Gathered
from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.features import vector
from pipeline.features.encoder import Encoder, Tensors
from pipeline.features.keys import UNKNOWN
from pipeline.features.kind import FieldKind
from pipeline.features.schema import Field
from pipeline.model.explanation import contributions
from pipeline.model.model import Model
from pipeline.serving import kernel_scoring
from pipeline.serving.retrieval import ExportedCatalogue
from pipeline.serving.side_tables import JoinedTable, Prepared, current_feedback
from pipeline.serving.tables import ServedTables


class Signatures:
    """Builds and saves the signatures. `served` is `model` with its weights quantized."""

    def __init__(self, model: Model, served: Model, config: Config, side_tables: Prepared) -> None:
        self.tables = tables = ServedTables(model, config.export.precision)
        self.model, self.head = model, model.update_head()
        self.fields = tables.schema.fields
        keys = config.data.joined_keys
        self.top_k = config.export.top_k
        self.joined = {name: JoinedTable(name, side_tables[name], model, tables) for name in keys}
        self.encode = Encoder(tables.schema, keys, self.joined)
        self.inputs = self.encode.inputs
        self.retrieval = None
        self.context, self.items = map(self.inputs.side, ("context", "item"))
        self.user = (
            self.inputs.input_for_column(str(config.data.group)) if config.has_users else None
        )
        self.excludes_seen = config.excludes_seen
        if feedback := current_feedback(model, config, side_tables):
            to_export_ids = partial(tables.from_model_ids, model=model)
            self.retrieval = ExportedCatalogue(served, feedback, to_export_ids, self._look_up)

    def serving_default(self, raw: Tensors) -> Tensors:
        return {"score": self.model.link(self.head(*self._gather(raw)))}

    def examples(self, raw: Tensors) -> Tensors:
        """Score serialized `tf.train.Example`s."""
        kinds = self.inputs.kinds
        records = tf.raw_ops.EnsureShape(input=raw["examples"], shape=[None])
        parsed = tf.io.parse_example(records, {name: kinds[name].feature_spec() for name in kinds})
        return self.serving_default(
            {name: kinds[name].from_example(parsed[name]) for name in kinds}
        )

    def candidates(self, raw: Tensors) -> Tensors:
        """Score several candidate items for each context."""
        context = self._gather(raw, "context")
        name, kind = next(iter(self.items.items()))
        first = tf.raw_ops.EnsureShape(input=raw[name], shape=[None, None, *kind.input_shape])
        count = tf.shape(first)[1]
        items = self._gather(raw, "item", tf.stack([tf.shape(context.factors)[0], count]))
        return {"score": self.model.link(self.model.split.candidates(context, items, count))}

    def explain(self, raw: Tensors) -> Tensors:
        rows = self.encode(raw)
        return explained(self.model, self.fields, rows["ids"], self._look_up(rows))

    def retrieve(self, raw: Tensors) -> Tensors:
        assert self.retrieval
        users = raw[self.user] if self.user and self.excludes_seen else None
        return self.retrieval.top(self._gather(raw, "context"), users, self.top_k)

    def context_vector(self, raw: Tensors) -> Tensors:
        return {"vector": self.model.split.context_vectors(self._gather(raw, "context"))}

    def save(self, folder: str) -> list[str]:
        """Write the SavedModel, and return the names of its signatures."""
        flat = _specs(self.inputs.kinds, [None])
        traced = {
            "serving_default": _trace(self.serving_default, flat),
            "examples": _trace(self.examples, [tf.TensorSpec([None], tf.string, "examples")]),
            "explain": _trace(self.explain, flat),
        }
        context = _specs(self.context, [None])
        if self.context and self.items:
            traced["candidates"] = _trace(
                self.candidates, context + _specs(self.items, [None, None])
            )
        root = tf.Module()
        if kernel_scoring.describe_primitives(self.model):
            root.shortcut = kernel_scoring.trace_parts(
                self.model, self.tables, self.encode, _trace, flat
            )
        if retrieval := self.retrieval:
            root.retrieval, root.users = retrieval.arrays, retrieval.index
            root.link = _trace(
                lambda raw: self.model.link(raw["logits"]),
                [tf.TensorSpec([None, None], name="logits")],
            )
            root.for_rows = _trace(
                lambda raw: retrieval.for_context(self._gather(raw, "context")), context
            )
            if self.user and "context/ids" in retrieval.arrays:
                places = [tf.TensorSpec([None], tf.int32, "places")]
                root.for_users = _trace(lambda raw: retrieval.for_users(raw["places"]), places)
        if retrieval and self.model.split.is_dot_product:
            needs_user = self.excludes_seen and self.user not in self.context
            user = [tf.TensorSpec([None], tf.string, self.user)] if needs_user else []
            traced["retrieve"] = _trace(self.retrieve, context + user)
            traced["context_vector"] = _trace(self.context_vector, context)
        # Only plain variables are tracked: a Keras 3 layer in a tf.Module fails in a Session.
        root.indexes = [*self.tables.indexes, *(table.index for table in self.joined.values())]
        root.stored = [
            *self.tables.variables,
            *(variable for table in self.joined.values() for variable in table.variables),
            *(variable.value for variable in self.head.weights),
            *([self.retrieval.index.keys] if self.retrieval else ()),
        ]
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        try:
            tf.saved_model.save(root, folder, traced, options)
        except tf.errors.OpError as error:
            raise UserError(f"cannot write the export: {error.message}") from None
        return list(traced)

    def _gather(
        self, raw: Tensors, side: str | None = None, shape: tf.Tensor | None = None
    ) -> Gathered:
        return self._look_up(self.encode(raw, side, shape), side)

    def _look_up(self, rows: Tensors, side: str | None = None) -> Gathered:
        fields = self.tables.schema.side(side) if side else self.fields
        return Gathered(*vector.gather(rows, fields, self.tables))


def explained(model: Model, fields: list[Field], ids: tf.Tensor, rows: Gathered) -> Tensors:
    """Return the outputs of the `explain` signature: the logit's terms and the OOV counts."""
    parts = contributions(
        model.head, Gathered(*(p if p is None else tf.convert_to_tensor(p) for p in rows))
    )
    unknown = [f.offset + UNKNOWN if f.has_oov_id else -1 for f in fields]
    slot_fields = list(model.head.fields)
    membership = np.eye(len(fields), dtype=np.float32)[slot_fields]
    parts["unknown"] = tf.cast(ids == np.array(unknown)[slot_fields], tf.float32) @ membership
    # Repeated for each row, since every output of a batched request needs the same first dimension.
    names = tf.tile([[field.name for field in fields]], [tf.size(parts["logit"]), 1])
    return parts | {"score": model.link(parts["logit"]), "field_names": names}


def _specs(inputs: dict[str, FieldKind], shape: list[None]) -> list[tf.TensorSpec]:
    return [
        tf.TensorSpec([*shape, *k.input_shape], k.input_dtype, name) for name, k in inputs.items()
    ]


def _trace(function: Callable[[Tensors], Any], specs: list[tf.TensorSpec]) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(
        {spec.name: spec for spec in specs}
    )
