"""Paths, local or in a bucket, and writing that is never seen half done."""

import fcntl
import hashlib
import json
import math
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import pyarrow as pa
import xxhash
from pyarrow import fs

from pipeline.errors import UserError
from pipeline.runtime.threads import prefetch_map

LOCAL = fs.LocalFileSystem()
CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
LARGEST_MOVE = 5 << 30  # bytes; S3 moves an object in one request, and refuses a larger one
READ_BYTES = 1 << 20
Stream = Any


def is_local(path: str) -> bool:
    return "://" not in path


def absolute(path: str) -> str:
    return os.path.abspath(path) if is_local(path) else path.rstrip("/")


_bucket = cache(fs.FileSystem.from_uri)  # making a client is slow


def _resolve(path: str) -> tuple[fs.FileSystem, str]:
    if is_local(path):
        return LOCAL, absolute(path)
    scheme, bucket, inside = [*re.split("://|/", path, maxsplit=2), ""][:3]
    try:
        system, root = _bucket(f"{scheme}://{bucket}/")
    except pa.ArrowException as error:
        raise UserError(f"cannot use {path}: {error}") from None
    return system, posixpath.join(root, inside)


def info(path: str) -> fs.FileInfo:
    system, inner = _resolve(path)
    return system.get_file_info(inner)


def exists(path: str) -> bool:
    return bool(info(path).type != fs.FileType.NotFound)


def children(folder: str, recursive: bool = False) -> list[str]:
    """Names in `folder`, sorted; with `recursive`, the relative paths of its files."""
    system, inner = _resolve(folder)
    # GCS's own listing of one level leaves out the folders that have no marker object.
    deep = recursive or system.type_name == "gcs"
    listing = system.get_file_info(fs.FileSelector(inner, True, deep))
    names = (posixpath.relpath(entry.path, inner) for entry in listing if entry.is_file or not deep)
    return sorted({name if recursive else name.partition("/")[0] for name in names})


def compression_of(path: str) -> str | None:
    """By the extension. BigQuery's gzipped exports have none."""
    name = posixpath.basename(path)
    if "." in name:
        return CODECS.get(name.rpartition(".")[2])
    with open_file(path) as file:
        return "gzip" if file.read(2) == b"\x1f\x8b" else None


def open_stream(path: str) -> Stream:
    """Read from the start, decompressing."""
    system, inner = _resolve(path)
    return system.open_input_stream(inner, compression_of(path))


def open_file(path: str) -> Stream:
    """Read the stored bytes, at any position."""
    system, inner = _resolve(path)
    return system.open_input_file(inner)


@contextmanager
def on_disk(path: str) -> Iterator[Stream]:
    """The file or a local copy, for a reader that takes many small bites, some past the end."""
    with open_file(path) if is_local(path) else tempfile.TemporaryFile() as file:
        if not is_local(path):
            _pour(path, file)
        yield file


def _pour(path: str, target: Stream) -> None:
    system, inner = _resolve(path)
    with system.open_input_stream(inner, compression=None) as stream:
        shutil.copyfileobj(stream, target, 1 << 22)


def read_bytes(path: str) -> bytes:
    with open_file(path) as file:
        return bytes(file.read())


def mapped(path: str) -> pa.Buffer:
    """The file's bytes. Those of a local one are read as they are used."""
    with pa.memory_map(path) if is_local(path) else open_file(path) as file:
        return file.read_buffer()


def read_json(path: str) -> Any:
    try:
        return json.loads(read_bytes(path))
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None


def temporary_path(path: str) -> str:
    """A hidden, unused name beside `path`."""
    folder, name = posixpath.split(absolute(path))
    return f"{folder}/.partial-{uuid.uuid4().hex[:12]}-{name}"


def remove_partial(folder: str) -> None:
    """Clear away what killed processes left. The caller holds the folder's lock."""
    for name in children(folder):
        if name.startswith(".partial-"):
            remove(f"{folder}/{name}")


@contextmanager
def writing(path: str) -> Iterator[Stream]:
    """A stream whose file appears at `path` when it is complete, or not at all."""
    partial = temporary_path(path)
    system, inner = _resolve(partial)
    try:
        if is_local(path):
            system.create_dir(posixpath.dirname(inner))
        with system.open_output_stream(inner) as stream:
            yield stream
        if is_local(path) or info(partial).size <= LARGEST_MOVE:
            system.move(inner, _resolve(path)[1])
        else:
            fs.copy_files(inner, _resolve(path)[1], system, system, chunk_size=1 << 24)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise UserError(f"cannot write {path}: {reason}") from None
    finally:
        with suppress(OSError):
            remove(partial)


