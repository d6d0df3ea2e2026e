"""The files that start TF Serving, and starting it."""

import os
import shutil
import subprocess
from typing import Any, NoReturn

import yaml
from google.protobuf import text_format
from tensorflow_serving.config import model_server_config_pb2

from pipeline import files
from pipeline.checkpoints import Trained
from pipeline.config import Config
from pipeline.console import say
from pipeline.errors import UserError
from pipeline.serving.exports import Export, versions
from pipeline.serving.requests import Inputs, rest_body

GRPC_PORT, REST_PORT = 8500, 8501
BATCHING = """\
# Used only with --enable_batching. A request of over max_batch_size rows is then refused.
max_batch_size { value: 1024 }
batch_timeout_micros { value: 500 }
max_enqueued_batches { value: 128 }
"""


def write_server_files(config: Config, version: int, requests: dict[str, Inputs]) -> None:
    """Have the server load a new version. Labels stay where they are."""
    folder = _folder(config)
    labels = dict(_model_config(config).version_labels) or {"stable": version, "canary": version}
    present = versions(config.run_dir)
    labels = {label: number if number in present else version for label, number in labels.items()}
    _write_models_config(config, labels, {version})
    for signature, inputs in requests.items():
        files.write_json(f"{folder}/requests/{signature}.json", rest_body(signature, inputs))
    for name, text in {"batching.config": BATCHING, "compose.yaml": _compose(config)}.items():
        if not files.exists(f"{folder}/{name}"):  # these are the user's to edit
            files.write_bytes(f"{folder}/{name}", text.encode())


def served_export(config: Config) -> Export:
    """The version that answers a request with no label: after a roll-back, not the newest."""
    listed = set(_model_config(config).model_version_policy.specific.versions)
    present = versions(config.run_dir) or [Export.newest(config.run_dir).number]
    return Export.numbered(config.run_dir, max(listed.intersection(present) or present))


def route(config: Config, moves: dict[str, int]) -> None:
    """Point labels at versions, and serve only those."""
    Export.newest(config.run_dir)
    for number in moves.values():
        Export.numbered(config.run_dir, number)
    current = _model_config(config)
    labels = dict(current.version_labels)
    listed = set(current.model_version_policy.specific.versions)
    if waiting := set(moves.values()) - listed:
        # A running server refuses to move a label to a version that it has not loaded.
        _write_models_config(config, labels, listed | waiting)
        say("route", "labels not moved yet: run this again once the server has loaded that version")
        return
    if moves:
        _write_models_config(config, labels := labels | moves, set())
        # After a roll-back, the next update must not build on the model that was withdrawn.
        served = Trained.named(config.run_dir, served_export(config).about["training"])
        if served.finished:
            with files.locked(config.run_dir):
                served.make_current(config.run_dir)
    say(
        "route",
        ", ".join(f"{label} is version {number}" for label, number in sorted(labels.items())),
    )


def serve(config: Config, public: bool = False) -> NoReturn:
    """Become the real server. Only in Docker can it be kept to this machine."""
    Export.newest(config.run_dir)
    folder, installed = _folder(config), shutil.which("tensorflow_model_server")
    if installed and public:
        command = ["tensorflow_model_server", *server_flags(config)]
    elif files.is_local(folder) and _docker_runs():
        command = ["docker", "compose", "--file", f"{folder}/compose.yaml", "up"]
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


def server_flags(
    config: Config, grpc_port: int = GRPC_PORT, rest_port: int = REST_PORT
) -> list[str]:
    return [
        f"--port={grpc_port}",
        f"--rest_api_port={rest_port}",
        f"--model_config_file={_folder(config)}/models.config",
        "--model_config_file_poll_wait_seconds=10",
        "--allow_version_labels_for_unavailable_models=true",
    ]


def _folder(config: Config) -> str:
    return files.absolute(f"{config.run_dir}/serving")


def _model_config(config: Config) -> Any:
    path, stored = f"{_folder(config)}/models.config", model_server_config_pb2.ModelServerConfig()
    try:
        text_format.Parse(files.read_bytes(path) if files.exists(path) else "", stored)
    except text_format.ParseError as error:
        raise UserError(f"{path}: {error}") from None
    models = stored.model_config_list.config
    return models[0] if models else models.add()


def _write_models_config(config: Config, labels: dict[str, int], also_load: set[int]) -> None:
    server = model_server_config_pb2.ModelServerConfig()
    model = server.model_config_list.config.add(
        name=config.name,
        base_path=files.absolute(f"{config.run_dir}/export"),
        model_platform="tensorflow",
        version_labels=labels,
    )
    model.model_version_policy.specific.versions.extend(sorted(also_load | set(labels.values())))
    files.write_bytes(
        f"{_folder(config)}/models.config", text_format.MessageToString(server).encode()
    )


def _compose(config: Config) -> str:
    # The folders keep their paths in the container, so one models.config serves both ways.
    folders = [files.absolute(f"{config.run_dir}/export"), _folder(config)]
    service = {
        "image": "tensorflow/serving:latest",
        "entrypoint": ["tensorflow_model_server"],
        "command": server_flags(config),
        "ports": [f"127.0.0.1:{port}:{port}" for port in (GRPC_PORT, REST_PORT)],
        "volumes": [
            {"type": "bind", "source": path, "target": path, "read_only": True} for path in folders
        ],
    }
    return yaml.safe_dump({"services": {"model": service}}, sort_keys=False).replace("$", "$$")
