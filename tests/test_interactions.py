"""One suite for every interaction in the registry."""

import itertools
import pkgutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import fm_layers
from fm_layers import DeepXFM, Head, Tower
from fm_layers.head import Gathered
from fm_layers.splitting import Split
from pipeline.config.registry import INTERACTIONS
from pipeline.model.explanation import contributions

LAYERS = {name: pkgutil.resolve_name(e.layer) for name, e in INTERACTIONS.items() if e.layer}
LAYERS["signed"] = fm_layers.SignedFM
LAYERS["two_sided"] = fm_layers.TwoSidedFM
FIELDS, DIM = (0, 1, 1, 1, 2, 3, 3), 3
every_layer = pytest.mark.parametrize("name", LAYERS)


def randomise(layer, random):
    for weight in layer.trainable_weights:
        weight.assign(random.normal(0, 0.5, weight.shape))


def built(name, fields=FIELDS, dim=DIM, batch=5, seed=0, **options):
    random, layer = np.random.default_rng(seed), LAYERS[name](fields=fields, **options)
    shape = (batch, len(fields), dim * layer.vectors_per_feature())
    embeddings = random.normal(0, 0.6, shape).astype("float32")
    layer(embeddings)
    randomise(layer, random)
    return layer, embeddings


def by_loop(name, layer, row):
    """The published equations, one pair at a time."""
    fields, dim, row = layer.fields, layer.dim, row.astype(float)
    active = [slot for slot in range(len(row)) if row[slot].any()]
    pairs = list(itertools.combinations(active, 2))
    vectors = row.reshape(len(row), -1, dim)
    weights = {weight.name: weight.numpy() for weight in layer.weights}
    if name == "fm":
        return sum(row[i] @ row[j] for i, j in pairs)
    if name == "signed":
        both_ways = itertools.product(active, active)
        return sum(
            vectors[i, 0] @ vectors[j, 0] - vectors[i, 1] @ vectors[j, 1] for i, j in both_ways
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
    layer, embeddings = built(name, fields, dim)
    embeddings[1, -1] = embeddings[2, 1:] = embeddings[3] = 0
    expected = [by_loop(name, layer, row) for row in embeddings]
    np.testing.assert_allclose(layer(embeddings), expected, rtol=1e-4, atol=2e-5)


def test_fourth_order_equals_enumeration():
    layer, embeddings = built("hofm", order=4)
    expected = [by_loop("hofm", layer, row) for row in embeddings]
    np.testing.assert_allclose(layer(embeddings), expected, rtol=1e-4, atol=1e-4)


@every_layer
def test_gradients_equal_finite_differences_of_the_loop(name):
    layer, embeddings = built(name, batch=1)
    inputs, random = tf.Variable(embeddings), np.random.default_rng(1)
    variables = [inputs, *layer.trainable_weights]
    with tf.GradientTape() as tape:
        score = layer(inputs)
    for variable, gradient in zip(variables, tape.gradient(score, variables), strict=True):
        start, direction, ends = variable.numpy(), random.normal(size=variable.shape), []
        for step in (1e-4, -1e-4, 0):
            variable.assign((start + step * direction).astype("float32"))
            ends.append(by_loop(name, layer, inputs.numpy()[0]))
        slope = np.sum(tf.convert_to_tensor(gradient) * direction)
        assert slope == pytest.approx((ends[0] - ends[1]) / 2e-4, rel=0.02, abs=0.01)


@pytest.mark.parametrize("name", sorted(LAYERS.keys() - {"signed"}))
def test_reduces_to_fm(name):
    options = {"hofm": {"order": 2}, "nfm": {"layers": ()}}.get(name, {})
    fm, embeddings = built("fm")
    layer = LAYERS[name](fields=FIELDS, **options)
    wide = layer.from_fm(embeddings.reshape(-1, DIM)).reshape(5, len(FIELDS), -1)
    layer(wide)
    if name == "afm":
        layer.query.assign(0 * layer.query)
    if name == "nfm":
        layer.network.kernels[0].assign(np.ones((DIM, 1)))
    np.testing.assert_allclose(layer(wide), fm(embeddings), rtol=1e-4, atol=1e-5)


def model_of(name, fields=FIELDS, tower=True, **options):
    deep = Tower((6, 5), dropout=0.1, batch_norm=True) if tower else None
    model = DeepXFM(50, fields, DIM, LAYERS[name](), deep, **options)
    model.build()
    randomise(model, np.random.default_rng(2))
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
    np.testing.assert_allclose(padded(wider), model((ids, values)), rtol=1e-4, atol=1e-5)


@every_layer
def test_learns_xor_under_stock_fit(name):
    keras.utils.set_random_seed(0)
    ids, labels = np.array([[0, 2], [0, 3], [1, 2], [1, 3]] * 100), np.array([0, 1, 1, 0] * 100)
    model = DeepXFM(4, 2, 4, LAYERS[name](), activation="sigmoid")
    model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy")
    model.fit(ids, labels, batch_size=4, shuffle=False, verbose=0)
    np.testing.assert_allclose(model(ids[:4])[:, 0], labels[:4], atol=0.1)


@every_layer
def test_config_and_keras_file_round_trip(name, tmp_path):
    model, rows = model_of(name, linear="field_vector"), some_rows()
    expected = model(rows)
    clone = DeepXFM.from_config(model.get_config())
    clone.build()
    clone.set_weights(model.get_weights())
    np.testing.assert_array_equal(clone(rows), expected)
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.models.load_model(tmp_path / "model.keras")(rows), expected)


