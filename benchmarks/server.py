"""The built-in server, with one client on the same machine."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from http.client import HTTPConnection
from time import perf_counter

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from benchmarks.harness import Lines, main
from benchmarks.scoring import export_of, in_session, requests


def _figures(call: Callable[[], object], repeats: int = 2000) -> dict[str, float]:
    times = np.diff([perf_counter() for _ in range(repeats + 100) if call()])[100:]
    median, worst = np.percentile(times, [50, 99]) * 1e6
    return {"a second": 1 / times.mean(), "median us": median, "99% us": worst}


def latency() -> Lines:
    """FM with 39 fields: one row, and 500 candidates"""
    export, (_, nested, one) = export_of("fm"), requests()
    command = [
        sys.executable,
        "-m",
        "pipeline",
        "serve",
        export.folder,
        "--port=0",
        "--grpc-port=0",
    ]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        lines = (re.search(r"//(\S+?)(/\S+),.* (\d+)", line) for line in server.stdout or ())
        address, path, port = next(filter(None, lines)).groups()
        http, channel = HTTPConnection(address), grpc.insecure_channel(f"127.0.0.1:{port}")
        stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)

        def post(body: bytes) -> object:
            http.request("POST", path, body)
            return json.load(http.getresponse())["outputs"]

        for signature, inputs in (("serving_default", one), ("candidates", nested)):
            columns = {name: cells.tolist() for name, cells in inputs.items()}
            body = json.dumps(
                {"signature_name": signature, "inputs": columns}, default=bytes.decode
            )
            request = predict_pb2.PredictRequest(
                model_spec={"name": "fm", "signature_name": signature},
                inputs={name: tf.make_tensor_proto(cells) for name, cells in inputs.items()},
            )
            calls = {"Session": in_session(export, signature, inputs)}
            calls |= {"gRPC": partial(stub.Predict, request), "REST": partial(post, body.encode())}
            yield from ({"signature": signature, "by": by} | _figures(calls[by]) for by in calls)
    finally:
        server.terminate()


if __name__ == "__main__":
    main(latency)
