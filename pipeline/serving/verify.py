"""The checks that an export must pass before it is published."""

from contextlib import suppress
from itertools import chain

import numpy as np
import pyarrow as pa
import tensorflow as tf

from pipeline.config import Config
from pipeline.config.inputs import Inputs
from pipeline.errors import UserError
from pipeline.features.fingerprints import as_tensor, fingerprint
from pipeline.features.schema import columns_of
from pipeline.model.model import Model
from pipeline.preprocess import side_tables
from pipeline.preprocess.encoding import encode_table, prepare_fields, with_crosses
from pipeline.reading import read_files
from pipeline.reading.conversions import as_numbers
from pipeline.reading.dictionaries import plain
from pipeline.reading.times import as_times
from pipeline.runtime import listing
from pipeline.serving import kernel_scoring
from pipeline.serving.exports import Export
from pipeline.serving.requests import WARMUP, Request, example_rows, read_warmup, requests_for
from pipeline.serving.side_tables import Prepared

SAMPLE_ROWS = 64  # a mismatch between the graph and the model shows in few rows
TOLERANCE = 1e-4  # allows for float32 sums that are taken in a different order


def _sample_rows(config: Config, inputs: Inputs) -> Request:
    """Return the first training rows, if readable here, plus rows of OOV and missing values."""
    parts = [example_rows(inputs, 3)]
    for name, cells in parts[0].items():
        cells[-1] = inputs.kinds[name].missing
    with suppress(UserError, StopIteration):
        paths = listing.expand(config.data.train)
        block = next(read_files(paths, config.data, columns_of(inputs.kinds)))
        table = block.table.slice(0, SAMPLE_ROWS).filter(block.good[:SAMPLE_ROWS])
        tensors = {n: k.as_input(plain(table[n].combine_chunks())) for n, k in inputs.kinds.items()}
        parts.insert(0, {name: _as_array(tensor) for name, tensor in tensors.items()})
    return {name: np.concatenate([part[name] for part in parts]) for name in inputs.kinds}


def _as_array(tensor: tf.Tensor) -> np.ndarray:
    cells = tensor.numpy()
    return np.array([cell.decode() for cell in cells], object) if cells.dtype == object else cells


def verify(export: Export, model: Model, config: Config, sides: Prepared) -> None:
    """Check that TF Serving can run the export and that it scores like the quantized `model`."""
    inputs = Inputs(model.schema.settings, config.data.joined_keys)
    rows = _sample_rows(config, inputs)
    sides = {name: sides[name] for name in config.data.joined_keys}
    graph = export.loaded[1].graph_def
    for node in chain(graph.node, *(function.node_def for function in graph.library.function)):
        if (
            "PyFunc" in node.op
            or "Xla" in node.op
            or ("_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b)
        ):
            raise _verification_error(
                f"it holds a Python or XLA op ({node.op}), which TF Serving cannot run"
            )
    try:
        for signature, request in read_warmup(f"{export.folder}/{WARMUP}"):
            export.run(signature, request)
        requests = requests_for(rows, inputs)
        count = len(next(iter(rows.values())))
        first = {name: rows[name][[0] * count] for name in inputs.side("context")}
        for signature in set(export.about["signatures"]) - {"retrieve", "context_vector"}:
            served = export.run(signature, requests[signature])["score"].ravel()
            flat = rows | first if signature == "candidates" else rows
            _compare(
                signature, served, _reference_scores(model, flat, inputs, sides)[: len(served)]
            )
        if primitives := export.about["primitives"]:  # the path that batch scoring takes
            tensors = {name: tf.constant(cells) for name, cells in rows.items()}
            served = kernel_scoring.scores(export.module.shortcut, primitives, tensors, count)
            _compare("batch", served, _reference_scores(model, rows, inputs, sides))
    except tf.errors.OpError as error:
        raise _verification_error(f"a request failed: {error.message[:300]}") from None


def _compare(name: str, served: np.ndarray, expected: np.ndarray) -> None:
    difference = np.abs(served - expected).max()
    if not difference <= TOLERANCE * max(1, np.abs(expected).max()):
        raise _verification_error(
            f"its {name} scores differ from the model's by up to {difference:.2g}"
        )


def _reference_scores(model: Model, rows: Request, inputs: Inputs, sides: Prepared) -> np.ndarray:
    """Score with the preprocessing code, independently of the export's graph."""
    schema, arrays, keys = model.schema, {}, {}
    for field, name in inputs.of.items():
        kind, cells = schema.settings[field], pa.array(rows[name].tolist())
        if kind.table in sides:
            keys[f"_key/{kind.table}"] = fingerprint(as_tensor(cells)).numpy()
        elif kind.reads == "time":
            times = (cell[1:] if cell[:1] == "@" else "" for cell in rows[name])
            dates = as_times(cells, kind.column_to_read(field).form)  # type: ignore[arg-type]
            arrays[field] = np.fmax(as_numbers(pa.array(times))[0], dates)
        else:
            arrays[field] = (
                cells.cast(pa.list_(pa.float32(), *kind.input_shape)) if kind.input_shape else cells
            )
    table = pa.table(
        prepare_fields(pa.table(arrays), {f: schema.settings[f] for f in arrays}) | keys
    )
    for name, side in sides.items():
        table = side_tables.join(table, name, side)
    table = with_crosses(table, schema.settings, schema.crossed_boundaries)
    return np.asarray(model.link(model.logits(encode_table(table, schema.fields))))


def _verification_error(reason: str) -> UserError:
    return UserError(f"the export was not published: {reason}")
