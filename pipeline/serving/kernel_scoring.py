"""Batch scoring that runs an export's expensive primitives with compiled kernels.

An export with such a primitive also stores the parts of `serving_default` before and after it,
under the attribute `shortcut`.
"""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
import tensorflow as tf

from fm_layers import primitives
from fm_layers.head import Reduced
from pipeline.features.encoder import Encoder, Tensors
from pipeline.model.model import Model
from pipeline.model.primitives import Kernel
from pipeline.runtime import xla
from pipeline.serving.tables import ServedTables

MIN_ROWS = 1000  # with fewer rows, the kernels do not repay their setup time
BATCH_ROWS = 2048  # bounds the memory of the gathered embeddings
EXPENSIVE = primitives.FieldAwareDots, primitives.WeightedDots, primitives.AttendedProducts


def describe_primitives(model: Model) -> list[dict[str, Any]]:
    """Describe the model's primitives as JSON, or return [] if none of them is expensive."""
    needed = [kernel.primitive for kernel in model.kernels() or ()]
    if not any(isinstance(each, EXPENSIVE) for each in needed):
        return []
    return [
        {"kind": type(each).__name__}
        | {f.name: getattr(each, f.name) for f in fields(each) if f.compare}
        for each in needed
    ]


def trace_parts(
    model: Model,
    tables: ServedTables,
    encode: Encoder,
    trace: Callable,
    inputs: list[tf.TensorSpec],
) -> tf.Module:
    """Trace the graph before and after the primitives. `own` holds their dense weights."""
    kernels = model.kernels() or []

    def before(raw: Tensors) -> Tensors:
        rows = encode(raw)
        ids, indices = tf.unique(tf.reshape(rows["ids"], [-1]))
        weights, factors = tables(ids[:, None])
        return {
            "indices": tf.reshape(indices, tf.shape(rows["ids"])),
            "values": rows.get("values", tf.ones_like(rows["ids"], tf.float32)),
            "weights": weights[:, 0],
            "factors": factors[:, 0],
        }

    def after(results: Tensors) -> tf.Tensor:
        reduced = Reduced({k.primitive: results[f"result{n}"] for n, k in enumerate(kernels)})
        return model.link(model.head.score(reduced))

    sizes = (k.primitive.size(model.table.arrays[k.of].shape[1]) for k in kernels)
    results = [tf.TensorSpec([None, size], name=f"result{n}") for n, size in enumerate(sizes)]
    parts = tf.Module()
    parts.before, parts.after = trace(before, inputs), trace(after, results)
    parts.own = [tf.Variable(model.dense[k.places], trainable=False) for k in kernels]
    return parts


def scores(
    parts: Any, description: list[dict[str, Any]], inputs: Tensors, count: int
) -> np.ndarray:
    """Score `count` rows with the results of `trace_parts` and `describe_primitives`."""
    kernels, batches = [], []
    for settings, own in zip(map(dict, description), parts.own, strict=True):
        primitive = getattr(primitives, settings.pop("kind"))(**settings)
        kernels.append((Kernel(primitive, np.arange(own.shape[0])), own.numpy()))
    for start in range(0, count, BATCH_ROWS):
        rows = parts.before(
            {name: cells[start : start + BATCH_ROWS] for name, cells in inputs.items()}
        )
        slots = rows["indices"].numpy(), rows["values"].numpy()
        results = {}
        for n, (kernel, own) in enumerate(kernels):
            table = xla.as_array(rows[kernel.of])
            row_count, slot_count = slots[0].shape
            out = np.zeros(kernel.shape(row_count, slot_count, table.shape[1]), np.float32)
            kernel.forward(slots, table, own, out)
            results[f"result{n}"] = tf.constant(out)
        batches.append(parts.after(results))
    return np.concatenate(batches)
