import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import yaml
from helpers import (
    categorical,
    change,
    in_session,
    make_config,
    raw_inputs,
    run_dir,
    scorer_of,
    trained_of,
    xor_log,
)
from scipy.special import expit

from pipeline import api
from pipeline.errors import UserError
from pipeline.reading import framing
from pipeline.runs.layout import RunFolder
from pipeline.runs.server_files import server_flags
from pipeline.server import launch
from pipeline.serving import signatures
from pipeline.serving.outputs import predict_file


@pytest.fixture(scope="module")
def base(ads, tmp_path_factory):
    config = make_config(
        tmp_path_factory.mktemp("serving $HOME"), ads, data__key="request", model__dim=16
    )
    api.run(config)
    return config


@pytest.fixture
def config(base, request):
    """A copy of the finished run."""
    config = change(base, name="".join(filter(str.isalnum, request.node.name)))
    shutil.copytree(run_dir(base), run_dir(config))
    return config


def versions(config):
    return sorted(os.listdir(f"{run_dir(config)}/export"))


def test_a_process_with_no_project_code_runs_the_ready_requests(base):
    code = """
import base64, json, pathlib, sys, tensorflow as tf
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    loaded = tf.compat.v1.saved_model.load(session, ["serve"], sys.argv[1] + "/export/1")
    decode = lambda found: base64.b64decode(found["b64"]) if "b64" in found else found
    scores = {}
    for path in pathlib.Path(sys.argv[1], "serving/requests").iterdir():
        body = json.loads(path.read_text(), object_hook=decode)
        names = loaded.signature_def[body["signature_name"]]
        feeds = {tensor.name: body["inputs"][name] for name, tensor in names.inputs.items()}
        scores[path.stem] = session.run(names.outputs["score"].name, feeds).ravel().tolist()
assert not {"pipeline", "fm_layers"} & set(sys.modules)
print(json.dumps(scores))
"""
    scores = json.loads(subprocess.check_output([sys.executable, "-c", code, run_dir(base)]))
    rows = json.loads(Path(run_dir(base), "serving/requests/serving_default.json").read_text())[
        "inputs"
    ]
    expected = api.predict(base, pd.DataFrame(rows))["score"]
    assert scores.keys() == {"serving_default", "examples", "explain", "candidates"}
    np.testing.assert_allclose([found[0] for found in scores.values()], expected[0], atol=1e-5)


def test_no_users_row_is_in_the_export_or_the_server_files(base):
    paths = [
        path for name in ("export", "serving") for path in Path(run_dir(base), name).rglob("*")
    ]
    assert {"saved_model.pb", "serving_default.json"} <= {path.name for path in paths}
    assert "user-1" in Path(base.data.train[0]).read_text()
    for path in paths:
        assert path.is_dir() or b"user-1" not in path.read_bytes()


@pytest.mark.parametrize(
    ("signature", "shapes"),
    [
        ("serving_default", {"": (2, 2)}),
        ("serving_default", {"": ()}),
        ("serving_default", {"": (2,), "price": (1,)}),
        ("candidates", {"": (2,), "ad": (1, 4), "topics": (1, 4), "price": (1, 4)}),
        ("candidates", {"": (2,), "ad": (2, 3), "topics": (3, 2), "price": (2, 3)}),
    ],
)
def test_the_graph_itself_refuses_wrong_shapes(base, ads, signature, shapes):
    run = in_session(f"{run_dir(base)}/export/1")
    names, inputs = run.signatures[signature], raw_inputs(ads)
    feeds = {
        t.name: np.resize(inputs[name], shapes.get(name, shapes[""]))
        for name, t in names.inputs.items()
    }
    message = r"must be shaped \[B, N\]" if signature == "candidates" else r"shapes? (\[|must)"
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        # Like the server, this skips Python's check.
        run.session._call_tf_sessionrun(
            None,
            {
                run.session.graph.get_tensor_by_name(name)._as_tf_output(): value
                for name, value in feeds.items()
            },
            [run.session.graph.get_tensor_by_name(names.outputs["score"].name)._as_tf_output()],
            [],
            None,
        )


def test_awkward_field_names_work(tmp_path):
    names = ["z", "a", "f10", "f2", "name", "Bar", "score", "examples", "args_0"]
    log = xor_log(500)
    log[names] = np.arange(500)[:, None] % np.arange(2, 2 + len(names))
    log["price (EUR)"] = log["b"]
    fields = categorical(*names) | {"price": {"type": "numeric", "column": "price (EUR)"}}
    api.run(config := make_config(tmp_path, log, fields))
    served = in_session(f"{run_dir(config)}/export/1")(
        raw_inputs(log.assign(price=log["b"]), fields)
    )
    np.testing.assert_allclose(
        served["score"], api.predict(config, log.iloc[:, ::-1])["score"], atol=1e-6
    )


