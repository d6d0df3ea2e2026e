"""Load a `Config` from YAML files or a dict, and apply `--set` overrides."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from pipeline.config.inputs import field_name_for
from pipeline.config.root import Config, Source
from pipeline.errors import UserError, suggest

MAX_REPORTED_ERRORS = 10  # keeps the message to one screen


class _Loader(yaml.SafeLoader):
    """Rejects duplicate keys, and parses scalars as YAML 1.2: `1e-3` is a number, `no` is text."""

    yaml_implicit_resolvers: dict[Any, Any] = {}

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value!r} is given twice", key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes text that `_Loader` would take for a number."""


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    for _yaml_class in (_Loader, _Dumper):
        _yaml_class.add_implicit_resolver(
            f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None
        )


def settings_of(given: object) -> tuple[dict[str, Any], Source]:
    """Read the raw settings of a YAML file or a dict, merged over the configs that it extends."""
    if isinstance(given, Mapping):
        return _apply_extends(_plain(given), Path(), ()), Source()
    if not isinstance(given, str | Path):
        raise UserError(
            f"a config is a YAML file, a dict or an export's folder, and not {given!r:.60}"
        )
    return _read(Path(given), ()), Source(os.path.abspath(given))


def load_config(
    path: str | Path | Mapping[str, Any],
    overrides: Sequence[str] = (),
    read: Callable[[object], tuple[dict[str, Any], Source]] = settings_of,
) -> Config:
    """Read a config, apply overrides, and validate the result.

    Args:
        path: a YAML file, or a dict of settings.
        overrides: strings of the form `dotted.key=value`, where the value is YAML.
        read: the function that turns `path` into raw settings and their source.

    Returns:
        The validated config. Its name defaults to the file's name.
    """
    settings, source = read(path)
    if not isinstance(overrides, list | tuple) or not all(isinstance(o, str) for o in overrides):
        raise UserError(f"overrides are a list, as in ['model.dim=32'], and not {overrides!r:.60}")
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key:
            raise UserError(f"--set {override!r}: expected dotted.key=value")
        _assign(settings, key, _parse(value, f"--set {key}"))
    stem = Path(source.path or "model").stem
    source = replace(source, gives_name="name" in settings)
    settings.setdefault(
        "name", stem if re.fullmatch(r"[\w.-]+", stem, re.ASCII) else field_name_for(stem)
    )
    config = validate(settings, str(path) if isinstance(path, str | Path) else "the config")
    config._source = source
    return config


def _plain(value: Any) -> Any:
    """Deep-copy a value, converting paths, tuples and NumPy values to plain YAML types."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def from_yaml(text: str) -> dict[str, Any]:
    return dict(_parse(text, "the draft"))


def changed(config: Config, changes: Mapping[str, Any]) -> Config:
    """Return a validated copy of `config` with the value of each dotted key replaced."""
    settings = config.model_dump()
    for key, value in changes.items():
        _assign(settings, key, _plain(value))
    result = validate(settings, config.name)
    result._source = config.source
    return result


def to_yaml(config: Config, everything: bool = True) -> str:
    settings = config.model_dump(exclude_defaults=not everything)
    return yaml.dump(
        settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None
    )


def validate(settings: dict[str, Any], source: str) -> Config:
    """Build a `Config`, reporting validation errors as a `UserError` that names `source`."""
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        problems = [_describe(problem) for problem in error.errors()]
        indent = " " if len(problems) == 1 else "\n  "
        raise UserError(indent.join([f"{source}:", *problems[:MAX_REPORTED_ERRORS]])) from None


def _describe(problem: Any) -> str:
    """Format one pydantic error for the user."""
    key, given = ".".join(map(str, problem["loc"])), problem["input"]
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    elif problem["type"] == "missing":
        message = "is needed"
    elif problem["type"] == "literal_error":
        choices = re.findall(r"'(.*?)'", problem["ctx"]["expected"])
        message = f"{given!r} is not a choice. {suggest(given, choices)}"
    elif problem["type"] == "model_type":
        message = f"expected keys and values, as in {{key: value}}, but got {given!r}"
    elif problem["type"] == "string_pattern_mismatch" and key.endswith("separator"):
        message = f"expected ASCII characters other than a quote, but got {given!r}"
    else:
        message = f"{problem['msg'].replace('Input should be', 'expected')}, but got {given!r:.80}"
    return f"{key}: {message}" if key else message


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """Read a YAML config. `children` lists the files that extend it, to detect cycles."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself")
    try:
        settings = _parse(path.read_text(encoding="utf-8-sig"), str(path))
    except (OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8 text")
        raise UserError(f"cannot read the config {path}: {reason}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{path}: expected keys such as workdir, data and fields")
    return _apply_extends(settings, path.parent, (*children, path.resolve()))


def _apply_extends(
    settings: dict[str, Any], folder: Path, children: tuple[Path, ...]
) -> dict[str, Any]:
    """Merge `settings` over the configs that its `extends` key names."""
    parents = settings.pop("extends", None) or []
    merged: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        merged = _merge(merged, _read(folder / str(parent), children))
    merged.pop("name", None)  # an inherited name would make two configs share a run folder
    return _merge(merged, settings)


def _parse(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{source}{where}: bad YAML: {getattr(error, 'problem', error)}") from None


def _merge(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in top.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge(merged[key], value) if both else value
    return merged


def _assign(settings: dict[str, Any], dotted: str, value: Any) -> None:
    *sections, last = dotted.split(".")
    for section in sections:
        inner = settings.get(section) or {}
        if not isinstance(inner, dict):
            raise UserError(f"cannot set {dotted}: {section} has no keys")
        settings[section] = dict(inner)  # a copy, since YAML aliases share objects
        settings = settings[section]
    settings[last] = value
