"""Finds the lines of UTF-8 text that are not blank, at the speed of NumPy's comparisons.

Lines end as they do for `Text`: at LF, CRLF or a lone CR.
"""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np

from datapipes._random.permutation import Places

_BLOCK = 1 << 20  # stays in the processor's cache
_LF, _CR = b"\n\r"


def _line_breaks(block: bytes) -> tuple[Places, Places]:
    """Where each line break begins, and where the line after it does."""
    data = np.frombuffer(block, np.uint8)
    if _CR not in block:
        breaks = np.flatnonzero(data == _LF)
        return breaks, breaks + 1
    breaks = np.flatnonzero((data == _LF) | (data == _CR))
    pairs = (data[breaks[:-1]] == _CR) & (data[breaks[1:]] == _LF) & (np.diff(breaks) == 1)
    begins, ends = np.ones(len(breaks), bool), np.ones(len(breaks), bool)
    begins[1:] = ends[:-1] = ~pairs
    return breaks[begins], breaks[ends] + 1


def _is_blank(stream: IO[bytes], block: bytes, start: int, stop: int) -> bool:
    """`block` is what was last read. A line that began before it is read again."""
    decoder, end = codecs.getincrementaldecoder("utf-8")("replace"), stream.tell()
    first = end - len(block)
    for at in range(start, stop, 4096):
        size = min(4096, stop - at)
        if at >= first:
            data = block[at - first : at - first + size]
        else:
            stream.seek(at)
            data = stream.read(size)
            stream.seek(end)
        if decoder.decode(data, final=at + size == stop).replace("\ufeff", "").strip():
            return False
    return True


def _lines(stream: IO[bytes]) -> Iterator[tuple[Places, Places, Places, bytes]]:
    """For each block, the start, end and first byte of the lines that end in it, and the block."""
    offset = start = first_byte = 0  # `start` and `first_byte` are of the line that has not ended yet
    while block := stream.read(_BLOCK):
        if block[-1] == _CR:  # keep a CRLF in one block
            block += b"\n" * (stream.read(1) == b"\n")
            stream.seek(offset + len(block))
        stops, nexts = _line_breaks(block)
        starts = np.append(start - offset, nexts)
        first_bytes = np.frombuffer(block, np.uint8).take(starts, mode="clip").astype(np.int64)
        if start < offset:
            first_bytes[0] = first_byte
        yield starts[:-1] + offset, stops + offset, first_bytes[:-1], block
        start, first_byte, offset = int(starts[-1]) + offset, int(first_bytes[-1]), offset + len(block)
    yield np.array([start]), np.array([offset]), np.array([first_byte]), b""


def index_lines(stream: IO[bytes], skip: int, report: Callable[[int], None]) -> tuple[Places, Places, Places]:
    """The offset, size and number of each line of a file after the first `skip` that is not blank."""
    found, count = [], 0
    for starts, stops, first_bytes, block in _lines(stream):
        numbers = np.arange(count + 1, (count := count + len(starts)) + 1)
        kept = (stops > starts) & (numbers > skip)
        for turn in np.flatnonzero(kept & ((first_bytes <= 0x20) | (first_bytes >= 0x80))).tolist():
            kept[turn] = not _is_blank(stream, block, int(starts[turn]), int(stops[turn]))
        found.append((starts[kept], (stops - starts)[kept], numbers[kept]))
        report(stream.tell())
    starts, sizes, numbers = (np.concatenate(parts, dtype=np.int64) for parts in zip(*found))
    return starts, sizes, numbers
