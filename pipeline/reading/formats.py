"""Detect a file's format from its extension or its first bytes."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from pipeline.config import limits
from pipeline.errors import UserError
from pipeline.reading.sparse_text import ENTRY
from pipeline.runtime import files, listing

SNIFF_LINES = 50  # enough to get past leading comments and rows with no features
EXTENSIONS = {
    **dict.fromkeys(["csv", "tsv", "tab"], "csv"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["jsonl", "ndjson", "json"], "jsonl"),
    **dict.fromkeys(["libsvm", "svm"], "libsvm"),
    **dict.fromkeys(["libffm", "ffm"], "libffm"),
}
BINARY_SIGNATURES = {
    b"\x1f\x8b": "gzip",
    b"PK\3\4": "zip or Excel",
    b"PAR1": "Parquet",
    b"Obj\1": "Avro",
    b"ORC\n": "ORC",
}


def format_by_extension(path: str) -> str | None:
    return EXTENSIONS.get(listing.without_compression(path).rpartition(".")[2].lower())


def format_of(path: str, given: str | None) -> str:
    """Return the `given` format, or else detect it from the extension or the first bytes."""
    if named := given or format_by_extension(path):
        return named
    if (start := start_of(path)).startswith(b"PAR1"):
        return "parquet"
    if re.match(rb'\s*(\[\s*)?\{\s*"', start):
        return "jsonl"
    lines = start.splitlines()[:SNIFF_LINES]
    for name, entry in ENTRY.items():
        pattern = re.compile(rf"[-+\d.eE:]+\s+(qid:\S+\s+)?{entry}(\s|$)".encode())
        if any(map(pattern.match, lines)):
            return name
    return "csv"


def start_of(path: str) -> bytes:
    """Read the first decompressed bytes of a file, without a byte-order mark."""
    with reading(path), files.open_stream(path) as stream:
        return bytes(stream.read(limits.RECORD_BYTES)).removeprefix(codecs.BOM_UTF8)


def check_is_text(start: bytes, path: str) -> None:
    for magic, name in BINARY_SIGNATURES.items():
        if start.startswith(magic):
            raise UserError(f"{path} is not text: it is {name}. Rename it, or save it as CSV")
    if b"\0" in start[:4]:
        raise UserError(f"{path} is not UTF-8 text; it may be UTF-16. Save it as UTF-8")


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Report I/O and Arrow errors inside the block as a `UserError` that names `path`."""
    try:
        yield
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"cannot read {path}: {error}") from None
