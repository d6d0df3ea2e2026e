"""TF Serving's REST API, on aiohttp."""

import asyncio
import re
from typing import Any

from aiohttp import web
from google.protobuf.json_format import MessageToDict
from grpc import StatusCode

from pipeline.server import json_tensors
from pipeline.server.models import Models, RequestError

PATH = re.compile(
    r"(?i)/v1/models/([^/:]+)(?:/versions/(\d{1,18})|/labels/(\w+))?(/metadata|:\w+)?"
)
HTTP_STATUS = {
    StatusCode.NOT_FOUND: 404,
    StatusCode.INTERNAL: 500,
    StatusCode.RESOURCE_EXHAUSTED: 413,
}


def application(models: Models, max_bytes: int) -> web.Application:
    async def handle(request: web.Request) -> web.Response:
        try:
            return await _answer(models, request)
        except web.HTTPRequestEntityTooLarge:
            failure = RequestError(
                f"the body is over {max_bytes:,} bytes", StatusCode.RESOURCE_EXHAUSTED
            )
        except RequestError as error:
            failure = error
        return web.json_response({"error": str(failure)}, status=HTTP_STATUS.get(failure.code, 400))

    app = web.Application(client_max_size=max_bytes)
    app.router.add_route("*", "/{path:.*}", handle)
    return app


async def _answer(models: Models, request: web.Request) -> web.Response:
    if not (parts := PATH.fullmatch(request.path)):
        raise RequestError(f"Malformed request: {request.method} {request.path}")
    model_spec = parts[1], int(parts[2]) if parts[2] else None, parts[3]
    match request.method, (parts[4] or "").lower():
        case "POST", ":predict":
            body = await request.read()
            reply = await asyncio.to_thread(json_tensors.predict, models.find(*model_spec), body)
            return web.Response(body=reply, content_type="application/json")
        case "GET", "":
            return web.json_response(_as_json(models.status(*model_spec)))
        case "GET", "/metadata":
            metadata = _as_json(models.find(*model_spec).metadata())
            del metadata["metadata"]["signature_def"]["@type"]
            return web.json_response(metadata)
        case "POST", ":classify" | ":regress":
            raise RequestError(f"the export does not offer {parts[4]}. Use :predict")
    raise RequestError(f"Malformed request: {request.method} {request.path}")


def _as_json(message: Any) -> dict[str, Any]:
    return dict(
        MessageToDict(
            message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
    )
