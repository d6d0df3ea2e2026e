"""Choose between TF Serving, TF Serving in Docker and the built-in server, and start it."""

import os
import shutil
import subprocess
from collections.abc import Callable
from functools import partial

from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.runs import pointer, server_status
from pipeline.runs.run import Run
from pipeline.runs.server_files import GRPC_PORT, REST_PORT, compose_path, server_flags
from pipeline.runtime import files
from pipeline.runtime.console import say
from pipeline.runtime.process import library_settings


def serve(
    config: Config,
    public: bool = False,
    builtin: bool = False,
    ports: tuple[int, int] = (REST_PORT, GRPC_PORT),
) -> None:
    """Replace this process with TF Serving if it is available, or else run the built-in server.

    Outside Docker, TF Serving cannot be restricted to localhost, so it requires `public`.
    """
    if config.source.export:
        _serve_builtin(config, public, ports, lambda _: None)
        return
    run = Run.of(config)
    run.version()  # raises if nothing has been published
    pointer.refresh(run)
    folder = run.folder
    installed = shutil.which("tensorflow_model_server")
    on_start = partial(server_status.record_port, folder)
    if not builtin and installed and public:
        command = ["tensorflow_model_server", *server_flags(folder, ports[1], ports[0])]
    elif not builtin and files.is_local(folder.path) and _docker_is_running():
        if ports != (REST_PORT, GRPC_PORT):
            raise UserError(
                f"Docker's ports are in {compose_path(folder)}. Edit it, or add --builtin"
            )
        command = ["docker", "compose", "--file", compose_path(folder), "up"]
    elif not builtin and installed:
        raise UserError(
            "tensorflow_model_server listens on every interface, with no authentication. Add "
            "--public to allow that, or --builtin to stay on localhost"
        )
    else:
        _serve_builtin(config, public, ports, on_start)
        return
    on_start(ports[0])
    say("serve", f"{command[0]}: http://localhost:{ports[0]}/v1/models/{config.name}:predict")
    os.execvp(command[0], command)


def _serve_builtin(
    config: Config, public: bool, ports: tuple[int, int], on_start: Callable[[int], None]
) -> None:
    with library_settings():
        from pipeline.server import builtin

        builtin.serve(config, "0.0.0.0" if public else "127.0.0.1", ports, on_start)


def _docker_is_running() -> bool:
    result = shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True)
    return bool(result and result.returncode == 0)
