"""Expand paths, folders and globs to data files, and find their partitions and side files."""

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any
from urllib.parse import unquote

from wcmatch import glob

from pipeline.errors import UserError
from pipeline.runtime import files

# Spark and Hadoop leave _SUCCESS, .crc files and markers of folders beside the data.
HIDDEN = re.compile(r"(^|/)(\.[^/]*|_[^/=]*)(/|$)|\$folder\$$")
SIDE_FILES = {"query": "qid", "group": "qid", "weight": ".weight"}  # extension -> column
UNSUPPORTED_TABLE_MARKERS = {".hoodie": "a Hudi", "metadata/version-hint.text": "an Iceberg"}


def expand(patterns: Sequence[str], missing_ok: bool = False) -> list[str]:
    """Expand paths, globs and folders to a list of distinct data files."""
    paths: list[str] = []
    for pattern in patterns:
        is_file = files.info(pattern).is_file
        matches = [files.absolute(pattern)] if is_file else _data_files(_matches(pattern))
        if not matches and not missing_ok:
            raise UserError(f"no file matches {pattern}")
        paths += matches
    return list(dict.fromkeys(paths))


def _matches(pattern: str) -> list[str]:
    """List matching files and files in matching folders. Hidden ones need an explicit prefix."""
    if files.exists(pattern):
        folder, relative = pattern.rstrip("/"), "*"
    else:
        folder = posixpath.dirname(re.split(r"[*?\[]", pattern)[0])
        relative = pattern.removeprefix(folder).strip("/")
    if files.is_local(pattern):  # a whole listing of the current folder could take minutes
        names = glob.glob(
            [relative, f"{relative}/**"], flags=glob.G | glob.O, root_dir=folder or "."
        )
    else:
        names = glob.globfilter(
            files.children(folder, True), [relative, f"{relative}/**"], flags=glob.G
        )
    visible = (name for name in sorted(names) if HIDDEN.search(relative) or not HIDDEN.search(name))
    return [files.absolute(posixpath.join(folder, name)) for name in visible]


def _data_files(paths: list[str]) -> list[str]:
    """Drop side files, and files that a Delta table's log has removed."""
    stems = {*paths, *map(without_compression, paths)}
    current = cache(_current_files)

    def is_data(path: str) -> bool:
        stem, _, extension = path.rpartition(".")
        if extension in (*SIDE_FILES, "init", "position") and stem in stems:
            return False
        if path.endswith(".metadata.json"):
            raise _unsupported_table(posixpath.dirname(posixpath.dirname(path)), "an Iceberg")
        table = re.sub(r"(/[^/]+=[^/]*)*/[^/]*$", "", path)
        kept = current(table)
        return kept is None or path.removeprefix(f"{table}/") in kept

    return list(filter(is_data, paths))


def _unsupported_table(folder: str, kind: str) -> UserError:
    return UserError(
        f"{folder} is {kind} table, whose files include deleted rows. Export it as plain Parquet"
    )


def _current_files(table: str) -> set[str] | None:
    """Return the files of a Delta table's latest version, or None for any other folder."""
    for marker, kind in UNSUPPORTED_TABLE_MARKERS.items():
        if any(files.exists(f"{root}/{marker}") for root in (table, table.removesuffix("/data"))):
            raise _unsupported_table(table, kind)
    if not files.exists(log := f"{table}/_delta_log"):
        return None
    current: dict[str, bool] = {}  # whether the file's rows can be read as they are stored
    for actions in _delta_commits(log):
        for removed in filter(None, (action.get("remove") for action in actions)):
            current.pop(unquote(removed["path"]), None)
        for added in filter(None, (action.get("add") for action in actions)):
            current[unquote(added["path"])] = not added.get("deletionVector")
    if not all(current.values()):
        raise _unsupported_table(table, "a merge-on-read Delta")
    return set(current)


def _delta_commits(log: str) -> Iterator[list[dict[str, Any]]]:
    """Yield the actions of the last checkpoint, and then of each later commit."""
    import pyarrow.parquet as pq

    names = files.children(log)
    checkpoints = [name for name in names if re.fullmatch(r"\d+\.checkpoint[.\d]*\.parquet", name)]
    last = max((name.partition(".")[0] for name in checkpoints), default="")
    commits = [name for name in names if re.fullmatch(r"\d+\.json", name) and name[:-5] > last]
    versions = [int(name.removesuffix(".json")) for name in commits]
    first = int(last) + 1 if last else 0
    if versions != list(range(first, first + len(commits))):
        raise UserError(f"{log} lacks some of its commits, so the table's files are not known")
    try:
        for name in (name for name in checkpoints if name.startswith(f"{last}.")):
            yield pq.read_table(files.open_file(f"{log}/{name}"), columns=["add"]).to_pylist()
        for name in commits:
            yield [
                json.loads(line) for line in files.read_bytes(f"{log}/{name}").split(b"\n") if line
            ]
    except ValueError as error:
        raise UserError(f"{log} is damaged: {error}") from None


def without_compression(path: str) -> str:
    return re.sub(rf"\.({'|'.join(files.CODECS)})$", "", path)


def partition_values(path: str) -> dict[str, str]:
    """Parse Hive partition values from folder names such as `dt=2024-01-01/`."""
    pairs = re.findall(r"(?<=/)([^/=]+)=([^/]*)(?=/)", path)
    return {unquote(k): unquote(v).replace("__HIVE_DEFAULT_PARTITION__", "") for k, v in pairs}


def side_files(path: str) -> dict[str, str]:
    """Find a data file's LightGBM or XGBoost side files, keyed by the column that each supplies."""
    stems = () if path.endswith(".parquet") else {without_compression(path), path}
    found = (
        (column, f"{stem}.{extension}")
        for stem in sorted(stems)
        for extension, column in SIDE_FILES.items()
    )
    return {column: side for column, side in found if files.exists(side)}
