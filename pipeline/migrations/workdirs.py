"""Workdirs of release 0.1.0, which had one set of records, no ledger and no users' histories."""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from pipeline.config import Config
from pipeline.config.loading import changed, validate
from pipeline.config.settings import (
    data_settings,
    encoding_id,
    explicit_settings,
    file_patterns,
    recipe_digest,
)
from pipeline.migrations import documents
from pipeline.migrations.documents import Document
from pipeline.runtime import files, listing
from pipeline.runtime.libraries import tf

OLD_DEFAULTS = {"epochs": 20, "patience": 2, "threads": 2, "average": 0.0, "linear_l2": 0.0}


def upgrade_run(run: str, config: Config | None) -> None:
    """Convert the run in that folder, and its workdir's records. Later formats need nothing."""
    workdir = os.path.dirname(run.rstrip("/")) or "."
    is_read_only = files.is_local(workdir) and not os.access(workdir, os.W_OK)
    if is_read_only and files.exists(f"{run}/ledger/versions.json"):
        return  # scoring needs no more than the ledger
    source = f"{workdir}/records/source.json"
    if files.exists(source) and "key" not in files.read_json(source):
        _move_records(workdir)
    for key in files.children(f"{workdir}/records.d"):
        if key.isalnum() and files.exists(f"{workdir}/records.d/{key}/source.json"):
            _describe_records(f"{workdir}/records.d/{key}", config)
    paths = (f"{run}/checkpoints/{name}" for name in files.children(f"{run}/checkpoints"))
    summaries = {
        path: summary
        for path in paths
        if files.exists(f"{path}/trained.json")
        and "recipes" in (summary := files.read_json(f"{path}/trained.json"))
    }
    if summaries and not files.exists(f"{run}/ledger/versions.json"):
        with files.locked(f"{run}/ledger", wait=True):
            if not files.exists(f"{run}/ledger/versions.json"):
                _write_ledger(run, _entries(summaries, workdir, config))
    for path in summaries:
        if files.exists(f"{path}/catalogue.parquet") and not files.exists(f"{path}/seen.parquet"):
            entry = files.read_json(f"{run}/ledger/{os.path.basename(path)}.json")
            _write_histories(path, f"{workdir}/records.d/{entry['records']}")


def _move_records(workdir: str) -> None:
    with files.locked(workdir, wait=True):
        if not files.is_link(loose := f"{workdir}/records"):
            target = f"{workdir}/records.d/{files.read_json(f'{loose}/manifest.json')['id']}"
            if files.exists(f"{target}/manifest.json"):
                files.discard(loose, "manifest.json")
            else:
                files.publish(loose, target, "manifest.json")
            files.link(loose, target)


def _describe_records(folder: str, config: Config | None) -> None:
    """Their settings are known only by a digest, so they get today's when their config comes."""
    source = stored = files.read_json(path := f"{folder}/source.json")
    if "key" not in source:
        unknown = dict.fromkeys(["settings", "patterns", "run", "tables"])
        digest = {"first_digest": None if stored["frozen"] else stored["settings"]}
        source = unknown | digest | {"binary": stored["binary"], "made": _time(path)}
        source["key"] = os.path.basename(folder)
    if config and source.get("first_digest"):
        asked = explicit_settings(config)
        data = {key: asked["data"][key] for key in asked["data"].keys() - {"key", "frozen_schema"}}
        if source["first_digest"] == files.digest(data, asked.get("fields", {})):
            source = source | {"settings": encoding_id(config), "patterns": file_patterns(asked)}
    if source != stored:
        files.write_json(path, source)


def _entries(summaries: Document, workdir: str, given: Config | None) -> dict[str, Document]:
    """Each training stored the recipes that led to it, so its parent has all but the last."""
    ids = {tuple(summary["recipes"]): os.path.basename(path) for path, summary in summaries.items()}
    keys, entries = files.children(f"{workdir}/records.d"), dict[str, Document]()
    for path, summary in sorted(summaries.items(), key=lambda item: len(item[1]["recipes"])):
        stored = documents.config(yaml.safe_load(files.read_bytes(f"{path}/config.yaml")))
        used, recipes = validate(stored, f"{path}/config.yaml"), tuple(summary["recipes"])
        config, started, parent = (
            _without_old_defaults(used, []),
            _time(f"{path}/config.yaml"),
            None,
        )
        written_out = given.train.model_dump(exclude_none=True) if given else {}
        asked = explicit_settings(_without_old_defaults(used, list(written_out)))
        for count in range(1, len(recipes)):
            ancestor = ids.get(recipes[:count]) or files.digest(recipes[:count])
            # An ancestor that the user deleted had these settings, as far as anyone can tell.
            deleted = {"started": started, "asked": asked | {"data": data_settings(asked)[0]}}
            entries.setdefault(ancestor, deleted | {"parent": parent})
            parent = ancestor
        entries[os.path.basename(path)] = {
            "parent": parent,
            "started": started,
            "inputs": list(_inputs(path, file_patterns(asked), summary["train"], workdir)),
            "records": next(
                (key for key in keys if recipe_digest(config, key) == recipes[-1]), None
            ),
            "asked": asked,
            "used": used.model_dump(),
            "metrics": files.read_json(m) if files.exists(m := f"{path}/metrics.json") else None,
        }
    return entries


def _without_old_defaults(config: Config, kept: list[str]) -> Config:
    """That release stored its defaults as if the user had asked for them."""
    same = {key for key, value in OLD_DEFAULTS.items() if getattr(config.train, key) == value}
    return changed(config, {f"train.{key}": None for key in same - set(kept)})