@pytest.mark.parametrize(
    ("precision", "shrinks", "error"),
    [("float32", 1, 1e-6), ("float16", 2, 1e-3), ("int8", 3, 0.01)],
)
def test_each_weight_is_stored_once_at_the_chosen_precision(
    config, ads, capsys, precision, shrinks, error
):
    folder = api.export(change(config, export__precision=precision))
    model = trained_of(config).model
    stored = tf.train.load_checkpoint(f"{folder}/variables/variables")
    arrays = map(stored.get_tensor, stored.get_variable_to_shape_map())
    size = sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))
    assert size < 1.1 * 4 * model.parameters / shrinks + 8 * len(model.table)
    assert (precision == "float32") != ("moves test logloss by" in capsys.readouterr().out)
    np.testing.assert_allclose(
        api.predict(config, ads)["score"], api.predict(config, ads, 1)["score"], atol=error
    )


def test_discrete_factors_are_packed_and_ftrl_drops_zero_rows(base):
    def shapes(**changes):
        api.train(config := change(base, name="small", **changes))
        stored = tf.train.load_checkpoint(f"{api.export(config)}/variables/variables")
        found = {
            (tuple(shape), stored.get_variable_to_dtype_map()[name])
            for name, shape in stored.get_variable_to_shape_map().items()
        }
        return trained_of(config).model, found

    model, found = shapes(train__optimizer="discrete")
    assert any(shape[1:] == (2,) and kind == tf.uint8 for shape, kind in found)
    model, found = shapes(
        train__optimizer="ftrl",
        train__ftrl={"weights": {"l1": 3}, "zero_factors_with_weight": True},
    )
    kept = np.count_nonzero(model.values_of(np.arange(len(model.table)))[0])
    assert 0 < kept < 0.8 * model.table.live.sum()
    assert ((kept + 2, 16), tf.float32) in found


@pytest.mark.parametrize("fault", ["wrong", "python", "xla"])
def test_a_faulty_export_is_not_published(config, monkeypatch, fault):
    broken = {
        "wrong": lambda score: score + 0.001,
        "python": lambda score: tf.numpy_function(np.copy, [score], tf.float32),
        "xla": tf.function(tf.abs, jit_compile=True),
    }[fault]
    original = signatures.Signatures.candidates
    monkeypatch.setattr(
        signatures.Signatures,
        "candidates",
        lambda *args: {"score": broken(original(*args)["score"])},
    )
    with pytest.raises(
        UserError, match="candidates scores differ" if fault == "wrong" else "Python or XLA op"
    ):
        api.export(config)
    assert versions(config) == ["1"]
    assert not list(Path(run_dir(config)).glob(".partial*"))


def test_the_gate_withholds_a_worse_model(config):
    worse = change(config, train__learning_rate=1e-6, export__gate={"metric": "logloss"})
    with pytest.raises(UserError, match="withheld: logloss on the test rows"):
        api.run(worse)
    assert versions(config) == ["1"]
    assert api.status(config)["served"] == 1
    api.run(change(worse, export__gate__tolerance=0.5))
    assert versions(config) == ["1", "2"]


def test_compose_binds_to_localhost_and_keeps_paths_as_text(base, monkeypatch):
    service = yaml.safe_load(Path(run_dir(base), "serving/compose.yaml").read_text())["services"][
        "model"
    ]
    assert service["ports"] == ["127.0.0.1:8500:8500", "127.0.0.1:8501:8501"]
    assert service["volumes"][0]["source"] == f"{run_dir(base)}/export".replace("$", "$$")
    monkeypatch.setattr(shutil, "which", lambda name: name == "tensorflow_model_server")
    with pytest.raises(UserError, match="--public"):
        launch.serve(base)


@pytest.mark.skipif(not shutil.which("tensorflow_model_server"), reason="TF Serving is not on PATH")
def test_the_real_server(base):
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as other,
    ):
        ports = one.getsockname()[1], other.getsockname()[1]
    address = f"http://127.0.0.1:{ports[1]}/v1/models/{base.name}/labels/stable:predict"
    body = Path(run_dir(base), "serving/requests/serving_default.json").read_bytes()
    process, reply = (
        subprocess.Popen(["tensorflow_model_server", *server_flags(RunFolder.of(base), *ports)]),
        {},
    )
    try:
        for _ in range(60):
            with suppress(OSError):
                reply = json.load(urllib.request.urlopen(address, body, timeout=5))
                break
            time.sleep(1)
    finally:
        process.kill()
    expected = api.predict(base, pd.DataFrame(json.loads(body)["inputs"]))["score"]
    np.testing.assert_allclose(reply["outputs"], expected, atol=1e-5)


