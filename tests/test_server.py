"""The built-in server against TF Serving's protocol, and roll-outs against its rules."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import grpc
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import (
    AD_FIELDS,
    categorical,
    change,
    config_file,
    make_config,
    raw_inputs,
    run_dir,
    xfm,
)
from servers import serving
from tensorflow.core.framework.attr_value_pb2 import NameAttrList
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
)

from pipeline import api
from pipeline.errors import UserError
from pipeline.lifecycle import commands
from pipeline.runs import pointer
from pipeline.runs.server_files import parse_models_config
from pipeline.server.models import Models
from pipeline.serving.exports import Export
from pipeline.serving.requests import WARMUP, read_warmup, requests_for, rest_body
from pipeline.workflows.demo import ad_log

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def config(ads, tmp_path_factory):
    api.run(config := make_config(tmp_path_factory.mktemp("served"), ads, data__item="ad"))
    return config


@pytest.fixture(scope="module")
def folder(config, tmp_path_factory):
    """An export by itself."""
    return shutil.copytree(f"{run_dir(config)}/export/1", tmp_path_factory.mktemp("alone") / "7")


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as server:
        yield server


@pytest.fixture
def row(ads):
    return json.loads(ads[list(AD_FIELDS)][:1].to_json(orient="records"))[0]


def test_every_signature_gives_predicts_scores(server, config, ads):
    rows = ads[ads["price"].isna() | (ads.index < 20)].drop_duplicates("ad")[:4]
    context = dict(rows[["user", "site", "hour"]].iloc[0])
    wanted = {"candidates": api.predict(config, rows.assign(**context))["score"]}
    wanted["retrieve"] = api.recommend(config, rows)["score"]
    export = Export.of(config)
    for signature, inputs in requests_for(raw_inputs(rows), export.inputs).items():
        key = "vector" if signature == "context_vector" else "score"
        expected = wanted.get(signature, api.predict(config, rows)["score"])
        expected = export.run(signature, inputs)[key].ravel() if key == "vector" else expected
        by_column = rest_body(signature, inputs)
        listed = zip(*by_column["inputs"].values(), strict=True)
        by_row = {
            "signature_name": signature,
            "instances": [dict(zip(inputs, r, strict=True)) for r in listed],
        }
        columns, lines = server.post(by_column)[1]["outputs"], server.post(by_row)[1]["predictions"]
        if isinstance(columns, dict):
            columns, lines = columns[key], [line[key] for line in lines]
        reply = server.stub.Predict(server.request(inputs, signature_name=signature))
        for found in (columns, lines, reply.outputs[key].float_val):
            np.testing.assert_allclose(np.ravel(found), expected, atol=1e-5)


def test_what_the_json_rules_accept(server, row):
    columns = {name: [cell] for name, cell in row.items()}
    expected = server.post({"instances": [row]})[1]["predictions"]
    assert server.post({"inputs": columns | {"unknown": 1}}) == (200, {"outputs": expected})
    assert server.post({"instances": [row | {"site": {"b64": "eA=="}}]}) == server.post(
        {"instances": [row | {"site": "x"}]}
    )
    for path in ("/versions/7:predict", "/labels/stable:predict"):
        assert (
            server.post({"instances": [row], "signature_name": ""}, path)[1]["predictions"]
            == expected
        )
    assert (
        0
        < server.post({"instances": [row | {"price": np.nan, "hour": np.inf}]})[1]["predictions"][0]
        < 1
    )
    for key, reply in (("instances", "predictions"), ("inputs", "outputs")):
        assert (
            len(server.post({"signature_name": "examples", key: [{"b64": ""}] * 2})[1][reply]) == 2
        )


REFUSED = {
    "both forms": (lambda row: {"instances": [row], "inputs": row}, "exactly one of"),
    "no form": (lambda row: {}, "exactly one of"),
    "no rows": (lambda row: {"instances": []}, "at least one element"),
    "bare rows": (lambda row: {"instances": ["a"]}, "needed by name"),
    "bare column": (lambda row: {"inputs": ["a"]}, "needed by name"),
    "missing in a row": (lambda row: {"instances": [row, {"user": "a"}]}, "Missing named input"),
    "missing column": (lambda row: {"inputs": {"user": ["a"]}}, "Missing named input"),
    "unknown key": (lambda row: {"instances": [row | {"other": 1}]}, "named input: other"),
    "shapes differ": (
        lambda row: {"instances": [row, row | {"user": ["a"]}]},
        'user: JSON Value: ["a"]',
    ),
    "lengths differ": (
        lambda row: {"inputs": {k: [v] * (1 + (k == "ad")) for k, v in row.items()}},
        "must match",
    ),
    "scalars": (lambda row: {"inputs": row}, "expected shape"),
    "ragged": (
        lambda row: {"signature_name": "examples", "inputs": [["a"], ["a", "b"]]},
        "not rectangular",
    ),
    "number for text": (lambda row: {"instances": [row | {"user": 7}]}, "user: JSON Value: 7"),
    "text for number": (
        lambda row: {"instances": [row | {"price": "7"}]},
        'price: JSON Value: "7"',
    ),
    "true for number": (
        lambda row: {"instances": [row | {"price": True}]},
        "price: JSON Value: true",
    ),
    "null": (lambda row: {"instances": [row | {"price": None}]}, "price: JSON Value: null"),
    "bad base64": (lambda row: {"instances": [row | {"user": {"b64": "?"}}]}, "user: Only base64"),
    "signature": (lambda row: {"instances": [row], "signature_name": "other"}, '"other" not found'),
    "signature's type": (lambda row: {"instances": [row], "signature_name": 1}, "must be a string"),
    "not JSON": (lambda row: b"[" * 100_000, "JSON Parse error"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_the_json_rules_refuse(server, row, case):
    body, reason = REFUSED[case]
    status, reply = server.post(body(row))
    assert (status, list(reply)) == (400, ["error"])
    assert reason in reply["error"]


def test_error_codes_status_and_metadata(server, row, ads):
    codes = {
        "x:predict": 404,
        "/versions/1:predict": 404,
        "/labels/x:predict": 400,
        ":classify": 400,
    }
    assert {path: server.post({"instances": [row]}, path)[0] for path in codes} == codes
    assert server.post(bytes(65 << 20))[0] == 413
    status = {
        "version": "7",
        "state": "AVAILABLE",
        "status": {"error_code": "OK", "error_message": ""},
    }
    assert server.http.get(server.url).json() == {"model_version_status": [status]}
    signatures = server.http.get(f"{server.url}/metadata").json()["metadata"]["signature_def"]
    assert signatures["signature_def"]["serving_default"]["inputs"]["price"]["dtype"] == "DT_FLOAT"

    inputs, code, spec = raw_inputs(ads[:2]), grpc.StatusCode, {"model_spec": {"name": "run"}}
    for request, expected in (
        (server.request(inputs, version={"value": 1}), code.NOT_FOUND),
        (server.request(inputs, version_label="x"), code.INVALID_ARGUMENT),
        (server.request(inputs, signature_name="x"), code.FAILED_PRECONDITION),
        (server.request(inputs | {"x": 1.0}), code.INVALID_ARGUMENT),
        (server.request(inputs | {"price": [1, 2]}), code.INVALID_ARGUMENT),
        (server.request({"user": inputs["user"]}), code.INVALID_ARGUMENT),
    ):
        with pytest.raises(grpc.RpcError) as failure:
            server.stub.Predict(request)
        assert failure.value.code() == expected
    statuses = model_service_pb2_grpc.ModelServiceStub(server.channel).GetModelStatus(
        get_model_status_pb2.GetModelStatusRequest(**spec)
    )
    metadata = server.stub.GetModelMetadata(get_model_metadata_pb2.GetModelMetadataRequest(**spec))
    assert statuses.model_version_status[0].version == metadata.model_spec.version.value == 7
    assert server.url.startswith("http://127.0.0.1:")


def test_an_export_stands_alone(folder, config, ads, server, tmp_path):
    alone, log = api.load_config(folder), tmp_path / "later.csv"
    ad_log(500, seed=1, users=40, ads=30).to_csv(log, index=False)
    for use in (api.predict, api.explain, api.recommend):
        pd.testing.assert_frame_equal(use(alone, ads[:5]), use(config, ads[:5]))
    assert api.evaluate(alone, log) == api.evaluate(config, log)
    assert re.search(
        r"(?s)price \(item.*4,000 rows.*test: rows \d+, logloss",
        (folder / "assets.extra/README.md").read_text(),
    )
    assert config.workdir not in (folder / "assets.extra/config.json").read_text()
    with pytest.raises(UserError, match="needs the run's config"):
        api.run(alone)
    taken = xfm("serve", folder, "--grpc-port", 0, "--port", re.search(r":(\d+)/", server.url)[1])
    assert "Is another server running" in taken.stderr


class SlowServer(Models):
    """It polls only when told to, and notes what answers while each version loads."""

    def __init__(self, config):
        super().__init__()
        self.path, self.meanwhile = f"{run_dir(config)}/serving/models.config", []
        self.poll()

    def poll(self, *_):
        self.accept(parse_models_config(self.path))
        self.follow()

    def load(self, name, number, folder):
        self.meanwhile.append(max(self.by_name[name].loaded, default=None))
        super().load(name, number, folder)


@pytest.fixture
def small(ads, tmp_path, no_report):
    api.run(config := make_config(tmp_path, ads, categorical("user", "ad"), train__epochs=1))
    return config


def test_no_roll_out_wedges_a_server_or_sends_it_back_to_day_one(small, monkeypatch):
    server = SlowServer(small)
    monkeypatch.setattr(pointer, "SEEN_AFTER_SECONDS", 10**6)
    monkeypatch.setattr(
        pointer, "time", type("Clock", (), {"time": time.time, "sleep": server.poll})
    )
    api.export(small)
    commands.route(small, {"canary": 2})  # within one poll
    server.poll()
    api.export(small), server.poll()
    api.export(small), api.export(small), server.poll()  # again within one
    assert server.meanwhile == [None, 1, 2, 3, 5]
    monkeypatch.setattr(pointer, "SEEN_AFTER_SECONDS", 0)
    api.export(small), server.poll()
    assert set(server.by_name["run"].loaded) == {1, 2, 5, 6}
    monkeypatch.setattr(pointer, "SEEN_AFTER_SECONDS", 10**6)
    api.rollback(small, 3), server.poll()
    assert (server.meanwhile[-2:], server.find("run", None, None).number) == ([5, 6], 3)
    text = (
        Path(server.path)
        .read_text()
        .replace("versions: 3", "versions: 6")
        .replace("value: 2", "value: 6")
    )
    Path(server.path).write_text(text)
    with pytest.raises(UserError, match="rejected"):
        server.poll()


def test_a_users_edits_of_models_config_are_kept(small, monkeypatch):
    monkeypatch.setattr(pointer, "SEEN_AFTER_SECONDS", 0)
    for _ in range(3):
        api.export(small)
    path = Path(run_dir(small), "serving/models.config")
    text = re.sub(r'base_path: ".*"', 'base_path: "/models/#run"  # in the pod', path.read_text())
    text = text.replace("versions: 1", "versions: 1 versions: 2").replace(
        'name: "run"', 'name: "ads"'
    )
    path.write_text(text.rstrip()[:-1] + 'config { name: "other" base_path: "/other" } }')
    api.export(small), api.export(small)
    ours, other = parse_models_config(str(path)).model_config_list.config
    assert (ours.name, ours.base_path, other.name) == ("ads", "/models/#run", "other")
    assert ours.model_version_policy.specific.versions == [1, 2, 5, 6]
    assert path.read_text().startswith("# in the pod\n")


LOAD = """
import grpc, select, sys
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc as service
import time
stub = service.PredictionServiceStub(grpc.insecure_channel(sys.argv[1]))
request = predict_pb2.PredictRequest.FromString(bytes.fromhex(sys.argv[2]))
with open(sys.argv[3], "w", 1) as log:
    while not select.select([sys.stdin], [], [], 0.005)[0]:
        print(time.time(), stub.Predict(request).model_spec.version.value, file=log)