def gathered(model):
    ids, values = some_rows()
    return Gathered(model.linear_table(ids), model.factor_table(ids), tf.constant(values))


@every_layer
@pytest.mark.parametrize("linear", ["weight", "feature_vector", "field_vector"])
def test_explanation_adds_up(name, linear):
    model = model_of(name, linear=linear)
    parts = {key: part.numpy() for key, part in contributions(model.head, gathered(model)).items()}
    total = sum(parts[key].reshape(6, -1).sum(1) for key in parts.keys() - {"logit"})
    np.testing.assert_allclose(total, model(some_rows())[:, 0], rtol=1e-4, atol=1e-4)
    if name not in ("nfm", "hofm"):
        np.testing.assert_allclose(parts["higher_order"], 0, atol=1e-4)


def test_a_pair_share_is_that_pair_alone():
    model = model_of("fm", tower=False)
    rows = gathered(model)
    pairs, vectors = contributions(model.head, rows)["pairs"], rows.embeddings.numpy()
    np.testing.assert_allclose(
        pairs[:, 0, 1], (vectors[:, :1] * vectors[:, 1:4]).sum((1, 2)), atol=1e-5
    )
    np.testing.assert_allclose(pairs[:, 3, 3], (vectors[:, 5] * vectors[:, 6]).sum(1), atol=1e-5)


@every_layer
@pytest.mark.parametrize("linear", ["weight", "field_vector"])
def test_quadratic_models_split_into_two_vectors(name, linear):
    model = model_of(name, tower=False, linear=linear)
    split = Split(model.head, item_fields=[1, 2])
    context, items = split.sides(gathered(model))
    assert split.is_dot_product == (name == "signed" or INTERACTIONS[name].quadratic)
    if split.is_dot_product:
        products = tf.reduce_sum(split.context_vectors(context) * split.item_vectors(items), 1)
        expected = model(some_rows())[:, 0]
        np.testing.assert_allclose(products + split.context_offset(context), expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["weight", "feature_vector", "field_vector"])
def test_linear_terms(kind):
    model = DeepXFM(50, FIELDS, DIM, None, linear=kind)
    model.build()
    randomise(model, np.random.default_rng(0))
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
    np.testing.assert_allclose(model((ids, values))[:, 0], expected, atol=1e-5)


def test_any_keras_layer_can_be_the_interaction():
    own = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])
    head = Head((0, 1), 3, own)
    factors = np.random.default_rng(0).normal(size=(4, 2, 3)).astype("float32")
    np.testing.assert_allclose(head(np.zeros((4, 2, 1)), factors), own(factors)[:, 0])


def test_float_ids_and_wrong_widths_are_refused():
    model = model_of("fm")
    with pytest.raises(TypeError, match="ids must be integers"):
        model(np.zeros((1, 7), "float32"))
    with pytest.raises(ValueError, match="expected 7 slots"):
        model(np.zeros((1, 6), "int32"))


def test_the_library_stands_alone(tmp_path):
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
