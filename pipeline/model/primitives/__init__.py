"""Tuned kernels for `fm_layers.primitives`, which read a row's slots straight from a table.

Each is a forward and a backward function. `tests/test_primitives.py` holds them equal to the
portable forms. Both take the same first three arguments:

    slots      (indices, values), each (batch, slots): row `indices[b, s]` of the table, times that
    table      any rows, each `width` long
    own        (a vector of integers that `KERNELS` derives, the primitive's variables end to end)

    forward(slots, table, own, out)
    backward(slots, table, own, of_out, of_table, of_variables)    adds to the last two

As in a schema, groups are numbered in the order of their slots.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fm_layers import primitives
from fm_layers.primitives import Primitive
from pipeline.model.primitives import attention, field_aware, sums, weighted

Array = np.ndarray
Slots = tuple[Array, Array]

KERNELS: dict[type, Callable[[Any], tuple[Any, Any, Any]]] = {
    primitives.PowerSums: lambda p: (sums.powers, sums.powers_backward, [p.degree]),
    primitives.GroupSums: lambda p: (sums.groups, sums.groups_backward, p.groups),
    primitives.FieldAwareDots: lambda p: (*field_aware.dots(p.dim, max(p.groups) + 1), p.groups),
    primitives.WeightedDots: lambda p: (weighted.dots, weighted.dots_backward, p.groups),
    primitives.AttendedProducts: lambda p: (attention.attend, attention.attend_backward, []),
}


class Kernel:
    """One primitive's two functions. `places` says where its variables are in a dense vector."""

    def __init__(self, primitive: Primitive, places: Array) -> None:
        self.primitive, self.of, self.places = primitive, primitive.of, places
        self._forward, self._backward, settings = KERNELS[type(primitive)](primitive)
        self.settings = np.array(settings, np.int32)

    def shape(self, rows: int, slots: int, width: int) -> tuple[int, ...]:
        return rows, self.primitive.size(width)

    def forward(self, slots: Slots, table: Array, dense: Array, out: Array) -> None:
        self._forward(*self._inputs(slots, table, dense), out)

    def backward(
        self, slots: Slots, table: Array, dense: Array, of_out: Array, into: tuple[Array, Array]
    ) -> None:
        """Add to the gradients of the table and of `dense`."""
        of_table = np.zeros_like(table) if self.primitive.magnitudes else into[0]
        of_variables = np.zeros(len(self.places), np.float32)
        self._backward(*self._inputs(slots, table, dense), of_out, of_table, of_variables)
        if self.primitive.magnitudes:
            into[0][:] += of_table * np.sign(table)
        if len(self.places):
            into[1][self.places] += of_variables

    def _inputs(self, slots: Slots, table: Array, dense: Array) -> tuple[Any, ...]:
        if self.primitive.magnitudes:
            slots, table = (slots[0], (slots[1] != 0).astype(np.float32)), np.abs(table)
        return slots, table, (self.settings, dense[self.places])
