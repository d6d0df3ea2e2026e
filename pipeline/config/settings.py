"""A config as plain data, and the parts of it that identify records and trainings."""

from typing import Any

from pipeline.config.root import Config
from pipeline.runtime import files

Settings = dict[str, Any]


def explicit_settings(config: Config) -> Settings:
    """Return only the settings that differ from the defaults, which a later release may change."""
    return config.model_dump(exclude_defaults=True)


def model_settings(settings: Settings) -> tuple[Settings, Settings]:
    """Return the `model` and `train` settings, without the warm start keys."""
    train = settings.get("train", {})
    fitting = {key: train[key] for key in train if key not in ("continue_from", "init_from")}
    return settings.get("model", {}), fitting


def data_settings(settings: Settings) -> tuple[Settings, Settings]:
    """Return the `data` and `fields` settings that affect encoding, without file locations."""
    ignored = ("train", "validation", "test", "key", "frozen_schema", "allow_leaks")
    data = {key: value for key, value in settings["data"].items() if key not in ignored}
    if tables := data.get("tables"):
        data["tables"] = {name: table | {"path": None} for name, table in tables.items()}
    return data, settings.get("fields", {})


def label_settings(settings: Settings) -> Settings:
    """Return the `data` settings that say what stored labels, weights and groups mean."""
    keys = "label", "positive", "weight", "group", "item", "implicit", "keep_negatives"
    found = {key: settings["data"].get(key) for key in keys}
    return found | {
        "seed": found["keep_negatives"] and settings["data"].get("split", {}).get("seed")
    }


def file_patterns(settings: Settings) -> dict[str, list[str]]:
    return {split: settings["data"].get(split) or [] for split in ("train", "validation", "test")}


def encoding_id(
    config: Config, schema: Settings | None = None, learn_all: bool = False, grow: bool = False
) -> str:
    """Hash everything that determines a set of records, except the input files' content."""
    return files.digest(data_settings(explicit_settings(config)), schema, learn_all, grow)


def recipe_digest(config: Config, records_id: str) -> str:
    """Hash the model settings and the records. With the parent's id, this identifies a training."""
    settings = files.digest(*model_settings(explicit_settings(config)))
    return files.digest(records_id, settings, bool(config.train.init_from), config.data.item)
