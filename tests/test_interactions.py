"""Tests that run on every registered interaction, on any Keras backend."""

import importlib
import itertools
import pkgutil
import subprocess
import sys
from functools import partial

import keras
import numpy as np
import pytest
from keras import ops

import fm_layers
from fm_layers import DeepXFM, Head, Tower
from fm_layers.head import Gathered
from fm_layers.splitting import Split
from pipeline.config.registry import INTERACTIONS

LAYERS = {name: pkgutil.resolve_name(e.layer) for name, e in INTERACTIONS.items() if e.layer}
LAYERS["signed"] = fm_layers.SignedFM
LAYERS["two_sided"] = fm_layers.TwoSidedFM
FIELDS, DIM = (0, 1, 1, 1, 2, 3, 3), 3
every_layer = pytest.mark.parametrize("name", LAYERS)

BACKEND = keras.backend.backend()
tensorflow_only = pytest.mark.skipif(BACKEND != "tensorflow", reason="it needs TensorFlow")


def assert_close(actual, expected, **tolerances):
    actual, expected = (
        each if isinstance(each, list | np.ndarray) else ops.convert_to_numpy(each)
        for each in (actual, expected)
    )
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), **tolerances)


def gradients(function, arrays):
    """Return the gradients of the sum of `function`'s result, on the current backend."""
    tensors = list(map(ops.convert_to_tensor, arrays))
    if BACKEND == "jax":
        return importlib.import_module("jax").grad(lambda each: function(*each).sum())(tensors)
    if BACKEND == "torch":
        tensors = [each.requires_grad_() for each in tensors]
        return importlib.import_module("torch").autograd.grad(function(*tensors).sum(), tensors)
    with importlib.import_module("tensorflow").GradientTape() as tape:
        tape.watch(tensors)
        result = function(*tensors)
    return tape.gradient(result, tensors, unconnected_gradients="zero")


def randomize(layer, random):
    for weight in layer.trainable_weights:
        weight.assign(random.normal(0, 0.5, weight.shape))


def build_layer(name, fields=FIELDS, dim=DIM, batch=5, seed=0, **options):
    random, layer = np.random.default_rng(seed), LAYERS[name](fields=fields, **options)
    shape = (batch, len(fields), dim * layer.vectors_per_feature())
    embeddings = random.normal(0, 0.6, shape).astype("float32")
    layer(embeddings)
    randomize(layer, random)
    return layer, embeddings


def reference_score(name, layer, row):
    """Compute one row's score from the published equation, one pair at a time."""
    fields, dim, row = layer.fields, layer.dim, row.astype(float)
    active = [slot for slot in range(len(row)) if row[slot].any()]
    pairs = list(itertools.combinations(active, 2))
    vectors = row.reshape(len(row), -1, dim)
    weights = {weight.name: ops.convert_to_numpy(weight) for weight in layer.weights}
    if name == "fm":
        return sum(row[i] @ row[j] for i, j in pairs)
    if name == "signed":
        ordered_pairs = itertools.product(active, active)
        return sum(
            vectors[i, 0] @ vectors[j, 0] - vectors[i, 1] @ vectors[j, 1] for i, j in ordered_pairs
        )
    if name == "two_sided":
        return sum(row[i] @ row[j] for i, j in pairs if (fields[i] == 0) != (fields[j] == 0))
    if name == "ffm":
        return sum(vectors[i, fields[j]] @ vectors[j, fields[i]] for i, j in pairs)
    if name == "hofm":
        return sum(
            vectors[list(subset), size - 2].prod(axis=0).sum()
            for size in range(2, layer.order + 1)
            for subset in itertools.combinations(active, size)
        )
    if name == "nfm":
        pooled = sum((row[i] * row[j] for i, j in pairs), np.zeros(dim))
        hidden = np.maximum(pooled @ weights["kernel_0"] + weights["bias_0"], 0)
        return hidden @ weights["kernel_1"][:, 0]
    if name == "afm":
        products = [row[i] * row[j] for i, j in pairs]
        attention = [
            np.exp(np.maximum(z @ weights["kernel"] + weights["bias"], 0) @ weights["query"][:, 0])
            for z in products
        ]
        terms = zip(attention, products, strict=True)
        return len(pairs) * sum(a / sum(attention) * z @ weights["projection"] for a, z in terms)
    field_pairs = itertools.combinations_with_replacement(range(max(fields) + 1), 2)
    kernels, total = dict(zip(field_pairs, weights["pair_weights"], strict=True)), 0
    for i, j in pairs:
        kernel = kernels[fields[i], fields[j]]
        if name != "fmfm":
            kernel = np.eye(dim) * kernel
        total += row[i] @ ((kernel + kernel.T) / 2 if fields[i] == fields[j] else kernel) @ row[j]
    return total