def _inputs(
    training: str, patterns: dict[str, list[str]], absolute: list[str], workdir: str
) -> Iterator[Document]:
    """A file's content is known only if it has not been modified since. One that has, and that a
    glob or a folder matches, is taken for a later day's, unless a copy has reset all times."""
    started, logs = (
        _time(f"{training}/config.yaml"),
        "/tensorboard/".join(training.rsplit("/checkpoints/", 1)),
    )
    events = (files.read_bytes(f"{logs}/{name}") for name in files.children(logs)[-1:])
    logged = (datetime.fromtimestamp(struct.unpack_from("<d", e, 13)[0], UTC) for e in events)
    is_copy = any(time < datetime.fromisoformat(started) for time in logged)
    if not listing.expand(patterns["train"], missing_ok=True):  # from another directory?
        patterns = patterns | {"train": absolute}
    if not listing.expand(patterns["train"], missing_ok=True):
        yield from ({"split": "train", "path": path, "content": None} for path in absolute)
    for split, given in patterns.items():
        for path in listing.expand(given, missing_ok=True):
            local = files.is_local(path) and files.is_local(workdir)
            file: Document = {"split": split, "path": path, "content": None}
            file["from_workdir"] = os.path.relpath(path, workdir) if local else None
            if _time(path) <= started and not is_copy:
                file["size"], file["content"] = files.content_digest(path)
                with io.BufferedReader(files.open_stream(path)) as lines:
                    yield file | {"last_line": sum(1 for _ in lines)}
            elif is_copy or path in map(files.absolute, given):
                yield file


def _write_ledger(run: str, entries: dict[str, Document]) -> None:
    versions, by_entry, previous = [], dict[str, int](), None
    numbers = sorted(int(name) for name in files.children(f"{run}/export") if name.isdecimal())
    numbers = [n for n in numbers if files.exists(f"{run}/export/{n}/saved_model.pb")]
    for number in numbers:
        about = files.read_json(path := f"{run}/export/{number}/assets.extra/export.json")
        training, export = about["training"], {key: about[key] for key in ("precision", "top_k")}
        entries.setdefault(training, {"started": _time(path), "asked": {"data": {}}})
        if parent := entries[training].get("parent"):
            previous = by_entry.get(training, by_entry.get(parent, previous))
        versions.append({"number": number, "entry": training, "export": export})
        versions[-1] |= {"published": _time(path), "previous": previous}
        previous = by_entry[training] = number
    listed = b""
    with suppress(OSError):
        listed = files.read_bytes(f"{run}/serving/models.config")
    loaded = set(numbers) & set(map(int, re.findall(rb"versions: (\d+)", listed)))
    served = ceiling = max(loaded or numbers, default=None)
    # A version was rolled back if it is above the served one, or an update went round it.
    for version in reversed(versions):
        version["withdrawn"] = version["number"] > (ceiling or 0)
        ceiling = ceiling if version["withdrawn"] else version["previous"]
    last = files.read_json(path) if files.exists(path := f"{run}/last_version.json") else 0
    ledger: Document = {
        n: {"id": n, "parent": None, "inputs": []} | entry for n, entry in entries.items()
    }
    ledger["versions"] = {"served": served, "versions": versions, "last_number": last}
    for name, document in ledger.items():
        files.write_json(f"{run}/ledger/{name}.json", {"version": 1} | document)


def _write_histories(training: str, records: str) -> None:
    """Who has had which item, from the records if they are still there. Users had no names."""
    has_records = files.exists(f"{records}/manifest.json")
    manifest: Document = files.read_json(f"{records}/manifest.json") if has_records else {"id": ""}
    parts = [np.zeros((3, 0), np.int64)]
    for number, split in enumerate(("train", "validation", "test") if has_records else ()):
        for name in manifest["splits"][split]:
            for record in tf.compat.v1.io.tf_record_iterator(f"{records}/{name}"):
                row = tf.train.Example.FromString(record).features.feature
                users, items = (_int64s(row, column) for column in ("group", "item"))
                parts += [np.stack([users, items, 0 * items + number])] if len(users) else []
    users, items, splits = np.concatenate(parts, axis=1)
    catalogue = pq.read_table(files.open_file(f"{training}/catalogue.parquet"))["key"].to_numpy()
    (keys, users), known = np.unique(users, return_inverse=True), np.isin(items, catalogue)
    pairs = users * len(catalogue) + np.searchsorted(catalogue, items)
    pairs, firsts = np.unique(pairs[known], return_index=True)
    about = {"version": "1", "records": manifest["id"]}
    seen = pa.table({"pair": pairs, "split": splits[known][firsts].astype(np.int8)}, metadata=about)
    users = pa.table({"name": pa.repeat("", len(keys)), "key": keys, "count": 0 * keys})
    for name, table in (("users", users), ("seen", seen)):
        with files.writing(f"{training}/{name}.parquet") as stream:
            pq.write_table(table, stream)


def _int64s(features: Document, name: str) -> np.ndarray:
    """A column in the packed layout, or a cell in the standard one."""
    if name in features:
        return np.frombuffer(features[name].bytes_list.value[0], "<i8")
    return np.array(features[f"_{name}"].int64_list.value, np.int64)


def _time(path: str) -> str:
    return str(files.info(path).mtime.astimezone(UTC).isoformat(timespec="microseconds"))
