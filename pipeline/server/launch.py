"""`xfm serve`: choosing a server, and starting it."""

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
    """Become TF Serving if it is there. Only in Docker can that be kept to this machine."""
    if config.source.export:
        _serve_builtin(config, public, ports, lambda _: None)
        return
    run = Run.of(config)
    run.version()
    pointer.refresh(run)
    folder, installed = run.folder, shutil.which("tensorflow_model_server")
    started = partial(server_status.note_port, folder)
    if not builtin and installed and public:
        command = ["tensorflow_model_server", *server_flags(folder, ports[1], ports[0])]
    elif not builtin and files.is_local(folder.path) and _docker_runs():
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
        _serve_builtin(config, public, ports, started)
        return
    started(ports[0])
    say("serve", f"{command[0]}: http://localhost:{ports[0]}/v1/models/{config.name}:predict")
    os.execvp(command[0], command)


def _serve_builtin(
    config: Config, public: bool, ports: tuple[int, int], started: Callable[[int], None]
) -> None:
    with library_settings():
        from pipeline.server import builtin

        builtin.serve(config, "0.0.0.0" if public else "127.0.0.1", ports, started)


def _docker_runs() -> bool:
    asked = shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True)
    return bool(asked and asked.returncode == 0)
