"""Format version 1, spelt out by hand. Every later release has to open these files."""

import hashlib
import json

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import records_dir, trained_of
from scipy.special import expit

from fm_layers import Head
from pipeline import api
from pipeline.config.loading import validate
from pipeline.features.records import Records
from pipeline.model import checkpoints
from pipeline.model.architecture import Architecture
from pipeline.runs.run import Run
from pipeline.serving.writing import write_export

AD_1 = 2514724137454418591  # the fingerprint of "ad-1"
SCALING = {"low": 0, "high": 9, "center": 1, "spread": 2}
SCHEMA = {
    "version": 1,
    "fields": [
        {"name": "ad", "settings": {"type": "categorical"}, "offset": 0, "rows": 4},
        {"name": "known", "settings": {"type": "categorical", "min_count": 1}}
        | {"offset": 4, "rows": 3, "vocabulary": [AD_1]},
        {
            "name": "hour",
            "settings": {"type": "numeric"},
            "offset": 7,
            "rows": 3,
            "boundaries": [5],
        },
        {"name": "price", "settings": {"type": "numeric", "encoding": "value"}}
        | {"offset": 10, "rows": 2, "scaling": SCALING},
        {"name": "tags", "settings": {"type": "multi"}, "offset": 12, "rows": 3, "slots": 2},
    ],
}
RAW = {"ad": "ad-1", "known": "ad-1", "hour": 6, "price": np.expm1(4), "tags": "ad-1"}
IDS, VALUES = [1 + AD_1 % 3, 6, 9, 11, 13 + AD_1 % 2, 12], [1, 1, 1, 1.5, 1, 0]
WEIGHTS, FACTORS = np.split(np.random.default_rng(0).normal(0, 0.3, (15, 3)).astype("f4"), [1], 1)
BIAS, SCALE, OFFSET = 0.25, 2, -1


def expected_logit():
    embeddings = FACTORS[IDS] * np.array(VALUES)[:, None]
    total = BIAS + WEIGHTS[IDS, 0] @ VALUES + np.triu(embeddings @ embeddings.T, 1).sum()
    return SCALE * total + OFFSET


@pytest.fixture
def config(tmp_path):
    records, training = tmp_path / "records", tmp_path / "run/checkpoints/abc"
    for folder in (records, training):
        folder.mkdir(parents=True)
        (folder / "schema.json").write_text(json.dumps(SCHEMA))

    example, path = tf.train.Example(), records / "train-00000.tfrecord"
    for name, cells, kind in (
        ("ids", IDS, "<i4"),
        ("values", VALUES, "<f4"),
        ("label", [1], "<f4"),
    ):
        example.features.feature[name].bytes_list.value.append(np.array(cells, kind).tobytes())
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(example.SerializeToString())
    digest = hashlib.sha256(json.dumps([SCHEMA], sort_keys=True).encode()).hexdigest()[:16]
    manifest = {"version": 1, "id": "def", "schema": digest, "layout": "packed"}
    manifest["splits"] = {"train": {path.name: [[0, path.stat().st_size, 1]]}}
    (records / "manifest.json").write_text(json.dumps(manifest))

    progress = {"version": 1, "epoch": 1, "history": [{"validation": {}}], "label_range": [0, 1]}
    arrays = {"progress": json.dumps(progress), "rows": np.arange(15), "steps": [7]}
    arrays |= {"dense": [BIAS, SCALE, OFFSET], "weights/0": WEIGHTS, "factors_state/0": WEIGHTS**2}
    arrays |= {"factors/0": FACTORS[:9], "factors/9": FACTORS[9:]}
    np.savez(training / "epoch-001-00000.npz", **arrays)
    architecture = {"layer": "fm_layers:FM", "options": {}, "dim": 2, "linear": "weight"}
    architecture |= {"tower": None, "objective": "logistic", "optimizer": "adagrad"}
    summary = {"version": 1, "architecture": architecture, "progress": progress}
    summary |= {"recipes": ["ghi"], "train": ["/gone.csv"]}
    (training / "trained.json").write_text(json.dumps(summary))
    (tmp_path / "run/model.json").write_text('{"version": 1, "id": "abc"}')
    data = {"train": "gone.csv", "label": "click"}
    settings = {"name": "run", "workdir": str(tmp_path), "data": data}
    (training / "config.yaml").write_text(json.dumps(settings))
    return validate(settings, "test")


def test_records_and_checkpoint(config):
    trained, records = trained_of(config), Records(records_dir(config))
    [rows] = records.stream("train")
    assert records.schema == trained.schema
    assert trained.model.logits(rows) == pytest.approx([expected_logit()], abs=1e-5)
    declared = checkpoints.State(trained.model)
    state, steps = declared.add_per_id("factors_state", 1), declared.add("steps", np.zeros(1, int))
    checkpoints.restore(trained.checkpoint, declared)
    assert (state.tolist(), steps) == ((WEIGHTS**2).tolist(), 7)


def test_the_schema_still_means_the_same_rows(config):
    folder = f"{config.workdir}/exported"
    write_export(folder, config, Run.of(config).model_entry(), trained_of(config))
    [score] = api.predict(folder, pd.DataFrame([RAW]))["score"]
    assert score == pytest.approx(expit(expected_logit()), abs=1e-5)


NORM = "moving_mean2 moving_variance2"


@pytest.mark.parametrize(
    ("layer", "options", "trained", "untrained"),
    [
        ("FwFM", {}, "pair_weights3", ""),
        ("FvFM", {}, "pair_weights3x2", ""),
        ("FmFM", {}, "pair_weights3x2x2", ""),
        ("AFM", {}, "kernel2x16 bias16 query16x1 projection2", ""),
        (
            "NFM",
            {"layers": [2], "batch_norm": True},
            "gamma2 beta2 kernel_02x2 kernel_12x1 bias_02 gamma2 beta2",
            f"{NORM} {NORM}",
        ),
    ],
)
def test_dense_weights_keep_their_order(layer, options, trained, untrained):
    """A checkpoint holds them end to end, with no names."""
    architecture = Architecture(
        layer=f"fm_layers:{layer}",
        options=options,
        dim=2,
        linear="field_vector",
        tower={"layers": [2], "batch_norm": True},
        objective="logistic",
        optimizer="adagrad",
    )
    head = Head([0, 1, 1], 2, *architecture.layers(), architecture.linear)
    head.build()
    found = [
        v.name + "x".join(map(str, v.shape))
        for v in head.trainable_weights + head.non_trainable_weights
    ]
    tower = "kernel_04x2 kernel_12x1 bias_02 gamma2 beta2"
    assert (
        found == f"bias {trained} {tower} field_vectors2x2 calibration2 {untrained} {NORM}".split()
    )
