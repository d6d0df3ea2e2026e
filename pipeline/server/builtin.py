"""The built-in server: one process that follows a models.config, or holds one export."""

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

MAX_BYTES = 64 << 20  # in a request
POLL_SECONDS, GRACE_SECONDS = 0.5, 5


def serve(
    config: Config, host: str, ports: tuple[int, int], started: Callable[[int], None]
) -> None:
    """Until SIGINT or SIGTERM. `ports` are for REST and gRPC, and `started` gets the first."""
    models = Models()
    if folder := config.source.export:
        number = int(name) if (name := folder.rpartition("/")[2]).isdecimal() else 1
        models.load(config.name, number, folder)
        models.by_name[config.name].labels = {"stable": number, "canary": number}
        path = None
    else:
        models.accept(parse_models_config(path := models_config_path(RunFolder.of(config))))
        models.follow()
    if not any(versions.loaded for versions in models.by_name.values()):
        raise UserError("no version could be loaded, so there is nothing to serve")
    asyncio.run(_listen(models, path, host, ports, started))


async def _listen(
    models: Models,
    path: str | None,
    host: str,
    ports: tuple[int, int],
    started: Callable[[int], None],
) -> None:
    stop, grpc_server = asyncio.Event(), rpc.server(models, MAX_BYTES)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await (
        runner := web.AppRunner(rest.application(models, MAX_BYTES), shutdown_timeout=GRACE_SECONDS)
    ).setup()
    try:
        grpc_port = grpc_server.add_insecure_port(f"{host}:{ports[1]}")
        await web.TCPSite(runner, host, ports[0]).start()
    except (RuntimeError, OSError):
        raise UserError(
            f"cannot listen on the ports {ports[0]} and {ports[1]}. Is another server running? "
            "Choose others with --port and --grpc-port"
        ) from None
    grpc_server.start()
    started(port := runner.addresses[0][1])
    for name in models.by_name:
        say("serve", f"http://{host}:{port}/v1/models/{name}:predict, and gRPC on port {grpc_port}")
    following = asyncio.create_task(_follow(models, path)) if path else None
    await stop.wait()
    if following:
        following.cancel()
    stopped = grpc_server.stop(GRACE_SECONDS)
    await runner.cleanup()
    stopped.wait()


async def _follow(models: Models, path: str) -> None:
    """A file that is rejected leaves the last accepted one in force."""
    said = None
    while True:
        await asyncio.sleep(POLL_SECONDS)
        try:
            try:
                models.accept(await asyncio.to_thread(parse_models_config, path))
            finally:
                await asyncio.to_thread(models.follow)
            said = None
        except (UserError, OSError) as error:
            if said != (said := str(error)):
                say("serve", said)