@pytest.mark.parametrize("beam_args", [(), ("--direct_num_workers=2",)])
def test_every_row_keeps_its_place(base, ads, tmp_path, monkeypatch, beam_args):
    monkeypatch.setattr(framing, "PIECE_BYTES", 9000)
    rows = ads[:1003].drop(columns="click").astype({"price": object})
    expected = api.predict(base, rows)["score"].copy()
    rows.loc[[7, 8], ["price", "request"]] = [["free", "r0-7"], [rows["price"][8], "=1+1"]]
    lines = rows.to_csv(index=False).splitlines()
    lines[501], expected[[7, 500]] = "too,short", np.nan
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    counts = predict_file(
        scorer_of(base),
        str(tmp_path / "rows.csv"),
        str(tmp_path / "out.csv"),
        beam_args,
    )
    found = pd.read_csv(tmp_path / "out.csv")
    assert counts == (1003, 2)
    np.testing.assert_allclose(found["score"], expected, atol=1e-6)
    assert found["error"].dropna().to_dict() == {
        7: "price: 'free' is not a number",
        500: "2 cells, where 8 were expected",
    }
    assert found["request"][[7, 8, 1002]].tolist() == ["r0-7", "'=1+1", "r0-1002"]
    assert sorted(os.listdir(tmp_path)) == ["out.csv", "rows.csv"]


def test_predict_reads_every_format(base, ads, tmp_path):
    rows = ads[:50].drop(columns="click")
    rows.to_parquet(tmp_path / "a.parquet")
    rows.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    rows.to_csv(tmp_path / "a.tsv.gz", sep="\t", header=False, index=False)
    for path in list(tmp_path.iterdir()):
        predict_file(scorer_of(change(base, data__columns=list(ads))), str(path), f"{path}.parquet")
        pd.testing.assert_frame_equal(pd.read_parquet(f"{path}.parquet"), api.predict(base, rows))


def test_predict_refuses_what_would_lose_data_or_mean_nothing(base, ads, tmp_path):
    (tmp_path / "other.jsonl").write_text('{"unrelated": 1}\n')
    with pytest.raises(UserError, match="none of the"):
        predict_file(scorer_of(base), str(tmp_path / "other.jsonl"), str(tmp_path / "out.csv"))
    ads.rename(columns={"user": "user_id"}).to_json(
        tmp_path / "new.jsonl", orient="records", lines=True
    )
    with pytest.raises(UserError, match="has the key 'user_id' and no 'user'"):
        predict_file(scorer_of(base), str(tmp_path / "new.jsonl"), str(tmp_path / "out.csv"))
    for source in (base.data.train[0], str(tmp_path / "new.jsonl")):
        with pytest.raises(UserError, match="is an input"):
            predict_file(scorer_of(base), source, base.data.train[0])
    with pytest.raises(UserError, match="no column 'price'"):
        api.predict(base, ads.drop(columns="price"))
    assert api.predict(base, ads[:0]).empty


def test_explanations_add_up_under_the_frames_index(base, ads):
    rows = ads[:3].set_axis(["x", "y", "z"])
    totals = api.explain(base, rows).groupby("row")["share"].sum()
    np.testing.assert_allclose(
        expit(totals), api.predict(base, rows)["score"][totals.index], atol=1e-5
    )


def test_a_field_whose_values_are_all_unknown_is_found(base, ads, tmp_path):
    ads.assign(topics="").to_csv(tmp_path / "same.csv")
    ads.assign(ad="ID:new").to_csv(tmp_path / "respelt.csv")
    assert scorer_of(base).unknown_shares(str(tmp_path / "same.csv")) == {}
    assert scorer_of(base).unknown_shares(str(tmp_path / "respelt.csv")) == {"ad": 1}


@pytest.mark.parametrize(
    "changes",
    [
        {"model__interaction": "ffm", "model__deep": {"layers": [8]}},
        {"model__interaction": "ffm", "export__precision": "int8"},
        {"model__interaction": "fwfm", "train__optimizer": "ftrl"},
        {"model__interaction": "afm"},
    ],
)
def test_many_rows_get_the_scores_of_serving_default_from_the_kernels(base, ads, changes):
    config = change(base, name="-".join(map(str, map(len, changes))), train__epochs=2, **changes)
    api.run(config)
    rows = ads[:3000].assign(user=lambda rows: rows["user"].mask(rows.index % 7 == 0, "stranger"))
    scorer = scorer_of(config)
    served = scorer.export.run("serving_default", raw_inputs(rows))["score"]
    scorer.run = None
    found = scorer.score(scorer.read_frame(rows))["score"]
    np.testing.assert_allclose(found, served, atol=1e-5)
    assert served.std() > 0.01