@every_layer
@pytest.mark.parametrize(
    ("fields", "dim"),
    [(FIELDS, 3), ((0, 1, 2, 3, 4), 2), ((0, 1, 2, 3), 6), ((0, 0), 1), ((0,), 2)],
)
def test_equals_a_plain_loop(name, fields, dim):
    layer, embeddings = build_layer(name, fields, dim)
    embeddings[1, -1] = embeddings[2, 1:] = embeddings[3] = 0
    expected = [reference_score(name, layer, row) for row in embeddings]
    assert_close(layer(embeddings)[:, 0], expected, rtol=1e-4, atol=2e-5)


def test_fourth_order_equals_enumeration():
    layer, embeddings = build_layer("hofm", order=4)
    expected = [reference_score("hofm", layer, row) for row in embeddings]
    assert_close(layer(embeddings)[:, 0], expected, rtol=1e-4, atol=1e-4)


@every_layer
def test_gradients_equal_finite_differences_of_the_loop(name):
    layer, embeddings = build_layer(name, batch=1)
    variables, random = layer.trainable_weights, np.random.default_rng(1)
    starts = [embeddings, *map(ops.convert_to_numpy, variables)]
    others = [each.value for each in layer.non_trainable_variables]
    actual = gradients(lambda e, *weights: layer.stateless_call(weights, others, e)[0], starts)
    for index, gradient in enumerate(actual):
        direction, scores = random.normal(size=starts[index].shape), []
        for step in (1e-4, -1e-4):
            row, *weights = (
                each + (step * direction if i == index else 0) for i, each in enumerate(starts)
            )
            for variable, weight in zip(variables, weights, strict=True):
                variable.assign(weight.astype("float32"))
            scores.append(reference_score(name, layer, row[0]))
        slope = np.sum(ops.convert_to_numpy(gradient) * direction)
        assert slope == pytest.approx((scores[0] - scores[1]) / 2e-4, rel=0.02, abs=0.01)


@pytest.mark.parametrize("name", sorted(LAYERS.keys() & INTERACTIONS.keys()))
def test_reduces_to_fm(name):
    options = {"hofm": {"order": 2}, "nfm": {"layers": ()}}.get(name, {})
    fm, embeddings = build_layer("fm")
    layer = LAYERS[name](fields=FIELDS, **options)
    wide = layer.from_fm(embeddings.reshape(-1, DIM)).reshape(5, len(FIELDS), -1)
    layer(wide)
    if name == "afm":
        layer.query.assign(0 * layer.query)
    if name == "nfm":
        layer.network.kernels[0].assign(np.ones((DIM, 1)))
    assert_close(layer(wide), fm(embeddings), rtol=1e-4, atol=1e-5)


def model_of(name, fields=FIELDS, tower=True, **options):
    deep = Tower((6, 5), dropout=0.1, batch_norm=True) if tower else None
    model = DeepXFM(50, fields, DIM, LAYERS[name](), deep, **options)
    model.build()
    randomize(model, np.random.default_rng(2))
    return model


def some_rows(count=6):
    random = np.random.default_rng(3)
    values = random.normal(size=(count, len(FIELDS))).astype("float32")
    values[0, 2:4] = 0
    return random.integers(50, size=values.shape), values


@every_layer
def test_padding_changes_nothing(name):
    model, padded = model_of(name), model_of(name, (*FIELDS, 3, 3))
    padded.set_weights(model.get_weights())
    ids, values = some_rows()
    wider = np.pad(ids, [(0, 0), (0, 2)], constant_values=7), np.pad(values, [(0, 0), (0, 2)])
    assert_close(padded(wider), model((ids, values)), rtol=1e-4, atol=1e-5)


