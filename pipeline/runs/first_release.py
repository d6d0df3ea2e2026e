"""Workdirs of release 0.1.0, which kept no ledger and one set of records."""

import io
import struct
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import yaml

from pipeline.config import Config
from pipeline.config.loading import changed, validate
from pipeline.errors import UserError
from pipeline.runs import contents, server_files
from pipeline.runs.layout import RECORDS_MARKER, TRAINING_MARKER, RunFolder, Workdir
from pipeline.runs.ledger import (
    Entry,
    InputFile,
    Settings,
    Version,
    Versions,
    asked_for,
    data_settings,
    file_patterns,
    model_settings,
)
from pipeline.runtime import files, listing

OLD_DEFAULTS = {"epochs": 20, "patience": 2, "threads": 2, "average": 0.0, "linear_l2": 0.0}


def read(folder: RunFolder) -> tuple[Versions, dict[str, Entry]]:
    """The ledger that the folder would have had. For a new folder, an empty one."""
    entries, versions, previous = _entries(folder), [], None
    for number in filter(folder.is_exported, folder.export_numbers()):
        path = f"{folder.export(number)}/assets.extra/export.json"
        about = files.read_versioned(path, 1)
        training, time = about["training"], _time(path)
        entries.setdefault(training, Entry(id=training, started=time, asked={"data": {}}))
        export = {key: about[key] for key in ("precision", "top_k")}
        versions.append(
            Version(number=number, entry=training, export=export, published=time, previous=previous)
        )
        previous = number
    numbers = {version.number for version in versions}
    listed = server_files.read_models_config(folder).versions
    served = max(numbers & listed or numbers, default=None)
    _mark_withdrawn(versions, entries, served)
    counter = f"{folder.path}/last_version.json"
    last_number = files.read_json(counter) if files.exists(counter) else 0
    return Versions(served=served, versions=versions, last_number=last_number), entries


def _entries(folder: RunFolder) -> dict[str, Entry]:
    """Each training stored the recipes that led to it, so its parent has all but the last."""
    summaries = {
        training: files.read_versioned(f"{folder.training(training)}/{TRAINING_MARKER}", 1)
        for training in files.children(folder.trainings)
        if folder.is_trained(training)
    }
    if any("recipes" not in summary for summary in summaries.values()):
        raise UserError(f"{folder.versions} is missing. Restore the ledger from a backup")
    by_recipes = {tuple(summary["recipes"]): training for training, summary in summaries.items()}
    record_keys = _record_keys(folder.workdir)
    entries: dict[str, Entry] = {}
    for training, summary in sorted(summaries.items(), key=lambda item: len(item[1]["recipes"])):
        path, recipes = folder.training(training), tuple(summary["recipes"])
        text = files.read_bytes(f"{path}/config.yaml")
        config = validate(yaml.safe_load(text), f"{path}/config.yaml")
        started, asked, parent = (
            _time(f"{path}/config.yaml"),
            asked_for(without_old_defaults(config)),
            None,
        )
        for count in range(1, len(recipes)):
            ancestor = by_recipes.get(recipes[:count]) or files.digest(recipes[:count])
            # An ancestor that the user deleted had these settings, as far as anyone can tell.
            deleted = asked | {"data": data_settings(asked)[0]}
            entries.setdefault(
                ancestor, Entry(id=ancestor, parent=parent, started=started, asked=deleted)
            )
            parent = ancestor
        metrics = f"{path}/metrics.json"
        entries[training] = Entry(
            id=training,
            parent=parent,
            started=started,
            inputs=[InputFile(split="train", path=pattern) for pattern in summary["train"]],
            records=next(
                (
                    key
                    for key in record_keys
                    if recipe(without_old_defaults(config), key) == recipes[-1]
                ),
                None,
            ),
            asked=asked,
            used=config.model_dump(),
            metrics=files.read_json(metrics) if files.exists(metrics) else None,
        )
    return entries


def without_old_defaults(config: Config) -> Config:
    """Without the defaults that that release had, and that now come from the data."""
    same = [key for key, value in OLD_DEFAULTS.items() if getattr(config.train, key) == value]
    return changed(config, {f"train.{key}": None for key in same})


