"""Convert between JSON and tensors for `:predict`, following TF Serving's rules."""

import base64
import json
from itertools import chain
from typing import Any

import numpy as np
import tensorflow as tf

from pipeline.server.models import RequestError, Servable


def predict(servable: Servable, body: bytes) -> bytes:
    """Answer a request in the row format (`instances`) or the columnar format (`inputs`)."""
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"JSON Parse error: {error}") from None
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise RequestError(
            "The body must be an object with exactly one of 'instances' and 'inputs'"
        )
    signature = request.get("signature_name", "")
    if not isinstance(signature, str):
        raise RequestError("'signature_name' key must be a string value")
    signature = signature or "serving_default"
    dtypes = servable.inputs_of(signature)
    by_row = "instances" in request
    given = (
        _rows_to_columns(request["instances"], dtypes)
        if by_row
        else _named_inputs(request["inputs"], dtypes)
    )
    inputs = {name: _to_array(name, given[name], dtype) for name, dtype in dtypes.items()}
    outputs = {name: _to_json(each) for name, each in servable.run(signature, inputs).items()}
    if len(outputs) == 1:
        [reply] = outputs.values()
    elif by_row:
        reply = [
            dict(zip(outputs, row, strict=True)) for row in zip(*outputs.values(), strict=True)
        ]
    else:
        reply = outputs
    return json.dumps({"predictions" if by_row else "outputs": reply}).encode()


def _is_base64(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == ["b64"] and isinstance(value["b64"], str)


def _named_inputs(value: Any, dtypes: dict[str, tf.DType]) -> dict[str, Any]:
    """Return the inputs by name. The name is optional if the signature has only one input."""
    if not isinstance(value, dict) or _is_base64(value):
        if len(dtypes) > 1:
            raise RequestError(f"these inputs are needed by name: {', '.join(dtypes)}")
        return dict.fromkeys(dtypes, value)
    if missing := dtypes.keys() - value.keys():
        raise RequestError(f"Missing named input: {min(missing)}")
    return value


def _rows_to_columns(instances: Any, dtypes: dict[str, tf.DType]) -> dict[str, list[Any]]:
    if not (isinstance(instances, list) and instances):
        raise RequestError("'instances' must be a list with at least one element")
    rows = [_named_inputs(instance, dtypes) for instance in instances]
    for row in (row for row in rows if len(row) > len(dtypes)):
        raise RequestError(
            f"JSON object: does not have named input: {min(row.keys() - dtypes.keys())}"
        )
    return {name: [row[name] for row in rows] for name in dtypes}


def _to_array(name: str, value: Any, dtype: tf.DType) -> np.ndarray:
    shape, cells = [], [value]
    while cells and isinstance(cells[0], list):
        if any(not isinstance(cell, list) or len(cell) != len(cells[0]) for cell in cells):
            raise RequestError(f"The lists of {name} are not rectangular")
        shape.append(len(cells[0]))
        cells = list(chain.from_iterable(cells))
    allowed: set[type] = {int, float} if dtype.is_floating else {int}
    if dtype == tf.string:
        allowed = {str}
    try:
        if not set(map(type, cells)) <= allowed:
            cells = [
                cell if type(cell) in allowed else _decode_base64(cell, dtype) for cell in cells
            ]
        if dtype == tf.string:
            cells = [cell.encode() if isinstance(cell, str) else cell for cell in cells]
        return np.array(cells, dtype.as_numpy_dtype).reshape(shape)
    except (ValueError, OverflowError) as error:
        raise RequestError(f"Failed to process the input {name}: {error}") from None


def _decode_base64(cell: Any, dtype: tf.DType) -> bytes:
    if not (dtype == tf.string and _is_base64(cell)):
        raise ValueError(
            f"JSON Value: {json.dumps(cell):.100} is not of expected type: {dtype.name}"
        )
    return base64.b64decode(cell["b64"], validate=True)


def _to_json(tensor: np.ndarray) -> Any:
    if tensor.dtype == object:
        tensor = np.vectorize(bytes.decode, otypes=[object])(tensor)
    return tensor.tolist()
