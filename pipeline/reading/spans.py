"""Finding the distinct pieces of a text, without first copying every piece out of it."""

import numba
import numpy as np
import pyarrow as pa

from pipeline.reading.coded import coded

WORD = 8  # bytes compared at once
MIX = np.uint64(0x9E3779B97F4A7C15)


def coded_spans(data: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> pa.DictionaryArray:
    """The UTF-8 texts data[start:end]. `data` runs on for a word past the last of them."""
    words = np.ndarray(len(data) - WORD + 1, "<u8", data, strides=(1,))
    table = np.zeros(1 << (3 * len(starts) // 2 + 1).bit_length(), np.uint32)
    indices, firsts = np.empty((2, len(starts)), np.int32)
    heads, known = np.empty(len(starts), np.uint64), np.empty((len(starts), 2), np.uint64)
    firsts = firsts[: _number(words, starts, ends, (table, heads, known), indices, firsts)]
    offsets = np.zeros(len(firsts) + 1, np.int32)
    np.cumsum(known[: len(firsts), 1], out=offsets[1:])
    _copy(data, starts[firsts], offsets, text := np.empty(offsets[-1], np.uint8))
    texts = pa.StringArray.from_buffers(len(firsts), pa.py_buffer(offsets), pa.py_buffer(text))
    return coded(texts, indices)


@numba.njit(cache=True, nogil=True)
def _word(words: np.ndarray, at: int, end: int) -> np.uint64:
    """Up to eight bytes from `at`, with zeros from `end` on."""
    half = np.uint64(4 * min(end - at, WORD))  # a shift by all 64 bits is undefined
    return words[np.uint64(at)] & ~(~np.uint64(0) << half << half)


@numba.njit(cache=True, nogil=True)
def _number(
    words: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    scratch: tuple[np.ndarray, ...],
    indices: np.ndarray,
    firsts: np.ndarray,
) -> int:
    """Fill in each span's number and each number's first span; return how many there are.

    `table` is a hash table of numbers plus one, and `known` has their first words and lengths.
    """
    table, heads, known = scratch
    for span in range(len(starts)):  # with no branch between them, these loads overlap
        heads[span] = _word(words, starts[span], ends[span])
    count, mask, half = 0, np.uint64(len(table) - 1), np.uint64(32)
    for span in range(len(starts)):
        start, end, head = starts[span], ends[span], heads[span]
        key = (head + np.uint64(end - start)) * MIX
        for at in range(start + WORD, end, WORD):
            key = (key ^ key >> half ^ _word(words, at, end)) * MIX
        probe = (key ^ key >> half) * MIX >> half & mask
        while table[probe]:
            number = np.uint32(table[probe] - 1)
            same = (known[number, 0] == head) & (known[number, 1] == np.uint64(end - start))
            if same and end - start > WORD:
                shift = starts[firsts[number]] - start
                for at in range(start + WORD, end, WORD):
                    same &= _word(words, at, end) == _word(words, at + shift, end + shift)
            if same:
                break
            probe = (probe + np.uint64(1)) & mask
        else:
            firsts[count], known[count, 0], known[count, 1] = span, head, end - start
            table[probe] = count = count + 1
        indices[span] = table[probe] - 1
    return count


@numba.njit(cache=True, nogil=True)
def _copy(data: np.ndarray, starts: np.ndarray, offsets: np.ndarray, text: np.ndarray) -> None:
    for span in range(len(starts)):
        for at in range(offsets[span + 1] - offsets[span]):
            text[np.uint32(offsets[span] + at)] = data[np.uint32(starts[span] + at)]
