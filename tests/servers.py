"""The built-in server in a process of its own, and clients for it."""

import json
import re
import subprocess
from contextlib import contextmanager

import grpc
import requests
import tensorflow as tf
from helpers import XFM
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc


class Server:
    def __init__(self, url, name, grpc_port):
        self.url, self.name, self.http = url, name, requests.Session()
        self.http.trust_env = False
        self.grpc_address = f"127.0.0.1:{grpc_port}"
        self.channel = grpc.insecure_channel(self.grpc_address, [("grpc.enable_http_proxy", 0)])
        self.stub = prediction_service_pb2_grpc.PredictionServiceStub(self.channel)

    def post(self, body, path=":predict"):
        reply = self.http.post(
            self.url + path, body if isinstance(body, bytes) else json.dumps(body)
        )
        return reply.status_code, json.loads(reply.content)

    def request(self, inputs, **spec):
        request = predict_pb2.PredictRequest(model_spec={"name": self.name} | spec)
        for name, cells in inputs.items():
            request.inputs[name].CopyFrom(tf.make_tensor_proto(cells))
        return request

    def loaded(self):
        statuses = self.http.get(self.url).json()["model_version_status"]
        return {int(each["version"]) for each in statuses if each["state"] == "AVAILABLE"}


@contextmanager
def serving(config, cwd=None):
    command = [*XFM, "serve", str(config), "--builtin", "--port", "0", "--grpc-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=cwd) as process:
        try:
            lines = (re.search(r"(http\S+/(\S+)):predict.* (\d+)", line) for line in process.stdout)
            yield Server(*next(filter(None, lines)).groups())
        finally:
            process.terminate()
    assert process.returncode == 0
