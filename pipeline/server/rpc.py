"""TF Serving's gRPC API: Predict, GetModelMetadata and GetModelStatus."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, predict_pb2

from pipeline.runtime.threads import THREADS
from pipeline.server.models import Models, RequestError

VALUE_FIELDS = {
    tf.float32: "float_val",
    tf.string: "string_val",
}  # the only types that exports have


def server(models: Models, max_bytes: int) -> grpc.Server:
    def handler(answer: Callable[[Any], Any], request_type: Any) -> Any:
        def handle(request: Any, context: Any) -> Any:
            try:
                return answer(request)
            except RequestError as error:
                context.abort(error.code, str(error))

        return grpc.unary_unary_rpc_method_handler(
            handle, request_type.FromString, lambda reply: reply.SerializeToString()
        )

    services = {
        "PredictionService": {
            "Predict": handler(
                lambda r: _predict(models, r, max_bytes), predict_pb2.PredictRequest
            ),
            "GetModelMetadata": handler(
                lambda r: models.find(*_model_spec(r)).metadata(),
                get_model_metadata_pb2.GetModelMetadataRequest,
            ),
        },
        "ModelService": {
            "GetModelStatus": handler(
                lambda r: models.status(*_model_spec(r)), get_model_status_pb2.GetModelStatusRequest
            )
        },
    }
    handlers = [
        grpc.method_handlers_generic_handler(f"tensorflow.serving.{name}", methods)
        for name, methods in services.items()
    ]
    # By default gRPC would share a port with another server, and each would get half the requests.
    options = [("grpc.max_receive_message_length", max_bytes), ("grpc.so_reuseport", 0)]
    return grpc.server(ThreadPoolExecutor(2 * THREADS), handlers, options=options)


def _model_spec(request: Any) -> tuple[str, int | None, str | None]:
    if not (spec := request.model_spec).name:
        raise RequestError("Missing ModelSpec")
    return spec.name, spec.version.value if spec.HasField("version") else None, spec.version_label


def _predict(models: Models, request: Any, max_bytes: int) -> Any:
    servable = models.find(*_model_spec(request))
    signature = request.model_spec.signature_name or "serving_default"
    dtypes = servable.inputs_of(signature)
    if unknown := request.inputs.keys() - dtypes.keys():
        raise RequestError(f"input tensor alias not found in signature: {min(unknown)}")
    max_elements = max_bytes // 4 // len(dtypes)  # per input, at 4 bytes each
    inputs = {
        name: _array(name, proto, dtypes[name], max_elements)
        for name, proto in request.inputs.items()
    }
    outputs = servable.run(signature, inputs)
    if unknown := set(request.output_filter) - outputs.keys():
        raise RequestError(f"output tensor alias not found in signature: {min(unknown)}")
    reply = predict_pb2.PredictResponse(model_spec=servable.spec | {"signature_name": signature})
    for name in request.output_filter or outputs:
        array, proto = outputs[name], reply.outputs[name]
        dtype = tf.string if array.dtype == object else tf.float32
        proto.dtype = dtype.as_datatype_enum
        for size in array.shape:
            proto.tensor_shape.dim.add(size=size)
        getattr(proto, VALUE_FIELDS[dtype]).extend(array.ravel().tolist())
    return reply


def _array(name: str, proto: Any, dtype: tf.DType, max_elements: int) -> np.ndarray:
    if proto.dtype != dtype.as_datatype_enum:
        raise RequestError(f"the input {name} must be of the type {dtype.name}")
    shape = [dim.size for dim in proto.tensor_shape.dim]
    cells = getattr(proto, VALUE_FIELDS[dtype])
    if math.prod(shape) == len(cells) and min(shape, default=0) >= 0:  # faster than make_ndarray
        return np.array(cells[:], dtype.as_numpy_dtype).reshape(shape)
    try:
        # A TensorProto repeats its last value to fill the shape, so a small request can expand.
        if math.prod(shape) > max_elements and not proto.tensor_content:
            raise ValueError("it is too large")
        return np.asarray(tf.make_ndarray(proto))
    except ValueError as error:
        raise RequestError(f"tensor parsing error in {name}: {error}") from None
