"""Numba kernels for `fm_layers.primitives`, which read embeddings directly from the table.

Each primitive has a forward and a backward function, which `tests/test_primitives.py` compares
with the portable implementation:

    forward(slots, table, params, out)
    backward(slots, table, params, grad_out, grad_table, grad_variables)    adds to the last two

    slots     (indices, values), each (batch, slots). An embedding is table[index] * value.
    table     embedding rows, each `width` long
    params    (the integer settings from `KERNELS`, the primitive's flattened variables)

As in a schema, groups must be numbered in the order of their slots. A `line` in the kernels is a
SIMD vector that holds one cache line of floats; see `pipeline.runtime.simd`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fm_layers import primitives
from fm_layers.primitives import Primitive
from pipeline.model.primitives import attention, field_aware, sums, weighted

Array = np.ndarray
Slots = tuple[Array, Array]

# Maps a primitive to its forward function, its backward function and its integer settings.
KERNELS: dict[type, Callable[[Any], tuple[Any, Any, Any]]] = {
    primitives.PowerSums: lambda p: (sums.powers, sums.powers_backward, [p.degree]),
    primitives.GroupSums: lambda p: (sums.groups, sums.groups_backward, p.groups),
    primitives.FieldAwareDots: lambda p: (*field_aware.dots(p.dim, max(p.groups) + 1), p.groups),
    primitives.WeightedDots: lambda p: (weighted.dots, weighted.dots_backward, p.groups),
    primitives.AttendedProducts: lambda p: (attention.attend, attention.attend_backward, []),
}


class Kernel:
    """Runs one primitive's kernels. `places` has its variables' indices in `Model.dense`."""

    def __init__(self, primitive: Primitive, places: Array) -> None:
        self.primitive, self.of, self.places = primitive, primitive.of, places
        self._forward, self._backward, settings = KERNELS[type(primitive)](primitive)
        self.settings = np.array(settings, np.int32)

    def shape(self, rows: int, slots: int, width: int) -> tuple[int, ...]:
        """Return the shape of the `out` buffer."""
        return rows, self.primitive.size(width)

    def forward(self, slots: Slots, table: Array, dense: Array, out: Array) -> None:
        self._forward(*self._inputs(slots, table, dense), out)

    def backward(
        self, slots: Slots, table: Array, dense: Array, grad_out: Array, into: tuple[Array, Array]
    ) -> None:
        """Accumulate the gradients of `table` and of `dense` in the two arrays of `into`."""
        table_total, dense_total = into
        grad_table = np.zeros_like(table) if self.primitive.magnitudes else table_total
        grad_variables = np.zeros(len(self.places), np.float32)
        self._backward(*self._inputs(slots, table, dense), grad_out, grad_table, grad_variables)
        if self.primitive.magnitudes:
            table_total += grad_table * np.sign(table)  # the chain rule through abs
        if len(self.places):
            dense_total[self.places] += grad_variables

    def _inputs(self, slots: Slots, table: Array, dense: Array) -> tuple[Any, ...]:
        if self.primitive.magnitudes:
            indices, values = slots
            slots = indices, (values != 0).astype(np.float32)
            table = np.abs(table)
        return slots, table, (self.settings, dense[self.places])