"""


@pytest.mark.slow
def test_twenty_roll_outs_under_load(small, ads, tmp_path):
    answers, served = tmp_path / "answers", [(0, 1)]
    with serving(config_file(small, tmp_path / "run.yaml")) as server:
        request = server.request(raw_inputs(ads[:1], categorical("user", "ad"))).SerializeToString()
        command = [sys.executable, "-c", LOAD, server.grpc_address, request.hex(), answers]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as client:
            while not (answers.exists() and answers.read_text()):
                time.sleep(0.1)
            for step, action in enumerate("eeurecueeRurcuerreue"):
                started, day = time.time(), tmp_path / f"{step}.csv"
                if action == "u":
                    ad_log(3000, step, users=40, ads=30).to_csv(day, index=False)
                    api.update(small, str(day))
                elif action == "e":
                    api.export(small)
                elif action == "c":
                    commands.route(small, {"canary": served[-1][1]})
                else:
                    api.rollback(small, 3 if action == "R" else None)
                served.append((started, api.status(small)["served"]))
                while max(server.loaded()) != served[-1][1]:
                    time.sleep(0.05)
                assert server.post({"inputs": {"user": ["a"], "ad": ["b"]}})[0] == 200
        assert client.returncode == 0
    times, numbers = np.loadtxt(answers).T
    starts, expected = np.transpose(served)
    steps = np.searchsorted(starts, times) - 1
    assert len(times) > 500
    assert ((numbers == expected[steps]) | (numbers == expected[(steps - 1).clip(0)])).all()


def test_a_label_never_moves_to_a_version_that_fails_to_load(small, tmp_path):
    shutil.rmtree(f"{api.export(small)}/variables")
    with serving(config_file(small, tmp_path / "run.yaml")) as server:
        with pytest.raises(UserError, match="cannot load version 2"):
            commands.route(small, {"canary": 2})
        api.export(small)
        commands.route(small, {"canary": 3})
        assert server.loaded() == {1, 3}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
def test_the_servers_own_loader_runs_every_signature(ads, tmp_path, no_report):
    """`XFM_LOADER_TF` names the `tensorflow` folder of another wheel to build against."""
    wheel = Path(os.environ.get("XFM_LOADER_TF") or tf.sysconfig.get_lib())
    libraries = ["-l:libtensorflow_cc.so.2", "-l:libtensorflow_framework.so.2"]
    flags = [
        "-std=c++17",
        "-w",
        "-DNDEBUG",
        f"-I{wheel}/include",
        f"-L{wheel}",
        f"-Wl,-rpath,{wheel},--allow-shlib-undefined,--no-as-needed",
    ]
    subprocess.run(
        ["g++", ROOT / "tests/loader.cc", "-o", tmp_path / "loader", *flags, *libraries], check=True
    )
    pd.DataFrame({"ad": ads["ad"].unique(), "picture": "0.1 0.2", "brand": "b"}).to_csv(
        tmp_path / "ads.csv"
    )
    fields = AD_FIELDS | {
        "picture": {"type": "vector", "table": "ads"},
        "day": {"type": "time", "part": "date", "zone": "Europe/Berlin"},
        "mix": {"type": "cross", "of": ["site", "hour"]},
    }
    data = {
        "tables": {"ads": {"path": str(tmp_path / "ads.csv"), "key": "ad"}},
        "item": "ad",
        "group": "user",
    }
    base = make_config(tmp_path, ads.assign(day="2024-03-05"))
    config = change(
        base, fields=fields, export__exclude_seen=True, **{f"data__{k}": v for k, v in data.items()}
    )
    api.run(config)
    export, lists = Export.of(config), []
    for signature, inputs in (requests := read_warmup(f"{export.folder}/{WARMUP}")):
        feeds = {name: {"tensor": tf.make_tensor_proto(cells)} for name, cells in inputs.items()}
        lists.append(tmp_path / signature)
        lists[-1].write_bytes(NameAttrList(name=signature, attr=feeds).SerializeToString())
    subprocess.run([tmp_path / "loader", export.folder, *lists], check=True)
    assert len(requests) == 6
    for path, request in zip(lists, requests, strict=True):
        outputs = NameAttrList.FromString(path.read_bytes()).attr
        for name, expected in export.run(*request).items():
            found = tf.make_ndarray(outputs[name].tensor)
            assert found.ravel().tolist() == pytest.approx(expected.ravel().tolist(), abs=1e-5)
