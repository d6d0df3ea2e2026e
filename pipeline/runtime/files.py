"""File operations on local disks and object storage, with atomic writes."""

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
# Buffer sizes for hashing, streaming, and copying within object storage, where requests are slow.
READ_BYTES, STREAM_BYTES, REMOTE_COPY_BYTES = 1 << 20, 1 << 22, 1 << 24
Stream = Any


def is_local(path: str) -> bool:
    return "://" not in path


def absolute(path: str) -> str:
    return os.path.abspath(path) if is_local(path) else path.rstrip("/")


_remote_filesystem = cache(fs.FileSystem.from_uri)  # making a client is slow


def _resolve(path: str) -> tuple[fs.FileSystem, str]:
    """Return the Arrow filesystem for `path`, and the path within it."""
    if is_local(path):
        return LOCAL, absolute(path)
    scheme, bucket, *rest = re.split("://|/", path, maxsplit=2)
    key = rest[0] if rest else ""
    try:
        filesystem, root = _remote_filesystem(f"{scheme}://{bucket}/")
    except pa.ArrowException as error:
        raise UserError(f"cannot use {path}: {error}") from None
    return filesystem, posixpath.join(root, key)


def info(path: str) -> fs.FileInfo:
    filesystem, inner_path = _resolve(path)
    return filesystem.get_file_info(inner_path)


def exists(path: str) -> bool:
    return bool(info(path).type != fs.FileType.NotFound)


def children(folder: str, recursive: bool = False) -> list[str]:
    """List the names in `folder`, sorted, or with `recursive` the relative paths of its files."""
    filesystem, inner_path = _resolve(folder)
    # GCS's own listing of one level leaves out the folders that have no marker object.
    deep = recursive or filesystem.type_name == "gcs"
    listing = filesystem.get_file_info(fs.FileSelector(inner_path, True, deep))
    names = (
        posixpath.relpath(entry.path, inner_path) for entry in listing if entry.is_file or not deep
    )
    return sorted({name if recursive else name.partition("/")[0] for name in names})


def compression_of(path: str) -> str | None:
    """Detect the codec from the extension or, as BigQuery's exports have none, the first bytes."""
    name = posixpath.basename(path)
    if "." in name:
        return CODECS.get(name.rpartition(".")[2])
    with open_file(path) as file:
        return "gzip" if file.read(2) == b"\x1f\x8b" else None


def open_stream(path: str) -> Stream:
    """Open a file for sequential reading, with decompression."""
    filesystem, inner_path = _resolve(path)
    return filesystem.open_input_stream(inner_path, compression_of(path))


def open_file(path: str) -> Stream:
    """Open a file for random access, without decompression."""
    filesystem, inner_path = _resolve(path)
    return filesystem.open_input_file(inner_path)


@contextmanager
def on_disk(path: str) -> Iterator[Stream]:
    """Open the file, or a local copy of it, for many small reads that may pass its end."""
    with open_file(path) if is_local(path) else tempfile.TemporaryFile() as file:
        if not is_local(path):
            _copy_to_stream(path, file)
        yield file


def _copy_to_stream(path: str, target: Stream) -> None:
    filesystem, inner_path = _resolve(path)
    with filesystem.open_input_stream(inner_path, compression=None) as stream:
        shutil.copyfileobj(stream, target, STREAM_BYTES)


def read_bytes(path: str) -> bytes:
    with open_file(path) as file:
        return bytes(file.read())


def read_mapped(path: str) -> pa.Buffer:
    """Return a file's bytes, memory-mapped if it is local."""
    with pa.memory_map(path) if is_local(path) else open_file(path) as file:
        return file.read_buffer()


def read_json(path: str) -> Any:
    try:
        return json.loads(read_bytes(path))
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None


def temporary_path(path: str) -> str:
    """Return a hidden, unused path in the same folder as `path`."""
    folder, name = posixpath.split(absolute(path))
    return f"{folder}/.partial-{uuid.uuid4().hex[:12]}-{name}"


def remove_partial(folder: str) -> None:
    """Delete temporary files left by killed processes. The caller must hold the folder's lock."""
    for name in children(folder):
        if name.startswith(".partial-"):
            remove(f"{folder}/{name}")


