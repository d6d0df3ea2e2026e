"""Example and warm-up requests. They are generated from the schema and contain no user data."""

import base64
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from pipeline.config.inputs import Inputs
from pipeline.features.records import frame

WARMUP = "assets.extra/tf_serving_warmup_requests"
Request = dict[str, np.ndarray]


def example_rows(inputs: Inputs, count: int) -> Request:
    return {name: kind.example_cells(count) for name, kind in inputs.kinds.items()}


def requests_for(rows: Request, inputs: Inputs) -> dict[str, Request]:
    """Build each signature's request. `candidates` pairs the first context with every item."""
    context = {name: rows[name] for name in inputs.side("context")}
    items = {name: rows[name][None] for name in inputs.side("item")}
    return {
        "serving_default": rows,
        "examples": {"examples": as_examples(rows)},
        "explain": {name: cells[:4] for name, cells in rows.items()},
        "candidates": {name: cells[:1] for name, cells in context.items()} | items,
        "retrieve": context,
        "context_vector": context,
    }


def as_examples(rows: Request) -> np.ndarray:
    """Serialized `tf.train.Example`s, with missing values left out."""
    examples = [tf.train.Example() for _ in next(iter(rows.values()))]
    for name, cells in rows.items():
        for example, cell in zip(examples, cells, strict=True):
            if isinstance(cell, str) and cell:
                example.features.feature[name].bytes_list.value.append(cell.encode())
            elif not isinstance(cell, str) and not np.isnan(cell).any():
                example.features.feature[name].float_list.value.extend(np.ravel(cell))
    return np.array([example.SerializeToString(deterministic=True) for example in examples], object)


def rest_body(signature: str, inputs: Request) -> dict[str, Any]:
    columns = {name: cells.tolist() for name, cells in inputs.items()}
    if signature == "examples":
        columns["examples"] = [
            {"b64": base64.b64encode(cell).decode()} for cell in inputs["examples"]
        ]
    return {"signature_name": signature, "inputs": columns}


def warmup_records(name: str, requests: dict[str, Request]) -> bytes:
    """Serialize the requests as the TFRecord file that TF Serving replays on loading."""
    records = []
    for signature, inputs in requests.items():
        log = prediction_log_pb2.PredictionLog()
        request = log.predict_log.request
        request.model_spec.name, request.model_spec.signature_name = name, signature
        for key, cells in inputs.items():
            request.inputs[key].CopyFrom(tf.make_tensor_proto(cells))
        records.append(frame(log.SerializeToString(deterministic=True)))
    return b"".join(records)


def read_warmup(path: str) -> list[tuple[str, Request]]:
    logs = map(
        prediction_log_pb2.PredictionLog.FromString, tf.compat.v1.io.tf_record_iterator(path)
    )
    requests = (log.predict_log.request for log in logs)
    return [
        (each.model_spec.signature_name, {k: tf.make_ndarray(t) for k, t in each.inputs.items()})
        for each in requests
    ]
