"""Loads a config from a user's file, from a run's own copy, or from an export."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline import migrations
from pipeline.config import Config, loading
from pipeline.config.root import Source
from pipeline.config.settings import Settings
from pipeline.errors import UserError
from pipeline.runs.layout import RunFolder
from pipeline.runs.run import Run
from pipeline.runtime import files

EXPORT_CONFIG = "assets.extra/config.json"
NO_FILE = "-"  # replaces file paths in an export's config


def load_config(path: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Read and check a config.

    Args:
        path: a YAML file, the same keys as a dict, or the folder of an export.
        overrides: each is `dotted.key=value`, with a YAML value.

    Returns:
        The config, which cannot be changed.

    Example:
        load_config("ads.yaml", ["model.dim=32"])
    """
    return loading.load_config(path, overrides, _settings_of)


def _settings_of(given: object) -> tuple[Settings, Source]:
    if isinstance(given, str | Path) and ("://" in str(given) or Path(given).is_dir()):
        folder = files.absolute(str(given))
        return _of_export(folder), Source(export=folder)
    settings, source = loading.settings_of(given)
    folder = (source.path or "").removesuffix("/config.yaml")
    pointer = f"{folder}/model.json"
    if source.path not in (None, folder) and files.exists(pointer):
        # A run's own copy holds the resolved defaults. Drop them, so they are derived again.
        entry = Run(RunFolder(folder)).entry(files.read_json(pointer)["id"])
        settings = migrations.config(settings)
        for key in settings.keys() & {"model", "train"}:
            settings[key] = _without_derived(
                settings[key], entry.used[key], entry.asked.get(key, {})
            )
    return settings, source


def _without_derived(given: Settings, used: Settings, asked: Settings) -> Settings:
    """Drop the values that training derived, unless the user has changed them since."""
    kept = {}
    for key, value in given.items():
        if isinstance(value, dict) and isinstance(used.get(key), dict):
            kept[key] = _without_derived(value, used[key], asked.get(key, {}))
        elif key in asked or value != used.get(key):
            kept[key] = value
    return kept


def for_export(config: Config) -> Settings:
    """Return the settings that an export keeps: how rows are read and scored, without paths."""
    whole = config.model_dump(exclude_defaults=True)
    data = {key: value for key, value in whole["data"].items() if key != "frozen_schema"}
    data["tables"] = {n: table | {"path": NO_FILE} for n, table in data.get("tables", {}).items()}
    return {
        "name": config.name,
        "data": data | {"train": NO_FILE, "validation": NO_FILE, "test": NO_FILE},
        "model": whole.get("model", {}),
        "train": config.train.model_dump(include={"objective", "k"}),
    }


def _of_export(folder: str) -> Settings:
    if not files.exists(schema := f"{folder}/assets.extra/schema.json"):
        raise UserError(
            f"{folder} is neither a config file nor an export such as WORKDIR/NAME/export/1"
        )
    fields = {f["name"]: f["settings"] for f in migrations.read(schema, "schema")["fields"]}
    stored = migrations.export_config(f"{folder}/{EXPORT_CONFIG}")
    return stored | {"workdir": folder, "fields": fields}
