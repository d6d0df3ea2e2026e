"""How fast exports score."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import pandas as pd
from tensorflow.core.protobuf.config_pb2 import CallableOptions

from benchmarks.click_log import NAMES, click_config, log_file
from benchmarks.harness import Lines, main
from pipeline import api
from pipeline.runs.layout import RunFolder
from pipeline.serving.exports import Export

ITEM_FIELDS, CANDIDATES = NAMES[::3], 500
MODELS = os.environ.get("XFM_MODELS", "fm fwfm fvfm fmfm ffm afm nfm hofm deepfm").split()


def _medians(*calls: Callable[[], object], repeats: int = 200) -> list[float]:
    """Microseconds for each call, taken in turn."""
    times = np.zeros((repeats, len(calls)))
    for place in np.ndindex(times.shape):
        started = perf_counter()
        calls[place[1]]()
        times[place] = perf_counter() - started
    return list(np.median(times, axis=0) * 1e6)


def in_session(
    export: Export, signature: str, inputs: dict[str, np.ndarray]
) -> Callable[[], object]:
    """One Session call on ready tensors, as a server makes it: no Python work for each input."""
    session, meta_graph = export.loaded
    names = meta_graph.signature_def[signature]
    feeds = {tensor.name: inputs[name] for name, tensor in names.inputs.items()}

    options = CallableOptions(feed=feeds, fetch=[names.outputs["score"].name])
    return partial(session._make_callable_from_options(options), *feeds.values())


def export_of(name: str) -> Export:
    """Of an interaction, with `deep` in front for a tower."""
    sides: dict[str, Any] = {f"fields__{field}__side": "item" for field in ITEM_FIELDS}
    model: dict[str, Any] = {"interaction": name.removeprefix("deep")}
    model["deep"] = {} if "deep" in name else None
    config = click_config(100_000, None, name=name, model=model, train__epochs=1, **sides)
    shutil.rmtree(RunFolder.of(config).path, ignore_errors=True)
    api.run(config)
    return Export.of(config)


def requests() -> list[dict[str, np.ndarray]]:
    """500 flat rows, the same as one context and its candidates, and one row."""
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
    return [flat, nested, {name: cells[:1] for name, cells in rows.items()}]


def latency() -> Lines:
    """microseconds in a Session: 500 candidates of 13 item and 26 context fields, and one row"""
    flat, nested, one = requests()
    for name in MODELS:
        export = export_of(name)
        slow, fast, row = _medians(
            in_session(export, "serving_default", flat),
            in_session(export, "candidates", nested),
            in_session(export, "serving_default", one),
        )
        yield {"model": name, "flat": slow, "candidates": fast, "ratio": slow / fast, "row": row}


if __name__ == "__main__":
    main(latency)
