"""Read a JSON array of objects, or pretty-printed objects, as JSON Lines.

The line numbers in error messages are then row numbers.
"""

import re

import numpy as np

from pipeline.errors import UserError
from pipeline.reading.framing import BACKSLASH, COMMA, CR, LF, SPACE
from pipeline.runtime import files
from pipeline.runtime.libraries import numba_kernel

QUOTE, OPENING, CLOSING = ord('"'), (*b"[{",), (*b"]}",)


def row_depth(start: bytes) -> int | None:
    """Return how many brackets enclose each row, given a file's start. None for JSON Lines."""
    if re.match(rb"\s*\[\s*[{\]]", start):
        return 1
    return 0 if re.match(rb'\s*\{ *[\r\n]+\s+"', start) else None


class JsonLinesStream:
    """A stream that rewrites JSON as JSON Lines on the fly, so the file need not fit in memory."""

    def __init__(self, stream: files.Stream, path: str, depth: int) -> None:
        self.stream, self.path, self.depth = stream, path, depth
        self.state = np.zeros(3, np.int64)  # depth, inside a string, after a backslash

    def readinto(self, buffer: np.ndarray) -> int:
        count = int(self.stream.readinto(buffer))
        _break_lines(buffer[:count], self.depth, self.state)
        if self.state[0] < 0 or (count < len(buffer) and self.state.any()):
            raise UserError(f"{self.path} is not valid JSON: its brackets or quotes do not match")
        return count


@numba_kernel
def _break_lines(data: np.ndarray, row_depth: int, state: np.ndarray) -> None:
    """Rewrite `data` in place so that each row is on one line. `state` carries across calls."""
    depth, in_string, escaped = state
    for at, byte in enumerate(data):
        if in_string:
            in_string = escaped or byte != QUOTE
            escaped = not escaped and byte == BACKSLASH
        elif byte == QUOTE:
            in_string = True
        elif byte in OPENING:
            data[at] = SPACE if depth < row_depth else byte
            depth += 1
        elif byte in CLOSING:
            data[at] = LF if depth <= row_depth else byte
            depth -= 1
        elif byte in (LF, CR) and depth:
            data[at] = SPACE
        elif byte == COMMA and depth == row_depth:
            data[at] = LF
    state[0], state[1], state[2] = depth, in_string, escaped
