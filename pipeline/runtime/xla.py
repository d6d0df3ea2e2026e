"""Calling compiled functions on NumPy arrays, at little cost for each call."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

CPU = "/device:CPU:0"
_compiled: dict[bytes, Any] = {}  # XLA never frees a program, so equal ones are compiled once


@cache
def accelerator() -> str:
    """The first device that is no plain CPU, if there is one."""
    others = (
        device.name for device in tf.config.list_logical_devices() if device.device_type != "CPU"
    )
    return next(others, CPU)


def compile_for(function: Callable[..., Any], inputs: Sequence[np.ndarray]) -> Any:
    """A function from tensors like these arrays to a list of tensors."""
    specs = [tf.TensorSpec(array.shape, array.dtype) for array in inputs]
    traced = tf.function(function, jit_compile=True, autograph=False).get_concrete_function(*specs)
    return (
        traced if traced.captured_inputs else _compiled.setdefault(_shape_of(traced.graph), traced)
    )


def _shape_of(graph: Any) -> bytes:
    """A digest of what a graph computes, whatever its ops are named."""
    numbers, digest = (
        {op.name: at for at, op in enumerate(graph.get_operations())},
        hashlib.sha256(),
    )
    for op in graph.get_operations():
        digest.update(
            repr([op.type, *((numbers[t.op.name], t.value_index) for t in op.inputs)]).encode()
        )
        for name, value in sorted(op.node_def.attr.items()):
            if not name.startswith("_"):
                digest.update(name.encode() + value.SerializeToString(deterministic=True))
    digest.update(repr([numbers[output.op.name] for output in graph.outputs]).encode())
    return digest.digest()


def run(compiled: Any, tensors: Sequence[tf.Tensor], device: str) -> list[np.ndarray]:
    # The public call checks its arguments every time, and takes twice as long for a small batch.
    call_flat = getattr(getattr(compiled, "inference_fn", None), "call_flat", None)
    with tf.device(device) if accelerator() != CPU else nullcontext():
        outputs = (
            call_flat(*tensors, *compiled.captured_inputs) if call_flat else compiled(*tensors)
        )
    return list(map(as_array, outputs))


def as_array(tensor: tf.Tensor) -> np.ndarray:
    """With the tensor's own memory, if all is on the CPU."""
    return np.asarray(memoryview(tensor) if accelerator() == CPU else tensor.numpy())


class Call:
    """A function of arrays that start on a cache line, and whose contents change between calls."""

    def __init__(self, function: Any, inputs: list[np.ndarray], device: str) -> None:
        """`function` may be another `Call`."""
        is_call = isinstance(function, Call)
        self.compiled: Any = function.compiled if is_call else compile_for(function, inputs)
        self.inputs, self.device = inputs, device
        self.views = list(map(view, inputs)) if device == CPU else []

    def __call__(self) -> list[np.ndarray]:
        # TensorFlow keeps a tensor's copy on a device, so there each call needs new tensors.
        return run(self.compiled, self.views or list(map(tf.constant, self.inputs)), self.device)


def view(array: np.ndarray) -> tf.Tensor:
    return (
        tf.experimental.dlpack.from_dlpack(array.__dlpack__()) if array.size else tf.constant(array)
    )
