"""Every model, from raw rows to every signature of its export."""

import numpy as np
import pytest
from helpers import AD_FIELDS, change, in_session, make_config, raw_inputs, read_split
from scipy.special import expit

from pipeline import api
from pipeline.config.registry import INTERACTIONS
from pipeline.serving.requests import as_examples

DEEP = {"layers": [8, 4], "batch_norm": True, "dropout": 0.1}
MODELS = {name: {"model__interaction": name} for name in INTERACTIONS}
MODELS |= {
    f"deep_{name}": {"model__interaction": name, "model__deep": DEEP}
    for name in ("none", "fm", "ffm", "fmfm", "afm")  # one for each way of joining a tower
}
MODELS |= {name: {"train__optimizer": name} for name in ("sketched_ftrl", "discrete")}
MODELS |= {
    "ftrl": {"train__optimizer": "ftrl", "train__ftrl__zero_factors_with_weight": True},
    "robust": {"train__robust": {}},
    "felv": {"model__interaction": "fwfm", "model__linear": "feature_vector"},
    "filv": {"model__interaction": "fwfm", "model__linear": "field_vector"},
}


@pytest.fixture(scope="module")
def held(ads):
    rows = ads[:500].copy()
    rows.loc[0, list(AD_FIELDS)] = ["", "", np.nan, "", "", np.nan]
    rows.loc[1, list(AD_FIELDS)] = ["新", "new", -5, "😀", "x|sport|sport|y|z", 1e30]
    return rows


@pytest.fixture(scope="module")
def base(ads, held, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    held.to_csv(folder / "held.csv", index=False)
    config = make_config(
        folder,
        ads[500:],
        data__test=str(folder / "held.csv"),
        train__epochs=1,
        model__init_scale=0.2,
    )
    api.preprocess(config)
    return config


@pytest.mark.parametrize("name", MODELS)
def test_every_signature_gives_the_trained_models_scores(base, held, name):
    config = change(base, name=name, **MODELS[name])
    api.train(config)
    run, rows, inputs = in_session(api.export(config)), read_split(config, "test"), raw_inputs(held)
    logits = api.load_model(config)((rows["ids"], rows["values"])).numpy()[:, 0]
    assert logits.std() > 0.01
    np.testing.assert_allclose(run(inputs)["score"], expit(logits), atol=1e-5)
    np.testing.assert_allclose(
        run({"examples": as_examples(inputs)}, "examples")["score"], expit(logits), atol=1e-5
    )

    parts = run({key: cells[:5] for key, cells in inputs.items()}, "explain")
    total = (
        parts["bias"]
        + parts["fields"].sum(1)
        + parts["pairs"].sum((1, 2))
        + parts["higher_order"]
        + parts["tower"]
    )
    np.testing.assert_allclose(total, logits[:5], atol=1e-4)

    for count in (1, 500):
        picks = {
            "context": np.arange(3).repeat(count),
            "item": (np.arange(3)[:, None] + np.arange(count)).ravel() % 500,
        }
        flat = {
            key: inputs[key][picks[field.get("side", "context")]]
            for key, field in AD_FIELDS.items()
        }
        nested = {
            key: flat[key].reshape(3, count) if "side" in field else inputs[key][:3]
            for key, field in AD_FIELDS.items()
        }
        expected = run(flat)["score"].reshape(3, count)
        np.testing.assert_allclose(run(nested, "candidates")["score"], expected, atol=1e-5)
