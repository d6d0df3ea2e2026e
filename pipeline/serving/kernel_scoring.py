"""Scoring many rows with an export, but with the tuned kernels in place of its primitives.

An export with a costly primitive also holds the parts of `serving_default` before and after it.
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

MIN_ROWS, STEP = 1000, 2048
COSTLY = primitives.FieldAwareDots, primitives.WeightedDots, primitives.AttendedProducts


def described(model: Model) -> list[dict[str, Any]]:
    """The model's primitives, if kernels are worth their while."""
    needed = [kernel.primitive for kernel in model.kernels() or ()]
    if not any(isinstance(each, COSTLY) for each in needed):
        return []
    return [
        {"kind": type(each).__name__}
        | {f.name: getattr(each, f.name) for f in fields(each) if f.compare}
        for each in needed
    ]


def saved_parts(
    model: Model,
    tables: ServedTables,
    encode: Encoder,
    trace: Callable,
    inputs: list[tf.TensorSpec],
) -> tf.Module:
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
    kernels, found = [], []
    for settings, own in zip(map(dict, description), parts.own, strict=True):
        primitive = getattr(primitives, settings.pop("kind"))(**settings)
        kernels.append((Kernel(primitive, np.arange(own.shape[0])), own.numpy()))
    for start in range(0, count, STEP):
        rows = parts.before({name: cells[start : start + STEP] for name, cells in inputs.items()})
        slots, results = (rows["indices"].numpy(), rows["values"].numpy()), {}
        for n, (kernel, own) in enumerate(kernels):
            table = xla.as_array(rows[kernel.of])
            count_here, slot_count = slots[0].shape
            out = np.zeros(kernel.shape(count_here, slot_count, table.shape[1]), np.float32)
            kernel.forward(slots, table, own, out)
            results[f"result{n}"] = tf.constant(out)
        found.append(parts.after(results))
    return np.concatenate(found)