@every_layer
def test_learns_xor_under_stock_fit(name):
    keras.utils.set_random_seed(0)
    ids, labels = np.array([[0, 2], [0, 3], [1, 2], [1, 3]] * 100), np.array([0, 1, 1, 0] * 100)
    model = DeepXFM(4, 2, 4, LAYERS[name](), activation="sigmoid")
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy")
    model.fit(ids, labels, batch_size=4, shuffle=False, verbose=0)
    assert_close(model(ids[:4])[:, 0], labels[:4], atol=0.1)


@every_layer
def test_config_and_keras_file_round_trip(name, tmp_path):
    model, rows = model_of(name, linear="field_vector"), some_rows()
    expected = model(rows)
    clone = DeepXFM.from_config(model.get_config())
    clone.build()
    clone.set_weights(model.get_weights())
    assert_close(clone(rows), expected)
    model.save(tmp_path / "model.keras")
    assert_close(keras.models.load_model(tmp_path / "model.keras")(rows), expected)


def gathered(model):
    ids, values = some_rows()
    return Gathered(model.linear_table(ids), model.factor_table(ids), ops.convert_to_tensor(values))


@every_layer
@pytest.mark.parametrize("linear", ["weight", "field_vector"])
def test_quadratic_models_split_into_two_vectors(name, linear):
    model = model_of(name, tower=False, linear=linear)
    split = Split(model.head, item_fields=[1, 2])
    context, items = split.sides(gathered(model))
    assert split.is_dot_product == (name not in INTERACTIONS or INTERACTIONS[name].quadratic)
    if split.is_dot_product:
        products = ops.sum(split.context_vectors(context) * split.item_vectors(items), 1)
        expected = model(some_rows())[:, 0]
        assert_close(products + split.context_offset(context), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["weight", "feature_vector", "field_vector"])
def test_linear_terms(kind):
    model = DeepXFM(50, FIELDS, DIM, None, linear=kind)
    model.build()
    randomize(model, np.random.default_rng(0))
    (ids, values), expected = some_rows(), np.full(6, model.head.bias.numpy())
    linear, factors = model.linear_table.table.numpy(), model.factor_table.table.numpy()
    for (row, slot), feature in np.ndenumerate(ids):
        if kind == "weight":
            term = linear[feature, 0]
        elif kind == "feature_vector":
            term = factors[feature] @ linear[feature]
        else:
            term = factors[feature] @ model.head.linear.field_vectors.numpy()[FIELDS[slot]]
        expected[row] += values[row, slot] * term
    assert_close(model((ids, values))[:, 0], expected, atol=1e-5)


def test_any_keras_layer_can_be_the_interaction():
    custom = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])
    head = Head((0, 1), 3, custom)
    factors = np.random.default_rng(0).normal(size=(4, 2, 3)).astype("float32")
    assert_close(head(np.zeros((4, 2, 1)), factors), custom(factors)[:, 0])


@pytest.mark.parametrize("shape", [(7, 3), (7, 1), (2, 4, 3), (21,)])
def test_tower_flattens_everything_after_the_batch_axis(shape):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(5, *shape)).astype("float32")
    tower = Tower([4])
    tower(inputs)
    randomize(tower, random)
    first, last, bias = tower.get_weights()
    expected = np.maximum(inputs.reshape(5, -1) @ first + bias, 0) @ last
    assert tuple(tower(inputs).shape) == (5, 1)
    assert_close(tower(inputs), expected, atol=1e-5)


def test_tower_and_interaction_add_up_in_a_functional_model(tmp_path):
    inputs = keras.Input((len(FIELDS), DIM))
    model = keras.Model(inputs, fm_layers.FM()(inputs) + Tower([4])(inputs))
    embeddings = build_layer("fm")[1]
    expected = model.predict(embeddings, verbose=0)
    assert model.output_shape == (None, 1)
    assert expected.shape == (5, 1)
    model.save(tmp_path / "model.keras")
    assert_close(keras.models.load_model(tmp_path / "model.keras")(embeddings), expected, atol=1e-5)


def test_tower_refuses_a_variable_number_of_slots():
    with pytest.raises(ValueError, match="needs a fixed size"):
        Tower([4])(keras.Input((None, DIM)))


def test_float_ids_and_wrong_widths_are_refused():
    model = model_of("fm")
    with pytest.raises(TypeError, match="ids must be integers"):
        model(np.zeros((1, 7), "float32"))
    with pytest.raises(ValueError, match="expected 7 slots"):
        model(np.zeros((1, 6), "int32"))


