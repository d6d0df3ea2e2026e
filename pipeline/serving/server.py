"""Starting TF Serving."""

import os
import shutil
import subprocess
from typing import NoReturn

from pipeline.config import Config
from pipeline.errors import UserError
from pipeline.runs import pointer
from pipeline.runs.run import Run
from pipeline.runs.server_files import REST_PORT, compose_path, server_flags
from pipeline.runtime import files
from pipeline.runtime.console import say


def serve(config: Config, public: bool = False) -> NoReturn:
    """Become the real server. Only in Docker can it be kept to this machine."""
    run = Run.of(config)
    run.version()
    pointer.refresh(run)
    folder, installed = run.folder, shutil.which("tensorflow_model_server")
    if installed and public:
        command = ["tensorflow_model_server", *server_flags(folder)]
    elif files.is_local(folder.path) and _docker_runs():
        command = ["docker", "compose", "--file", compose_path(folder), "up"]
    elif installed:
        raise UserError(
            "tensorflow_model_server listens on every interface, with no authentication. Add "
            "--public to allow that, or start Docker to keep it on localhost"
        )
    else:
        raise UserError(
            "TF Serving is not installed, and Docker is not running. Start Docker, or put "
            "tensorflow_model_server on PATH: https://www.tensorflow.org/tfx/serving/setup"
        )
    say("serve", f"{command[0]}: http://localhost:{REST_PORT}/v1/models/{config.name}:predict")
    os.execvp(command[0], command)


def _docker_runs() -> bool:
    asked = shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True)
    return bool(asked and asked.returncode == 0)
