"""How fast exports score."""

import shutil
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from benchmarks.click_log import NAMES, click_config, log_file
from benchmarks.harness import FOLDER, Lines, main, trained_of, xfm
from pipeline import api
from pipeline.features.encoder import Encoder
from pipeline.features.schema import Schema
from pipeline.model.model import Model
from pipeline.serving.exports import Export
from pipeline.serving.tables import ServedTables

ITEM_FIELDS, CANDIDATES = NAMES[::3], 500


def _medians(*calls: Callable[[], object], repeats: int = 500) -> list[float]:
    """Microseconds for each call, taken in turn."""
    times = np.zeros((repeats, len(calls)))
    for place in np.ndindex(times.shape):
        started = perf_counter()
        calls[place[1]]()
        times[place] = perf_counter() - started
    return list(np.median(times, axis=0) * 1e6)


def _request(export: Export, signature: str, inputs: dict[str, np.ndarray]) -> Callable[[], object]:
    """One Session call on ready tensors, as a server makes it: no Python work for each input."""
    session, meta_graph = export.loaded
    names = meta_graph.signature_def[signature]
    feeds = {tensor.name: inputs[name] for name, tensor in names.inputs.items()}

    options = CallableOptions(feed=feeds, fetch=[names.outputs["score"].name])
    return partial(session._make_callable_from_options(options), *feeds.values())


def _table_per_field(model: Model, folder: str) -> Export:
    """The same model in the usual layout: each field is encoded and looked up by itself."""
    served, head, root = ServedTables(model, "float32"), model.update_head(), tf.Module()
    fields, root.indexes, root.keys = served.schema.fields, served.indexes, served.keys
    root.head = [variable.value for variable in head.weights]
    root.tables = [
        [tf.Variable(table[field.span]) for field in fields]
        for table in model.values_of(served.sources)
    ]

    def score(raw: dict[str, Any]) -> dict[str, Any]:
        ids = [Encoder(Schema.of([field]))(raw)["ids"] for field in fields]
        found = (tf.concat(list(map(tf.gather, tables, ids)), 1) for tables in root.tables)
        return {"score": model.link(head(*found))}

    specs = {
        field.name: tf.TensorSpec([None], field.settings.input_dtype, field.name)
        for field in fields
    }
    tf.saved_model.save(
        root, folder, tf.function(score, autograph=False).get_concrete_function(specs)
    )
    return Export(folder)


def latency() -> Lines:
    """microseconds in a Session: 500 candidates of 13 item and 26 context fields, and one row"""
    sides: dict[str, Any] = {f"fields__{name}__side": "item" for name in ITEM_FIELDS}
    frame = pd.read_csv(
        log_file(100_000), sep="\t", nrows=CANDIDATES, dtype=dict.fromkeys(NAMES[13:], str)
    )
    rows = {
        name: frame[name].to_numpy("f4")
        if name[0] == "i"
        else frame[name].fillna("").str.encode("utf-8").to_numpy()
        for name in NAMES
    }
    nested = {
        name: cells[None] if name in ITEM_FIELDS else cells[:1] for name, cells in rows.items()
    }
    flat = {name: np.resize(cells, CANDIDATES) for name, cells in nested.items()}
    one = {name: cells[:1] for name, cells in rows.items()}
    for name, deep in (("fm", None), ("deepfm", {})):
        config = click_config(100_000, None, name=name, model__deep=deep, train__epochs=1, **sides)
        api.run(config)
        export = Export.of(config)
        usual = _table_per_field(trained_of(config).model, str(FOLDER / "per-field"))
        slow, fast = _medians(
            _request(export, "serving_default", flat), _request(export, "candidates", nested)
        )
        apart, shared = _medians(
            *(_request(each, "serving_default", one) for each in (usual, export))
        )
        yield {
            "model": name,
            "flat": slow,
            "candidates": fast,
            "ratio": slow / fast,
            "row, table per field": apart,
            "row": shared,
            "row ratio": apart / shared,
        }


def batch() -> Lines:
    """whole commands on 1,000,000 rows"""
    config = click_config(
        1_000_000,
        train__epochs=1,
        data__validation=None,
        data__test=None,
        workdir=str(FOLDER / "batch"),
    )
    shutil.rmtree(config.workdir, ignore_errors=True)
    preprocess = xfm("preprocess", config)
    xfm("run", config)
    predict = xfm("predict", config, config.data.train[0], "--output", FOLDER / "scores.csv")
    yield {
        "preprocess s": preprocess.seconds,
        "predict s": predict.seconds,
        "ratio": predict.seconds / preprocess.seconds,
        "predict GB": predict.peak_gb,
    }


if __name__ == "__main__":
    main(latency, batch)
