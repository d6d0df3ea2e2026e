"""The files that start TF Serving, and tell it which versions to load."""

from typing import NamedTuple

import yaml
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from pipeline.errors import UserError
from pipeline.runs.layout import RunFolder
from pipeline.runtime import files

GRPC_PORT, REST_PORT = 8500, 8501
POLL_SECONDS = 10
BATCHING = """\
# Used only with --enable_batching. A request of over max_batch_size rows is then refused.
max_batch_size { value: 1024 }
batch_timeout_micros { value: 500 }
max_enqueued_batches { value: 128 }
"""


class ModelsConfig(NamedTuple):
    versions: set[int]
    labels: dict[str, int]
    base_path: str


def models_config_path(folder: RunFolder) -> str:
    return files.absolute(f"{folder.serving}/models.config")


def compose_path(folder: RunFolder) -> str:
    return files.absolute(f"{folder.serving}/compose.yaml")


def read_models_config(folder: RunFolder) -> ModelsConfig:
    path, stored = models_config_path(folder), ModelServerConfig()
    try:
        text_format.Parse(files.read_bytes(path) if files.exists(path) else "", stored)
    except text_format.ParseError as error:
        raise UserError(f"{path}: {error}") from None
    models = stored.model_config_list.config
    model = models[0] if models else models.add()
    listed = set(model.model_version_policy.specific.versions)
    return ModelsConfig(listed, dict(model.version_labels), model.base_path)


def write_server_files(folder: RunFolder, versions: set[int], labels: dict[str, int]) -> None:
    """Have the server load these versions and the labelled ones."""
    stored = read_models_config(folder)
    wanted = ModelsConfig(versions | set(labels.values()), labels, files.absolute(folder.exports))
    # These two are the user's to edit.
    if not files.exists(batching := f"{folder.serving}/batching.config"):
        files.write_bytes(batching, BATCHING.encode())
    if not files.exists(compose := compose_path(folder)):
        files.write_bytes(compose, _compose(folder).encode())
    elif stored.base_path not in ("", wanted.base_path):
        _follow_move(compose, stored.base_path, wanted.base_path)
    if wanted == stored:
        return
    server = ModelServerConfig()
    model = server.model_config_list.config.add(
        name=folder.name,
        base_path=wanted.base_path,
        model_platform="tensorflow",
        version_labels=labels,
    )
    model.model_version_policy.specific.versions.extend(sorted(wanted.versions))
    files.write_bytes(models_config_path(folder), text_format.MessageToString(server).encode())


def server_flags(
    folder: RunFolder, grpc_port: int = GRPC_PORT, rest_port: int = REST_PORT
) -> list[str]:
    return [
        f"--port={grpc_port}",
        f"--rest_api_port={rest_port}",
        f"--model_config_file={models_config_path(folder)}",
        f"--model_config_file_poll_wait_seconds={POLL_SECONDS}",
        "--allow_version_labels_for_unavailable_models=true",
    ]


def _compose(folder: RunFolder) -> str:
    # The folders keep their paths in the container, so one models.config serves both ways.
    mounted = map(files.absolute, [folder.exports, folder.serving])
    service = {
        "image": "tensorflow/serving:latest",
        "entrypoint": ["tensorflow_model_server"],
        "command": server_flags(folder),
        "ports": [f"127.0.0.1:{port}:{port}" for port in (GRPC_PORT, REST_PORT)],
        "volumes": [
            {"type": "bind", "source": path, "target": path, "read_only": True} for path in mounted
        ],
    }
    return yaml.safe_dump({"services": {"model": service}}, sort_keys=False).replace("$", "$$")


def _follow_move(compose: str, old_exports: str, new_exports: str) -> None:
    """A copied project would otherwise serve the original's models."""
    old, new = (
        path.removesuffix("export").replace("$", "$$") for path in (old_exports, new_exports)
    )

    def moved(value: object) -> object:
        if isinstance(value, dict):
            return {key: moved(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(moved, value))
        return value.replace(old, new) if isinstance(value, str) else value

    try:
        settings = moved(yaml.safe_load(files.read_bytes(compose)))
    except yaml.YAMLError as error:
        raise UserError(f"{compose}: {error}") from None
    files.write_bytes(compose, yaml.safe_dump(settings, sort_keys=False).encode())
