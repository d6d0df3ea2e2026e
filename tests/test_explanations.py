import itertools

import numpy as np
import pytest
from test_interactions import DIM, FIELDS, every_layer, gathered, model_of, some_rows

from pipeline.model.explanation import contributions


@every_layer
@pytest.mark.parametrize("linear", ["weight", "feature_vector", "field_vector"])
def test_explanation_adds_up(name, linear):
    model = model_of(name, linear=linear)
    parts = {key: part.numpy() for key, part in contributions(model.head, gathered(model)).items()}
    total = sum(parts[key].reshape(6, -1).sum(1) for key in parts.keys() - {"logit"})
    np.testing.assert_allclose(total, model(some_rows())[:, 0], rtol=1e-4, atol=1e-4)
    if name not in ("nfm", "hofm"):
        np.testing.assert_allclose(parts["higher_order"], 0, atol=1e-4)


def test_with_one_value_a_field_the_higher_order_share_is_the_triples_alone():
    """It is what the pairs leave over, so the parts would add up with wrong pairs too."""
    model = model_of("hofm", tuple(range(len(FIELDS))), tower=False)
    rows = gathered(model)
    cubic = rows.embeddings.numpy()[..., DIM:]
    triples = itertools.combinations(range(len(FIELDS)), 3)
    expected = sum(cubic[:, list(triple)].prod(1).sum(1) for triple in triples)
    np.testing.assert_allclose(contributions(model.head, rows)["higher_order"], expected, atol=1e-4)


def test_a_pair_share_is_that_pair_alone():
    model = model_of("fm", tower=False)
    rows = gathered(model)
    pairs, vectors = contributions(model.head, rows)["pairs"], rows.embeddings.numpy()
    np.testing.assert_allclose(
        pairs[:, 0, 1], (vectors[:, :1] * vectors[:, 1:4]).sum((1, 2)), atol=1e-5
    )
    np.testing.assert_allclose(pairs[:, 3, 3], (vectors[:, 5] * vectors[:, 6]).sum(1), atol=1e-5)
