"""Every kernel equals its primitive's portable form, forwards and backwards."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from fm_layers import primitives
from fm_layers.head import Gathered
from pipeline.model.primitives import KERNELS, Kernel


def case(kind, groups, dim, number):
    """A primitive's arguments, the table's width, and its variables' shapes."""
    count, units = max(groups) + 1, (1, 3, 16, 20)[number]
    return {
        primitives.PowerSums: ([number + 1], dim, []),
        primitives.GroupSums: ([groups, dim], dim * (number + 1), []),
        primitives.FieldAwareDots: ([groups, dim], dim * count, []),
        primitives.WeightedDots: ([groups, dim], dim, [(count * (count + 1) // 2,)]),
        primitives.AttendedProducts: ([], dim, [(dim, units), (units,), (units, 1)]),
    }[kind]


@pytest.mark.parametrize("kind", KERNELS, ids=lambda kind: kind.__name__)
@given(
    st.lists(st.sampled_from([1, 1, 1, 2, 5]), min_size=1, max_size=19),
    st.sampled_from([1, 3, 4, 16, 19]),
    st.integers(0, 3),
    st.booleans(),
    st.integers(0, 1000),
)
@settings(max_examples=60)
def test_a_kernel_equals_its_portable_form(kind, sizes, dim, number, magnitudes, seed):
    random, groups = (
        np.random.default_rng(seed),
        tuple(np.arange(len(sizes)).repeat(sizes).tolist()),
    )
    arguments, width, shapes = case(kind, groups, dim, number)
    table, *variables = (random.normal(0, 0.5, s).astype("float32") for s in [(20, width), *shapes])
    indices = random.integers(20, size=(6, len(groups)), dtype="int32")
    values = random.choice(np.float32([0, 1, 1, 0.3, -1.5]), indices.shape)
    values[0] = values[1, 1:] = 0
    with tf.GradientTape() as tape:
        tape.watch(tensors := list(map(tf.constant, [table, *variables])))
        primitive = kind(*arguments, magnitudes=magnitudes, variables=tuple(tensors[1:]))
        expected = Gathered(None, tf.gather(tensors[0], indices), values).reduce(primitive)
    upstream = random.normal(size=expected.shape).astype("float32")
    of_table, *of_variables = tape.gradient(expected, tensors, tf.constant(upstream), "zero")

    def flat(parts):
        return np.concatenate([np.zeros(0, "float32"), *map(np.ravel, parts)])

    dense = flat(variables)
    kernel, into = Kernel(primitive, np.arange(len(dense))), (table * 0 + 1, dense * 0 + 1)
    out = np.full(kernel.shape(*indices.shape, width), np.nan, "float32")
    kernel.forward((indices, values), table, dense, out)
    kernel.backward((indices, values), table, dense, upstream, into)
    wanted = (
        expected.numpy(),
        tf.convert_to_tensor(of_table).numpy(),
        flat(map(tf.convert_to_tensor, of_variables)),
    )
    for found, each in zip((out, into[0] - 1, into[1] - 1), wanted, strict=True):
        np.testing.assert_allclose(found, each, atol=3e-4 * max(abs(each).max(initial=0), 1))
