"""Identifies input files by content digest, with a cache so that unchanged files are not reread."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import xxhash

from pipeline.config import Config
from pipeline.config.settings import Settings, file_patterns
from pipeline.errors import UserError
from pipeline.runs.layout import Workdir
from pipeline.runs.ledger import InputFile
from pipeline.runtime import files, listing
from pipeline.runtime.threads import prefetch_map

LAUNCHER_BYTES = 1 << 32  # above this, a Beam job computes digests faster than the launcher
# Upper bounds on the resolution of file timestamps, with and without fractions of a second.
FINE_TICK_SECONDS, COARSE_TICK_SECONDS = 0.02, 2.0

Stamp = list[int]  # file metadata that changes whenever the content does


def input_paths(settings: Settings, missing_ok: bool = False) -> list[tuple[str, str]]:
    """Return the (split, path) of each file that a config's `data` names."""
    inputs = [
        (split, path)
        for split, patterns in file_patterns(settings).items()
        for path in listing.expand(patterns, missing_ok)
    ]
    training = {path for split, path in inputs if split == "train"}
    for split, path in inputs:
        if split != "train" and path in training:
            raise UserError(f"{path} is in both data.train and data.{split}")
    return inputs


def identify(
    inputs: list[tuple[str, str]], workdir: Workdir, beam_args: Sequence[str] = ()
) -> list[InputFile]:
    """Describe each (split, path) by its content. Only files that may have changed are read."""
    cached = {}
    with suppress(OSError, UserError):  # the cache is optional
        cached = files.read_json(workdir.contents)
    paths = [path for _, path in inputs]
    stamps = dict(zip(paths, prefetch_map(_settled_stamp, paths), strict=True))
    # A cache entry is [stamp, content digest, size].
    seen = {
        path: cached[path] for path in paths if path in cached and cached[path][0] == stamps[path]
    }
    stale = [path for path in stamps if path not in seen]
    for path, (size, content) in zip(stale, _digests(stale, workdir, beam_args), strict=True):
        if _stamp(path) != stamps[path]:
            raise still_written(path)
        seen[path] = [stamps[path], content, size]
    if any(cached.get(path) != entry for path, entry in seen.items()):
        with suppress(UserError):
            files.write_json(workdir.contents, cached | seen)
    return [
        located(split, path, workdir).model_copy(
            update={
                "content": seen[path][1],
                "size": seen[path][2],
                "surroundings": _context_digest(path),
            }
        )
        for split, path in inputs
    ]


def _digests(paths: list[str], workdir: Workdir, beam_args: Sequence[str]) -> Iterable[Any]:
    if not beam_args or sum(files.info(path).size for path in paths) <= LAUNCHER_BYTES:
        return prefetch_map(files.content_digest, paths)
    from pipeline.runtime.beam import beam_results

    folder = files.temporary_path(workdir.contents)
    try:
        return list(
            beam_results(
                lambda flow: flow.each(files.content_digest, flow.spread(iter, paths)),
                folder,
                beam_args,
            )
        )
    finally:
        files.remove(folder)


def of_tables(config: Config) -> str | None:
    """Return a digest of the side tables' content, or None if none is on this machine."""
    tables = config.data.tables.items()
    paths = [(name, path) for name, table in tables for path in listing.expand(table.path, True)]
    found = identify(paths, Workdir.of(config)) if paths else []
    return files.digest([(f.split, f.content, f.surroundings) for f in found]) if found else None


def _context_digest(path: str) -> str | None:
    """Return a digest of a file's side files and partition folder values, if it has any."""
    sides = {
        k: xxhash.xxh3_64_hexdigest(files.read_mapped(v))
        for k, v in listing.side_files(path).items()
    }
    partitions = listing.partition_values(path)
    return files.digest(sides, partitions) if sides or partitions else None


def located(split: str, path: str, workdir: Workdir) -> InputFile:
    local = files.is_local(path) and files.is_local(workdir.path)
    relative = os.path.relpath(path, workdir.path) if local else None
    return InputFile(split=split, path=path, from_workdir=relative)


def still_written(path: str) -> UserError:
    return UserError(f"{path} changed while it was being read. Run again once it is complete")


def _stamp(path: str) -> Stamp:
    """Return the file's stamp. Its first element is a time that programs cannot set back."""
    if files.is_local(path):
        status = os.stat(path)
        return [status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino]
    info = files.info(path)
    return [info.mtime_ns, info.size]


def _settled_stamp(path: str) -> Stamp:
    """Return the stamp after the file system's clock has ticked, so a later write changes it."""
    changed = _stamp(path)[0]
    tick = FINE_TICK_SECONDS if changed % 10**9 else COARSE_TICK_SECONDS
    age = (time.time_ns() - changed) / 1e9
    time.sleep(min(max(tick - age, 0), tick))
    return _stamp(path)