def write_bytes(path: str, data: bytes) -> None:
    with writing(path) as stream:
        stream.write(data)


def write_json(path: str, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


def mirror(source: str, target: str) -> None:
    """Make `target` a copy of a file, or absent if that is. An equal copy is left alone."""
    if not exists(source):
        remove(target)
    elif not exists(target) or not mapped(target).equals(mapped(source)):
        copy(source, target)


def is_link(path: str) -> bool:
    return os.path.islink(path)


def link(path: str, target: str | None) -> None:
    """Point a symbolic link at `target` in one step, or remove it. A bucket has no links."""
    if target is None:
        os.unlink(path)
    elif is_local(path) and os.path.realpath(path) != os.path.realpath(target):
        os.symlink(os.path.relpath(target, os.path.dirname(path)), partial := temporary_path(path))
        os.replace(partial, path)


def size_of(folder: str) -> int:
    """Bytes in all of its files; 0 if it does not exist."""
    system, inner = _resolve(folder)
    return sum(file.size or 0 for file in system.get_file_info(fs.FileSelector(inner, True, True)))


def remove(path: str) -> None:
    system, inner = _resolve(path)
    if is_link(path):
        os.unlink(path)
    elif (kind := info(path).type) == fs.FileType.File:
        system.delete_file(inner)
    elif kind == fs.FileType.Directory and system.type_name != "gcs":
        system.delete_dir(inner)
    elif kind == fs.FileType.Directory:  # there `delete_dir` fails with no marker object
        list(
            prefetch_map(
                system.delete_file, [posixpath.join(inner, n) for n in children(path, True)]
            )
        )


def copy(source: str, target: str) -> None:
    with writing(target) as stream:
        _pour(source, stream)


def copy_folder(source: str, target: str, last: str | None = None) -> None:
    for name in sorted(children(source, recursive=True), key=lambda name: name == last):
        copy(f"{source}/{name}", f"{target}/{name}")


def publish(staging: str, target: str, marker: str) -> None:
    """Move a finished folder to `target`, which must not exist.

    A bucket cannot rename a folder. There the `marker` file, which readers look for, goes last.
    """
    if is_local(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.rename(staging, target)
    else:
        copy_folder(staging, target, last=marker)
        remove(staging)


def discard(folder: str, marker: str) -> None:
    """Remove a published folder so that no reader ever finds a part of it."""
    if is_local(folder) and exists(folder):
        os.rename(folder, folder := temporary_path(folder))
    remove(f"{folder}/{marker}")
    remove(folder)


@contextmanager
def locked(folder: str, wait: bool = False, shared: bool = False) -> Iterator[None]:
    """Keep other processes from writing to a local folder. A dead process holds no lock."""
    if not is_local(folder):
        yield
        return
    try:
        os.makedirs(folder, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from None
    try:
        try:
            mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            fcntl.flock(handle, mode | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise UserError(f"another run is using {folder}. Wait for it to end") from None
        yield
    finally:
        os.close(handle)


def digest(*values: Any) -> str:
    """A short name for JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def content_digest(path: str) -> tuple[int, str]:
    """The length and digest of the file's decompressed bytes."""
    return next(prefix_digests(path, [math.inf]))


def prefix_digests(path: str, sizes: Iterable[float]) -> Iterator[tuple[int, str]]:
    """The length and digest of the file's first bytes, for each of `sizes`, smallest first.

    Bytes are taken decompressed, so that a log which has been rotated into a .gz is still known.
    """
    digest, done, buffer = xxhash.xxh3_128(), 0, memoryview(bytearray(READ_BYTES))
    try:
        with open_stream(path) as stream:
            for size in sorted(sizes):
                while count := stream.readinto(buffer[: int(min(size - done, READ_BYTES))]):
                    digest.update(buffer[:count])
                    done += count
                yield done, digest.hexdigest()
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def read_versioned(path: str, supported: int) -> dict[str, Any]:
    stored = found if isinstance(found := read_json(path), dict) else {}
    check_version(stored.get("version"), supported, path)
    return stored


def check_version(version: object, supported: int, path: str) -> None:
    if version is None:
        raise UserError(f"{path} was not written by xfm")
    if version not in range(1, supported + 1):
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {supported}. "
            "Upgrade deepxfm"
        )
