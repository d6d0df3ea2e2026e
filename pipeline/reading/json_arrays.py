"""A JSON array of objects, or indented objects, as JSON Lines. A "line" is then a row's number."""

import re

import numpy as np

from pipeline.errors import UserError
from pipeline.reading.framing import BACKSLASH, COMMA, CR, LF, SPACE
from pipeline.runtime import files
from pipeline.runtime.libraries import numba_kernel

QUOTE, OPENING, CLOSING = ord('"'), (*b"[{",), (*b"]}",)


def row_depth(start: bytes) -> int | None:
    """How many brackets enclose the rows of a file that starts so. None for JSON Lines."""
    if re.match(rb"\s*\[\s*[{\]]", start):
        return 1
    return 0 if re.match(rb'\s*\{ *[\r\n]+\s+"', start) else None


class AsLines:
    """A stream whose brackets are followed as it is read, so that a file of any size will do."""

    def __init__(self, stream: files.Stream, path: str, depth: int) -> None:
        self.stream, self.path, self.depth = stream, path, depth
        self.state = np.zeros(3, np.int64)

    def readinto(self, room: np.ndarray) -> int:
        count = int(self.stream.readinto(room))
        _break_lines(room[:count], self.depth, self.state)
        if self.state[0] < 0 or (count < len(room) and self.state.any()):
            raise UserError(f"{self.path} is not whole JSON: its brackets or quotes do not match")
        return count


@numba_kernel
def _break_lines(data: np.ndarray, row_depth: int, state: np.ndarray) -> None:
    depth, in_text, escaped = state
    for at, byte in enumerate(data):
        if in_text:
            in_text, escaped = escaped or byte != QUOTE, not escaped and byte == BACKSLASH
        elif byte == QUOTE:
            in_text = True
        elif byte in OPENING:
            data[at], depth = SPACE if depth < row_depth else byte, depth + 1
        elif byte in CLOSING:
            data[at], depth = LF if depth <= row_depth else byte, depth - 1
        elif byte in (LF, CR) and depth:
            data[at] = SPACE
        elif byte == COMMA and depth == row_depth:
            data[at] = LF
    state[0], state[1], state[2] = depth, in_text, escaped
