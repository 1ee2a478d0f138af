"""Binary streams as the readers of archives need them: checked, decompressed, and named in errors."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from datapipes._io.streams import StreamWrapper

# Large enough that calls into Python are rare, and small enough for one buffer per lane.
CHUNK = 256 * 1024

CODECS: dict[str, Callable[[Any], Any]] = {
    "gz": lambda stream: gzip.GzipFile(fileobj=stream, mode="rb"),
    "bz2": bz2.BZ2File,
    "xz": lzma.LZMAFile,
}


def unreadable(name: str, reason: object) -> OSError:
    return OSError(f"Cannot read {name!r}: {str(reason).rstrip('.')}. Fetch or write the file again.")


def pair(item: Any, wanted: str) -> tuple[Any, Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(f"Expected {wanted}, got {item!r:.100}.")
    return item[0], item[1]


def named_stream(item: Any) -> tuple[str, Any]:
    """The path and the stream of an item. Bytes count as a stream."""
    path, stream = pair(item, '(path, stream) pairs, as open_files("b") gives')
    return str(path), io.BytesIO(stream) if isinstance(stream, bytes | bytearray) else stream


def binary(name: str, stream: Any) -> Any:
    """Return `stream`, or raise if it does not give bytes."""
    if not hasattr(stream, "read") or isinstance(stream.read(0), str):
        raise TypeError(
            f'{name!r} is not open as a binary stream. Use open_files("b"), or mode="rb" with fsspec.'
        )
    return stream


def can_seek(stream: Any) -> bool:
    return hasattr(stream, "seekable") and bool(stream.seekable())


def release(stream: Any) -> None:
    if hasattr(stream, "close"):
        stream.close()


def chunks(data: Any) -> Iterator[Any]:
    """The pieces of a string, of bytes, of a stream or of an iterable of pieces. A stream is closed."""
    if isinstance(data, str | bytes | bytearray | memoryview):
        yield data
    elif hasattr(data, "read"):
        try:
            while piece := data.read(CHUNK):
                yield piece
        finally:
            release(data)
    elif isinstance(data, Iterator | list | tuple):
        yield from data
    else:
        raise TypeError(f"Only bytes, text or a stream can be saved, got {data!r:.100}. Encode it first.")


class Portable(StreamWrapper):
    """A stream that goes to another process as its contents, which then have to fit in memory."""

    def __reduce__(self) -> tuple[Any, ...]:
        file = self.file_obj
        if can_seek(file) and isinstance(file.read(0), bytes):
            at = file.tell()
            file.seek(0)
            twin: Any = io.BytesIO(file.read())
            file.seek(at)
            twin.seek(at)
        else:
            rest = file.read()
            release(file)
            self.file_obj = twin = io.StringIO(rest) if isinstance(rest, str) else io.BytesIO(rest)
        return StreamWrapper, (twin, None, self.name)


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


class _Inflating(io.RawIOBase):
    """Decompresses on demand. The library's errors do not say which file is damaged, so these do."""

    def __init__(self, name: str, stream: Any, codec: str) -> None:
        self.name, self._stream, self._codec = name, stream, codec
        self._inner = CODECS[codec](stream)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return can_seek(self._stream)

    def _call(self, method: Callable[..., int], *arguments: Any) -> int:
        try:
            return method(*arguments)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise unreadable(
                self.name, f"its {self._codec} data is cut short or damaged ({error})"
            ) from error

    def readinto(self, buffer: Any) -> int:
        count = self._call(self._inner.readinto1, buffer)
        # gzip takes a file of no bytes for an empty one. It sets `mtime` on reading a header.
        if not count and len(buffer) and self._codec == "gz" and self._inner.mtime is None:
            raise unreadable(self.name, "it is empty")
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._call(self._inner.seek, offset, whence)

    def tell(self) -> int:
        return int(self._inner.tell())

    def close(self) -> None:
        super().close()
        self._inner.close()
        release(self._stream)


def decompressed(name: str, stream: Any, codec: str) -> io.BufferedReader[Any]:
    """A stream of the contents. Closing it closes `stream`."""
    return io.BufferedReader(_Inflating(name, stream, codec), CHUNK)
