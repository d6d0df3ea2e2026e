"""The built-in server: one process that serves the versions in a models.config, or one export."""

import asyncio
import signal
from collections.abc import Callable

from aiohttp import web

from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.runs.layout import RunFolder
from pipeline.runs.server_files import models_config_path, parse_models_config
from pipeline.runtime.console import say
from pipeline.server import rest, rpc
from pipeline.server.models import Models

MAX_REQUEST_BYTES = 64 << 20  # bounds the memory that one request can take
POLL_SECONDS = 0.5  # models.config is small, so frequent polling is cheap and roll-outs are quick
GRACE_SECONDS = 5  # time for requests in progress to finish at shutdown


def serve(
    config: Config, host: str, ports: tuple[int, int], on_start: Callable[[int], None]
) -> None:
    """Serve until SIGINT or SIGTERM. `ports` are (REST, gRPC); `on_start` gets the REST port."""
    models = Models()
    if folder := config.source.export:
        name = folder.rpartition("/")[2]
        number = int(name) if name.isdecimal() else 1
        models.load(config.name, number, folder)
        models.by_name[config.name].labels = {"stable": number, "canary": number}
        path = None
    else:
        path = models_config_path(RunFolder.of(config))
        models.accept(parse_models_config(path))
        models.follow()
    if not any(versions.loaded for versions in models.by_name.values()):
        raise UserError("no version could be loaded, so there is nothing to serve")
    asyncio.run(_listen(models, path, host, ports, on_start))


async def _listen(
    models: Models,
    path: str | None,
    host: str,
    ports: tuple[int, int],
    on_start: Callable[[int], None],
) -> None:
    stop = asyncio.Event()
    grpc_server = rpc.server(models, MAX_REQUEST_BYTES)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    application = rest.application(models, MAX_REQUEST_BYTES)
    runner = web.AppRunner(application, shutdown_timeout=GRACE_SECONDS)
    await runner.setup()
    try:
        grpc_port = grpc_server.add_insecure_port(f"{host}:{ports[1]}")
        await web.TCPSite(runner, host, ports[0]).start()
    except (RuntimeError, OSError):
        raise UserError(
            f"cannot listen on the ports {ports[0]} and {ports[1]}. Is another server running? "
            "Choose others with --port and --grpc-port"
        ) from None
    grpc_server.start()
    port = runner.addresses[0][1]
    on_start(port)
    for name in models.by_name:
        say("serve", f"http://{host}:{port}/v1/models/{name}:predict, and gRPC on port {grpc_port}")
    polling = asyncio.create_task(_poll_config(models, path)) if path else None
    await stop.wait()
    if polling:
        polling.cancel()
    stopped = grpc_server.stop(GRACE_SECONDS)
    await runner.cleanup()
    stopped.wait()


async def _poll_config(models: Models, path: str) -> None:
    """Reload models.config periodically. If it is invalid, the last valid one stays in effect."""
    last_error = None
    while True:
        await asyncio.sleep(POLL_SECONDS)
        try:
            try:
                models.accept(await asyncio.to_thread(parse_models_config, path))
            finally:
                await asyncio.to_thread(models.follow)
            last_error = None
        except (UserError, OSError) as error:
            if str(error) != last_error:  # log a persistent error once
                last_error = str(error)
                say("serve", last_error)
