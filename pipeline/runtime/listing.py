"""Which data files a path, folder or glob stands for, and what their places say of their rows."""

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
OTHER_LAKES = {".hoodie": "a Hudi", "metadata/version-hint.text": "an Iceberg"}


def expand(patterns: Sequence[str], missing_ok: bool = False) -> list[str]:
    """The files that paths, globs and folders stand for, each once."""
    paths: list[str] = []
    for pattern in patterns:
        named = files.info(pattern).is_file
        matches = [files.absolute(pattern)] if named else _data_files(_matches(pattern))
        if not matches and not missing_ok:
            raise UserError(f"no file matches {pattern}")
        paths += matches
    return list(dict.fromkeys(paths))


def _matches(pattern: str) -> list[str]:
    """Files, with those in matching folders. A hidden one must be asked for by its first letter."""
    if files.exists(pattern):
        folder, inside = pattern.rstrip("/"), "*"
    else:
        folder = posixpath.dirname(re.split(r"[*?\[]", pattern)[0])
        inside = pattern.removeprefix(folder).strip("/")
    if files.is_local(pattern):  # a whole listing of the current folder could take minutes
        names = glob.glob([inside, f"{inside}/**"], flags=glob.G | glob.O, root_dir=folder or ".")
    else:
        names = glob.globfilter(
            files.children(folder, True), [inside, f"{inside}/**"], flags=glob.G
        )
    shown = (name for name in sorted(names) if HIDDEN.search(inside) or not HIDDEN.search(name))
    return [files.absolute(posixpath.join(folder, name)) for name in shown]


def _data_files(paths: list[str]) -> list[str]:
    """Without side files, and without those that a table's log has removed."""
    stems = {*paths, *map(without_compression, paths)}
    current = cache(_current_files)

    def is_data(path: str) -> bool:
        stem, _, extension = path.rpartition(".")
        if extension in (*SIDE_FILES, "init", "position") and stem in stems:
            return False
        if path.endswith(".metadata.json"):
            raise _not_a_listing(posixpath.dirname(posixpath.dirname(path)), "an Iceberg")
        table = re.sub(r"(/[^/]+=[^/]*)*/[^/]*$", "", path)
        return (kept := current(table)) is None or path.removeprefix(f"{table}/") in kept

    return list(filter(is_data, paths))


def _not_a_listing(folder: str, kind: str) -> UserError:
    return UserError(
        f"{folder} is {kind} table, whose files include deleted rows. Export it as plain Parquet"
    )


def _current_files(table: str) -> set[str] | None:
    """Those of a Delta table's last version. None for any other folder."""
    for marker, kind in OTHER_LAKES.items():
        if files.exists(f"{table}/{marker}") or files.exists(
            f"{table.removesuffix('/data')}/{marker}"
        ):
            raise _not_a_listing(table, kind)
    if not files.exists(log := f"{table}/_delta_log"):
        return None
    current: dict[str, bool] = {}  # whether the file's rows can be read as they are stored
    for actions in _delta_commits(log):
        for removed in filter(None, (action.get("remove") for action in actions)):
            current.pop(unquote(removed["path"]), None)
        for added in filter(None, (action.get("add") for action in actions)):
            current[unquote(added["path"])] = not added.get("deletionVector")
    if not all(current.values()):
        raise _not_a_listing(table, "a merge-on-read Delta")
    return set(current)


def _delta_commits(log: str) -> Iterator[list[dict[str, Any]]]:
    """The last checkpoint, and each commit after it."""
    import pyarrow.parquet as pq

    names = files.children(log)
    checkpoints = [name for name in names if re.fullmatch(r"\d+\.checkpoint[.\d]*\.parquet", name)]
    last = max((name.partition(".")[0] for name in checkpoints), default="")
    commits = [name for name in names if re.fullmatch(r"\d+\.json", name) and name[:-5] > last]
    if [int(name[:-5]) for name in commits] != [
        int(last or -1) + 1 + n for n in range(len(commits))
    ]:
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
    """From folders such as `dt=2024-01-01/`."""
    pairs = re.findall(r"(?<=/)([^/=]+)=([^/]*)(?=/)", path)
    return {unquote(k): unquote(v).replace("__HIVE_DEFAULT_PARTITION__", "") for k, v in pairs}


def side_files(path: str) -> dict[str, str]:
    """LightGBM's and XGBoost's files of list sizes and weights, by the column that each gives."""
    stems = () if path.endswith(".parquet") else {without_compression(path), path}
    found = (
        (column, f"{stem}.{end}") for stem in sorted(stems) for end, column in SIDE_FILES.items()
    )
    return {column: side for column, side in found if files.exists(side)}
