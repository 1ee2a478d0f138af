"""The compression formats: gzip, bzip2, xz and zstd.

A compressed file is a row of *frames*, each complete in itself; gzip calls them members, and bzip2 and xz
streams. Python's `BZ2File` and `LZMAFile` stop without a word at padding or damage between two frames, so
one reader here walks the frames of all four formats, and leaves each frame to its library.
"""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from datapipes._store.errors import unreadable
from datapipes._store.reading import CHUNK, can_seek, close

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# A frame says how much history it needs. 2 GiB is what `zstd --long=31` writes, and more than xz ever does.
_WINDOW_LOG = 31
# Compressed bytes are read in small pieces, because what a frame leaves unused is copied for the next.
_PIECE = 32 * 1024


class _Frame(Protocol):
    """The decompressor of one frame, as bz2, lzma and zstd define it."""

    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class _GzipFrame:
    """zlib's decompressor, with the interface of the others."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(16 + zlib.MAX_WBITS)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        plain = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        self.needs_input = len(plain) < max_length
        return plain


class Codec(NamedTuple):
    suffixes: tuple[str, ...]  # of any compressed file
    tar_suffixes: tuple[str, ...]  # that stand for ".tar" and one of those
    magic: tuple[bytes, ...]  # what a file can start with
    frame: Callable[[], _Frame]
    writer: Callable[[Any], Any]


CODECS = {
    "gz": Codec(
        (".gz",),
        (".tgz",),
        (b"\x1f\x8b",),
        _GzipFrame,
        lambda file: gzip.GzipFile("", "wb", fileobj=file, mtime=0),
    ),
    "bz2": Codec((".bz2",), (".tbz2",), (b"BZh",), bz2.BZ2Decompressor, partial(bz2.BZ2File, mode="wb")),
    "xz": Codec(
        (".xz", ".lzma"),
        (".txz",),
        (b"\xfd7zXZ\0", b"\x5d\0\0"),
        lambda: lzma.LZMADecompressor(memlimit=2**_WINDOW_LOG),
        partial(lzma.LZMAFile, mode="wb"),
    ),
    "zst": Codec(
        (".zst", ".zstd"),
        (".tzst",),
        # An ordinary frame, or one of the 16 skippable ones, with which pzstd begins.
        (b"\x28\xb5\x2f\xfd", *(bytes([first]) + b"\x2a\x4d\x18" for first in range(0x50, 0x60))),
        lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _WINDOW_LOG}),
        lambda file: zstd.ZstdFile(file, "wb", options={zstd.CompressionParameter.checksum_flag: 1}),
    ),
}


def plain_name(path: str) -> str:
    """A path in lower case, without the query that a signed address ends in."""
    return (path.partition("?")[0] if path.startswith(("http://", "https://")) else path).lower()


def codec_by_name(path: str) -> str | None:
    """The key in `CODECS` that the end of a path or URL names, if any."""
    name = plain_name(path)
    return next((key for key, c in CODECS.items() if name.endswith(c.suffixes + c.tar_suffixes)), None)


def codec_by_magic(start: bytes) -> str | None:
    """The key in `CODECS` that a file's first six bytes show, if any."""
    return next((key for key, codec in CODECS.items() if start.startswith(codec.magic)), None)


class StrayBytesError(OSError):
    """What follows a whole frame is no frame. It may be one whose first bytes are damaged."""


class _Decompressing(io.RawIOBase):
    """Decompresses on demand. Only zeros may stand between frames or after the last."""

    def __init__(self, name: str, stream: Any, codec: str) -> None:
        self.name, self._stream, self._codec = name, stream, codec
        self._start()

    def _start(self) -> None:
        self._frame = CODECS[self._codec].frame()
        self._taken = self._given = 0  # compressed and plain bytes

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return can_seek(self._stream)

    def _take(self) -> bytes:
        data: bytes = self._stream.read(_PIECE)
        self._taken += len(data)
        return data

    def _damaged(self, reason: object) -> OSError:
        return unreadable(self.name, f"its {self._codec} data is cut short or damaged ({reason})")

    def _next(self, size: int) -> bytes:
        """Up to `size` plain bytes, and none only at the end."""
        while True:
            data = b""
            if self._frame.eof:
                data = self._frame.unused_data
                while not (data := data.lstrip(b"\0")):
                    if not (data := self._take()):
                        return b""
                if not any(magic.startswith(data[: len(magic)]) for magic in CODECS[self._codec].magic):
                    raise StrayBytesError(*self._damaged(f"{data[:12]!r} follows a whole frame").args)
                self._frame = CODECS[self._codec].frame()
            elif self._frame.needs_input and not (data := self._take()):
                raise self._damaged("it ends early") if self._taken else unreadable(self.name, "it is empty")
            try:
                plain = self._frame.decompress(data, size)
            except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
                raise self._damaged(error) from error
            if plain:
                self._given += len(plain)
                return plain

    def readinto(self, buffer: Any) -> int:
        data = self._next(min(len(buffer), CHUNK)) if len(buffer) else b""
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(CHUNK), b""))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        while whence == os.SEEK_END and self._next(CHUNK):
            pass
        target = offset if whence == os.SEEK_SET else self._given + offset
        if target < self._given:
            self._stream.seek(-self._taken, os.SEEK_CUR)
            self._start()
        while target > self._given and self._next(min(CHUNK, target - self._given)):
            pass
        return self._given

    def tell(self) -> int:
        return self._given

    def close(self) -> None:
        super().close()
        close(self._stream)


def decompressed(name: str, stream: Any, codec: str) -> io.BufferedReader[Any]:
    """A stream of the contents, whose errors name the file. Closing it closes `stream`."""
    return io.BufferedReader(_Decompressing(name, stream, codec), CHUNK)


def compressed(data: bytes, codec: str) -> bytes:
    """`data` as one frame with a checksum. The same data always gives the same bytes."""
    with CODECS[codec].writer(file := io.BytesIO()) as writer:
        writer.write(data)
    return file.getvalue()