def test_the_library_imports_no_pipeline_code_and_sets_no_environment(tmp_path):
    model = model_of("fwfm")
    model(some_rows())
    model.save(tmp_path / "model.keras")
    code = f"""
import os, sys, keras
before = dict(os.environ)
import fm_layers
keras.models.load_model({str(tmp_path / "model.keras")!r})
assert dict(os.environ) == before
assert not {{"pipeline", "apache_beam", "tensorflow_recommenders"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@every_layer
def test_masked_slots_are_left_out_and_the_result_adds_to_a_dense_layer(name):
    layer = LAYERS[name](fields=FIELDS)
    table = keras.layers.Embedding(
        9, DIM * layer.vectors_per_feature(), keras.initializers.RandomNormal(1), mask_zero=True
    )
    inputs = keras.Input((len(FIELDS),), dtype="int32")
    zero = keras.layers.Dense(1, kernel_initializer="zeros")(ops.cast(inputs, "float32"))
    ids = np.random.default_rng(0).integers(3, size=(6, len(FIELDS)))
    actual = keras.Model(inputs, layer(table(inputs)) + zero).predict(ids, verbose=0)
    rows = ops.convert_to_numpy(table.embeddings)[ids] * (ids > 0)[..., None]
    assert_close(
        actual, [[reference_score(name, layer, row)] for row in rows], rtol=1e-3, atol=1e-3
    )
    head = Head(FIELDS, DIM, layer)
    assert_close(
        head(ops.ones((6, len(FIELDS), 1)), table(ids)),
        actual[:, 0] + (ids > 0).sum(1),
        rtol=1e-3,
        atol=1e-3,
    )


@every_layer
@pytest.mark.parametrize(
    ("policy", "error"), [("mixed_bfloat16", 0.15), ("mixed_float16", 0.02), ("float64", 1e-4)]
)
@pytest.mark.parametrize("globally", [True, False])
def test_dtype_policies(name, policy, error, globally, request):
    if (BACKEND, policy) == ("jax", "float64"):
        pytest.skip("JAX's own random numbers fail in float64, unless all of it is 64-bit")
    if (BACKEND, policy) == ("torch", "float64"):  # where Keras has it switched off
        request.addfinalizer(partial(keras.config.set_x64_mode, keras.config.x64_mode()))
        keras.config.set_x64_mode("explicit_x64")
    plain, rows = model_of(name, linear="field_vector"), some_rows()
    keras.config.set_dtype_policy(policy if globally else "float32")
    try:
        model = model_of(name, linear="field_vector", dtype=None if globally else policy)
    finally:
        keras.config.set_dtype_policy("float32")
    model.set_weights(plain.get_weights())
    expected, actual = ops.convert_to_numpy(plain(rows)), model(rows)
    assert {weight.dtype for weight in model.weights} == {model.dtype_policy.variable_dtype}
    assert keras.backend.standardize_dtype(actual.dtype) == policy.removeprefix("mixed_")
    assert_close(ops.cast(actual, "float32"), expected, atol=error * np.abs(expected).max())
    model.compile("sgd", "mse", run_eagerly=True)
    assert np.isfinite(model.train_on_batch(rows, np.zeros(6)))


def test_a_layers_own_fields_are_never_overwritten():
    with pytest.raises(ValueError, match="has the fields"):
        Head((0, 1, 2), 3, fm_layers.FwFM(fields=(0, 1, 1)))


@tensorflow_only
@pytest.mark.parametrize("with_values", [False, True])
def test_export(tmp_path, with_values):
    model, rows = model_of("fwfm"), some_rows() if with_values else some_rows()[0]
    expected = model(rows)
    model.export(tmp_path / "model", verbose=False)
    loaded = importlib.import_module("tensorflow").saved_model.load(str(tmp_path / "model"))
    assert_close(loaded.serve(rows), expected, atol=1e-5)


def test_a_tower_leaves_masked_slots_out():
    table = keras.layers.Embedding(9, DIM, keras.initializers.RandomNormal(1), mask_zero=True)
    ids, tower = np.array([[3, 0, 5], [0, 0, 1]]), fm_layers.Tower([8])
    rows = ops.convert_to_numpy(table(ids)) * (ids > 0)[..., None]
    assert_close(tower(table(ids)), ops.convert_to_numpy(tower(rows)), rtol=1e-5, atol=1e-5)