@contextmanager
def writing(path: str) -> Iterator[Stream]:
    """Open a stream that writes atomically: the file appears at `path` only when complete."""
    partial = temporary_path(path)
    filesystem, inner_path = _resolve(partial)
    try:
        if is_local(path):
            filesystem.create_dir(posixpath.dirname(inner_path))
        with filesystem.open_output_stream(inner_path) as stream:
            yield stream
        if is_local(path) or info(partial).size <= LARGEST_MOVE:
            filesystem.move(inner_path, _resolve(path)[1])
        else:
            fs.copy_files(
                inner_path, _resolve(path)[1], filesystem, filesystem, chunk_size=REMOTE_COPY_BYTES
            )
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
    """Copy `source` to `target` unless they are equal. Remove `target` if `source` is missing."""
    if not exists(source):
        remove(target)
    elif not exists(target) or not read_mapped(target).equals(read_mapped(source)):
        copy(source, target)


def is_link(path: str) -> bool:
    return os.path.islink(path)


def link(path: str, target: str | None) -> None:
    """Atomically point a symlink at `target`, or remove it if None. Object storage has no links."""
    if target is None:
        os.unlink(path)
    elif is_local(path) and os.path.realpath(path) != os.path.realpath(target):
        os.symlink(os.path.relpath(target, os.path.dirname(path)), partial := temporary_path(path))
        os.replace(partial, path)


def size_of(folder: str) -> int:
    """Return the total bytes of a folder's files, or 0 if it does not exist."""
    filesystem, inner_path = _resolve(folder)
    return sum(
        file.size or 0 for file in filesystem.get_file_info(fs.FileSelector(inner_path, True, True))
    )


def remove(path: str) -> None:
    filesystem, inner_path = _resolve(path)
    if is_link(path):
        os.unlink(path)
    elif (kind := info(path).type) == fs.FileType.File:
        filesystem.delete_file(inner_path)
    elif kind == fs.FileType.Directory and filesystem.type_name != "gcs":
        filesystem.delete_dir(inner_path)
    elif kind == fs.FileType.Directory:  # on GCS, `delete_dir` fails without a marker object
        paths = [posixpath.join(inner_path, name) for name in children(path, recursive=True)]
        list(prefetch_map(filesystem.delete_file, paths))


def copy(source: str, target: str) -> None:
    with writing(target) as stream:
        _copy_to_stream(source, stream)


def copy_folder(source: str, target: str, last: str | None = None) -> None:
    """Copy a folder recursively, leaving the file named `last` until the end."""
    for name in sorted(children(source, recursive=True), key=lambda name: name == last):
        copy(f"{source}/{name}", f"{target}/{name}")


def publish(staging: str, target: str, marker: str) -> None:
    """Move a finished folder to `target`, which must not exist.

    Object storage cannot rename a folder, so there the `marker` file, which readers look for, is
    copied last.
    """
    if is_local(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.rename(staging, target)
    else:
        copy_folder(staging, target, last=marker)
        remove(staging)


def discard(folder: str, marker: str) -> None:
    """Remove a published folder so that readers never see it partly deleted."""
    if is_local(folder) and exists(folder):
        hidden = temporary_path(folder)
        os.rename(folder, hidden)
        folder = hidden
    remove(f"{folder}/{marker}")
    remove(folder)


@contextmanager
def locked(folder: str, wait: bool = False, shared: bool = False) -> Iterator[None]:
    """Lock a local folder against other processes. The lock is released if the process dies."""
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
    """Return a short, stable hash of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def content_digest(path: str) -> tuple[int, str]:
    """Return the length and digest of the file's decompressed bytes."""
    return next(prefix_digests(path, [math.inf]))


def prefix_digests(path: str, sizes: Iterable[float]) -> Iterator[tuple[int, str]]:
    """Yield the length and digest of the file's prefix of each size, smallest first.

    The bytes are decompressed first, so that a log is still recognized after rotation into a .gz.
    """
    digest, bytes_read = xxhash.xxh3_128(), 0
    buffer = memoryview(bytearray(READ_BYTES))
    try:
        with open_stream(path) as stream:
            for size in sorted(sizes):
                while count := stream.readinto(buffer[: int(min(size - bytes_read, READ_BYTES))]):
                    digest.update(buffer[:count])
                    bytes_read += count
                yield bytes_read, digest.hexdigest()
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def read_versioned(path: str, supported: int) -> dict[str, Any]:
    """Read a JSON document, and check that this release supports its format version."""
    document = read_json(path)
    stored = document if isinstance(document, dict) else {}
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