def _mark_withdrawn(versions: list[Version], entries: dict[str, Entry], served: int | None) -> None:
    """A version was rolled back if it is above the served one, or an update went round it."""
    by_entry: dict[str | None, int] = {}
    ceiling = served or 0
    for version in versions:
        if parent := entries[version.entry].parent:
            version.previous = by_entry.get(version.entry, by_entry.get(parent, version.previous))
        by_entry[version.entry] = version.number
    for version in reversed(versions):
        version.withdrawn = version.number > ceiling
        if not version.withdrawn:
            ceiling = version.previous or 0


def with_inputs(folder: RunFolder, entries: Iterable[Entry]) -> Iterator[Entry]:
    """The entries with the files that their patterns stand for.

    A file's content is known only if it has not been modified since. One that has, and that a
    glob or a folder matches, is taken for a later day's, unless a copy has reset all times.
    """
    for entry in list(entries):
        patterns, inputs, copied = file_patterns(entry.asked), [], _has_new_times(folder, entry)
        if not listing.expand(patterns["train"], missing_ok=True):  # from another directory?
            patterns["train"] = [file.path for file in entry.inputs]
        for split, given in patterns.items():
            named = set(map(files.absolute, given))
            for path in listing.expand(given, missing_ok=True):
                if _time(path) <= entry.started and not copied:
                    [file] = contents.identify([(split, path)], folder.workdir)
                    with io.BufferedReader(files.open_stream(path)) as lines:
                        inputs.append(file.model_copy(update={"last_line": sum(1 for _ in lines)}))
                elif path in named or copied:
                    inputs.append(contents.located(split, path, folder.workdir))
        yield entry.model_copy(update={"inputs": inputs or entry.inputs})


def _has_new_times(folder: RunFolder, entry: Entry) -> bool:
    """Whether the training seems to have started after the time in its last TensorBoard event."""
    logs = folder.tensorboard(entry.id)
    events = (files.read_bytes(f"{logs}/{name}") for name in files.children(logs)[-1:])
    started = datetime.fromisoformat(entry.started).timestamp()
    return any(struct.unpack_from("<d", event, 13)[0] < started for event in events)


def recipe(config: Config, records_id: str) -> str:
    """A name for these settings on these records. With the parent's, it makes a training's id."""
    settings = files.digest(*model_settings(asked_for(config)))
    return files.digest(records_id, settings, bool(config.train.init_from), config.data.item)


def adopt_records(workdir: Workdir) -> None:
    """Move the one set of records among the others. The caller holds the workdir's lock."""
    folder = workdir.latest_records
    if files.is_link(folder) or not files.exists(folder):
        return
    if not files.children(folder):
        files.remove(folder)
        return
    if not files.exists(f"{folder}/source.json"):
        raise UserError(f"{folder} holds files that xfm did not write. Choose another workdir")
    # A tool that follows links, copying a later release's workdir, also leaves a folder here.
    key = files.read_json(f"{folder}/source.json").get("key") or _records_id(folder)
    with files.locked(folder):
        if workdir.has_records(key):
            files.discard(folder, RECORDS_MARKER)
        else:
            files.publish(folder, workdir.records(key), RECORDS_MARKER)
    files.link(folder, workdir.records(key))


def made_records(source: dict[str, Any], asked: Settings, paths: list[tuple[str, str]]) -> bool:
    """Whether `source` describes records of this config. No `paths` stand for any files."""
    data = {key: asked["data"][key] for key in asked["data"].keys() - {"key", "frozen_schema"}}
    infos = ((split, path, files.info(path)) for split, path in paths)
    stamps = files.digest([(split, path, info.size, info.mtime_ns) for split, path, info in infos])
    same_settings = source["settings"] == files.digest(data, asked.get("fields", {}))
    return same_settings and (not paths or source["files"] == stamps)


def _record_keys(workdir: Workdir) -> list[str]:
    """Records of that release have their id for a key."""
    unmoved = files.exists(f"{workdir.latest_records}/{RECORDS_MARKER}")
    return workdir.record_keys() + ([_records_id(workdir.latest_records)] if unmoved else [])


def _records_id(folder: str) -> str:
    return str(files.read_json(f"{folder}/{RECORDS_MARKER}")["id"])


def _time(path: str) -> str:
    return str(files.info(path).mtime.astimezone(UTC).isoformat(timespec="microseconds"))
