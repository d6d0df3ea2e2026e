"""The checks that an export must pass before it is published."""

from contextlib import suppress
from itertools import chain

import numpy as np
import tensorflow as tf

from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.features.encoder import encode
from pipeline.features.schema import Schema, columns_of
from pipeline.model.model import Model
from pipeline.reading import read_files
from pipeline.reading.coded import plain_table
from pipeline.runtime import listing
from pipeline.serving.exports import Export
from pipeline.serving.requests import Inputs, made_up_rows, read_warmup, requests_for

WARMUP = "assets.extra/tf_serving_warmup_requests"
SAMPLE_ROWS = 64
TOLERANCE = 1e-4


def sample_rows(config: Config, schema: Schema) -> Inputs:
    """The first training rows, if they are on this machine, then unseen and missing values."""
    parts = [made_up_rows(schema, 3)]
    for name, cells in parts[0].items():
        cells[-1] = schema.settings[name].missing
    with suppress(UserError, StopIteration):
        block = next(
            read_files(listing.expand(config.data.train), config.data, columns_of(schema.settings))
        )
        table = plain_table(block.table.slice(0, SAMPLE_ROWS).filter(block.good[:SAMPLE_ROWS]))
        parts.insert(0, {name: table[name].to_numpy() for name in table.column_names})
    with np.errstate(over="ignore"):
        return {
            name: np.concatenate([part[name] for part in parts]).astype(cells.dtype)
            for name, cells in parts[-1].items()
        }


def verify(export: Export, model: Model, rows: Inputs) -> None:
    """`model` holds the numbers that the export should hold."""
    graph = export.loaded[1].graph_def
    for node in chain(graph.node, *(function.node_def for function in graph.library.function)):
        if (
            "PyFunc" in node.op
            or "Xla" in node.op
            or ("_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b)
        ):
            raise _refusal(f"it holds a Python or XLA op ({node.op}), which TF Serving cannot run")
    try:
        for signature, inputs in read_warmup(f"{export.folder}/{WARMUP}"):
            export.run(signature, inputs)
        requests = requests_for(rows, model.schema)
        for signature in set(export.about["signatures"]) - {"retrieve", "context_vector"}:
            inputs = requests[signature]
            served = export.run(signature, inputs)["score"].ravel()
            flat = {name: np.broadcast_to(c.ravel(), served.shape) for name, c in inputs.items()}
            expected = _scores(model, rows if signature == "examples" else flat)
            gap = np.abs(served - expected).max()
            if not gap <= TOLERANCE * max(1, np.abs(expected).max()):
                raise _refusal(f"its {signature} scores are up to {gap:.2g} from the model's")
    except tf.errors.OpError as error:
        raise _refusal(f"a request failed: {error.message[:300]}") from None


def _scores(model: Model, rows: Inputs) -> np.ndarray:
    ids, values = encode(
        model.schema.fields, {name: tf.constant(cells) for name, cells in rows.items()}
    )
    encoded = {"ids": ids.numpy()} | ({} if values is None else {"values": values.numpy()})
    return np.asarray(model.link(model.logits(encoded)))


def _refusal(reason: str) -> UserError:
    return UserError(f"the export was not published: {reason}")
