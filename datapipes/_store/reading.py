"""Reading, copying and closing any stream in bounded memory."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from datapipes._store.streams import StreamWrapper

# Large enough that calls into Python are rare, and small enough for one buffer per lane.
CHUNK = 256 * 1024


READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_seeking = threading.Lock()


def _seek_and_read(descriptor: int, size: int, offset: int) -> bytes:
    with _seeking:
        before = os.lseek(descriptor, 0, os.SEEK_CUR)
        os.lseek(descriptor, offset, os.SEEK_SET)
        data = os.read(descriptor, size)
        os.lseek(descriptor, before, os.SEEK_SET)
    return data


# Windows has none. It has no fork either, so no other process shares the descriptor's offset.
pread: Callable[[int, int, int], bytes] = getattr(os, "pread", _seek_and_read)


def unwrapped(stream: Any) -> Any:
    """The object inside any number of `StreamWrapper`s."""
    while isinstance(stream, StreamWrapper):
        stream = stream.file_obj
    return stream


def close(stream: Any) -> None:
    """Close `stream`, if it is of a kind that can be closed."""
    if hasattr(stream, "close"):
        stream.close()


@contextmanager
def closing(stream: Any) -> Iterator[Any]:
    try:
        yield stream
    finally:
        close(stream)


def can_seek(stream: Any) -> bool:
    """Whether `stream` can go back. Python's decompressors say yes even when the stream under them cannot."""
    stream = unwrapped(stream)
    if isinstance(stream, gzip.GzipFile | bz2.BZ2File | lzma.LZMAFile):
        return False
    try:
        return bool(stream.seekable())
    except AttributeError:
        return False


def bytes_under(stream: Any) -> Any:
    """The binary stream under a text stream that has not read ahead, or None."""
    stream = unwrapped(stream)
    if not isinstance(stream, io.TextIOWrapper):
        return None
    try:
        stream.reconfigure(errors=stream.errors)  # refused once it has decoded something
    except io.UnsupportedOperation:
        return None
    return stream.buffer


def read_up_to(file: Any, size: int) -> Any:
    """`size` bytes or characters, or fewer only at the end. One `read` of a socket may give fewer."""
    parts = [file.read(size)]
    while parts[-1] and (size := size - len(parts[-1])):
        parts.append(file.read(size))
    return parts[0][:0].join(filter(None, parts))


def chunks(data: Any) -> Iterator[Any]:
    """The pieces of a string, of bytes, of a stream or of an iterable of pieces. A stream is closed."""
    if isinstance(data, str | bytes | bytearray | memoryview):
        yield data
    elif hasattr(data, "read"):
        with closing(data):
            while piece := data.read(CHUNK):
                yield piece
    elif isinstance(data, Iterator | list | tuple):
        yield from data
    else:
        raise TypeError(f"Only bytes, text or a stream can be saved, got {data!r:.100}. Encode it first.")


class Prefixed(io.RawIOBase):
    """A stream with its first bytes put back."""

    def __init__(self, start: bytes, stream: Any) -> None:
        self._start, self._stream = start, stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._start:
            data, self._start = self._start[: len(buffer)], self._start[len(buffer) :]
        else:
            data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
