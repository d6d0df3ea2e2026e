"""Writes the files that start TF Serving and tell it which versions to load."""

import re
from typing import Any, NamedTuple

import yaml
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from pipeline.errors import UserError
from pipeline.runs.layout import RunFolder
from pipeline.runs.ledger import ServerListing
from pipeline.runtime import files

GRPC_PORT, REST_PORT = 8500, 8501
POLL_SECONDS = 10  # how often the server rereads models.config, which bounds a roll-out's delay
BATCHING = """\
# Used only with --enable_batching. A request of over max_batch_size rows is then refused.
max_batch_size { value: 1024 }
batch_timeout_micros { value: 500 }
max_enqueued_batches { value: 128 }
"""
MONITORING = 'prometheus_config { enable: true path: "/monitoring/prometheus/metrics" }\n'
IMAGE = "tensorflow/serving:2.20.0"


class ModelsConfig(NamedTuple):
    versions: set[int]
    labels: dict[str, int]
    name: str


def models_config_path(folder: RunFolder) -> str:
    return files.absolute(f"{folder.serving}/models.config")


def compose_path(folder: RunFolder) -> str:
    return files.absolute(f"{folder.serving}/compose.yaml")


def parse_models_config(path: str) -> Any:
    try:
        return text_format.Parse(files.read_bytes(path), ModelServerConfig())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: {error}") from None


def _parse_with_own_model(folder: RunFolder) -> tuple[Any, Any]:
    """Return the parsed models.config and this run's model in it, which may have been renamed."""
    path = models_config_path(folder)
    server = parse_models_config(path) if files.exists(path) else ModelServerConfig()
    models = server.model_config_list.config
    own = (
        [m for m in models if m.name == folder.name]
        or [m for m in models if m.base_path.endswith(f"/{folder.name}/export")]
        or [m for m in models if {"stable", "canary"} <= set(m.version_labels)]
    )
    return server, own[0] if own else models.add(name=folder.name, model_platform="tensorflow")


def read_models_config(folder: RunFolder) -> ModelsConfig:
    _, model = _parse_with_own_model(folder)
    listed = set(model.model_version_policy.specific.versions)
    return ModelsConfig(listed, dict(model.version_labels), model.name)


def write_server_files(
    folder: RunFolder,
    written: ServerListing,
    versions: set[int],
    labels: dict[str, int],
    usable: set[int],
) -> None:
    """List `versions`, the labelled versions, and any `usable` ones that the user added.

    Anything else that differs from `written` is a user's edit, and is kept. Updates `written`.
    """
    server, model = _parse_with_own_model(folder)
    exports = files.absolute(folder.exports)
    path = models_config_path(folder)
    for name, text in (("batching.config", BATCHING), ("monitoring.config", MONITORING)):
        if not files.exists(f"{folder.serving}/{name}"):
            files.write_bytes(f"{folder.serving}/{name}", text.encode())
    last_path = written.base_path or model.base_path
    if not files.exists(compose := compose_path(folder)):
        files.write_bytes(compose, _compose(folder).encode())
    elif last_path not in ("", exports):
        _rewrite_paths(compose, last_path, exports)
    before = text_format.MessageToString(server)
    listed = model.model_version_policy.specific.versions
    user_added = usable & (set(listed) - set(written.versions)) if written.base_path else set()
    written.versions = sorted((versions | set(labels.values())) - user_added)
    written.base_path = exports
    listed[:] = sorted({*written.versions, *user_added})
    model.base_path = exports if model.base_path in ("", last_path) else model.base_path
    model.version_labels.update(labels)
    if (text := text_format.MessageToString(server)) != before:
        old = files.read_bytes(path).decode() if files.exists(path) else ""
        # The parser drops comments, so collect those outside quotes and put them on top.
        comments = re.findall(r"""(?m)^(?:[^#"'\n]|"[^"\n]*"|'[^'\n]*')*(#.*)""", old)
        files.write_bytes(path, "\n".join([*comments, text]).encode())


def server_flags(
    folder: RunFolder, grpc_port: int = GRPC_PORT, rest_port: int = REST_PORT
) -> list[str]:
    return [
        f"--port={grpc_port}",
        f"--rest_api_port={rest_port}",
        f"--model_config_file={models_config_path(folder)}",
        f"--model_config_file_poll_wait_seconds={POLL_SECONDS}",
        "--allow_version_labels_for_unavailable_models=true",
        f"--monitoring_config_file={files.absolute(folder.serving)}/monitoring.config",
    ]


def _compose(folder: RunFolder) -> str:
    # The folders keep their paths in the container, so one models.config serves both ways.
    mounted = map(files.absolute, [folder.exports, folder.serving])
    service = {
        "image": IMAGE,
        "entrypoint": ["tensorflow_model_server"],
        "command": server_flags(folder),
        "ports": [f"127.0.0.1:{port}:{port}" for port in (GRPC_PORT, REST_PORT)],
        "volumes": [
            {"type": "bind", "source": path, "target": path, "read_only": True} for path in mounted
        ],
    }
    return yaml.safe_dump({"services": {"model": service}}, sort_keys=False).replace("$", "$$")


def _rewrite_paths(compose: str, old_exports: str, new_exports: str) -> None:
    """Update compose.yaml after a move, or a copied project would serve the original's models."""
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
