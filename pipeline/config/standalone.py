"""The part of a config that an export keeps, so that its folder can stand for one."""

from typing import Any

from pipeline.config.root import Config
from pipeline.errors import UserError
from pipeline.runtime import files

PATH = "assets.extra/config.json"
NO_FILE = "-"


def kept(config: Config) -> dict[str, Any]:
    """How rows are read and scored. It names no file."""
    whole = config.model_dump(exclude_defaults=True)
    data = {
        k: v for k, v in whole["data"].items() if k not in ("validation", "test", "frozen_schema")
    }
    data["tables"] = {
        name: table | {"path": NO_FILE} for name, table in data.get("tables", {}).items()
    }
    return {
        "name": config.name,
        "data": data | {"train": NO_FILE, "validation": NO_FILE, "test": NO_FILE},
        "model": whole.get("model", {}),
        "train": config.train.model_dump(include={"objective", "k"}),
    }


def read(folder: str) -> dict[str, Any]:
    folder = files.absolute(folder)
    if not files.exists(schema := f"{folder}/assets.extra/schema.json"):
        raise UserError(f"{folder} is no config, and no export such as WORKDIR/NAME/export/1")
    fields = {field["name"]: field["settings"] for field in files.read_json(schema)["fields"]}
    # An export of format 1 has no such file, and can still score.
    settings = {"name": "model", "data": {"train": NO_FILE, "label": "label"}}
    stored = files.read_json(path) if files.exists(path := f"{folder}/{PATH}") else settings
    return dict(stored) | {"workdir": folder, "fields": fields}
