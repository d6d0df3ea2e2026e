"""Call XLA-compiled functions on NumPy arrays with low overhead per call."""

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
    """Return the name of the first non-CPU device, or of the CPU if there is none."""
    others = (
        device.name for device in tf.config.list_logical_devices() if device.device_type != "CPU"
    )
    return next(others, CPU)


def compile_for(function: Callable[..., Any], inputs: Sequence[np.ndarray]) -> Any:
    """Compile `function` for the shapes and dtypes of `inputs`, reusing an identical program."""
    specs = [tf.TensorSpec(array.shape, array.dtype) for array in inputs]
    traced = tf.function(function, jit_compile=True, autograph=False).get_concrete_function(*specs)
    return (
        traced
        if traced.captured_inputs
        else _compiled.setdefault(_graph_digest(traced.graph), traced)
    )


def _graph_digest(graph: Any) -> bytes:
    """Hash what a graph computes, ignoring the names of its ops."""
    op_indices = {op.name: index for index, op in enumerate(graph.get_operations())}
    digest = hashlib.sha256()
    for op in graph.get_operations():
        digest.update(
            repr([op.type, *((op_indices[t.op.name], t.value_index) for t in op.inputs)]).encode()
        )
        for name, value in sorted(op.node_def.attr.items()):
            if not name.startswith("_"):
                digest.update(name.encode() + value.SerializeToString(deterministic=True))
    digest.update(repr([op_indices[output.op.name] for output in graph.outputs]).encode())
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
    """Convert a tensor to NumPy, without a copy if there is no accelerator."""
    return np.asarray(memoryview(tensor) if accelerator() == CPU else tensor.numpy())


class Call:
    """A compiled function bound to cache-line-aligned input buffers, refilled between calls."""

    def __init__(self, function: Any, inputs: list[np.ndarray], device: str) -> None:
        """Compile `function`, or reuse its program if it is another `Call`."""
        is_call = isinstance(function, Call)
        self.compiled: Any = function.compiled if is_call else compile_for(function, inputs)
        self.inputs, self.device = inputs, device
        self.views = list(map(view, inputs)) if device == CPU else []

    def __call__(self) -> list[np.ndarray]:
        # TensorFlow keeps a tensor's copy on a device, so there each call needs new tensors.
        return run(self.compiled, self.views or list(map(tf.constant, self.inputs)), self.device)


def view(array: np.ndarray) -> tf.Tensor:
    """Wrap an aligned array as a tensor that shares its memory."""
    return (
        tf.experimental.dlpack.from_dlpack(array.__dlpack__()) if array.size else tf.constant(array)
    )
