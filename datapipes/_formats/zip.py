"""Zip members, read in bounded memory.

`zipfile` limits how much a deflated member gives at once. For the other methods it decompresses all that it
has read, and a few hundred bytes of bzip2 can hold gigabytes. So those go through our own decompressor.
"""

from __future__ import annotations

import copy
import io
import stat
import struct
import zipfile
import zlib
from typing import IO, Any

from datapipes._store.codecs import decompressed
from datapipes._store.reading import Prefixed

_CODECS = {zipfile.ZIP_BZIP2: "bz2", zipfile.ZIP_LZMA: "xz", 93: "zst", 95: "xz"}
_HAS_END_MARKER = 0b10  # the flag of an LZMA member whose size need not be known


def is_link(info: zipfile.ZipInfo) -> bool:
    """Whether the member is a symbolic link. Its data is then the name of the target."""
    return stat.S_ISLNK(info.external_attr >> 16)


def is_folder(info: zipfile.ZipInfo) -> bool:
    """Not every program ends a folder's name with a slash."""
    marked = stat.S_ISDIR(info.external_attr >> 16) or info.filename.endswith("\\")
    return info.filename.endswith("/") or (marked and not info.file_size)


class _Checked(io.RawIOBase):
    """Compares the checksum once the stated size is reached."""

    def __init__(self, stream: Any, info: zipfile.ZipInfo) -> None:
        self._stream, self._info, self._left, self._crc = stream, info, info.file_size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), self._left))
        self._left, self._crc = self._left - len(data), zlib.crc32(data, self._crc)
        if not (data and self._left) and self._crc != self._info.CRC:
            raise zipfile.BadZipFile(f"Bad CRC-32 for file {self._info.filename!r}")
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        super().close()
        self._stream.close()


def _as_lzma_file(stream: Any, info: zipfile.ZipInfo) -> Prefixed:
    """Zip's own header for LZMA, changed into that of a `.lzma` file."""
    properties, window = struct.unpack("<4xBI", stream.read(9))
    window = 1 << (max(window, 4096) - 1).bit_length()  # liblzma knows the format by a round size
    size = -1 if info.flag_bits & _HAS_END_MARKER else info.file_size
    return Prefixed(struct.pack("<BIq", properties, window, size), stream)


def open_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    """A stream of at most `info.file_size` bytes, whose last read raises if the checksum is wrong."""
    if (codec := _CODECS.get(info.compress_type)) is None:
        return archive.open(info)
    stored = copy.copy(info)
    stored.compress_type, stored.file_size = zipfile.ZIP_STORED, info.compress_size
    del stored.CRC  # it is that of the plain bytes
    stream: Any = archive.open(stored)
    if info.compress_type == zipfile.ZIP_LZMA:
        stream = _as_lzma_file(stream, info)
    return io.BufferedReader(_Checked(decompressed(info.filename, stream, codec), info))
