"""The file in which an index is stored: named arrays that can be mapped. docs/formats.md has the layout."""

from __future__ import annotations

import json
import mmap
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]  # each has one dimension

FORMAT = 1
_MAGIC = b"DPINDEX\0"
_START = struct.Struct("<8sII")  # the magic, the format and the length of the header
_ALIGNMENT = 8
# A larger file of the cache is trusted, as the chunks are: a start should read only the parts that it needs.
_VERIFIED_UP_TO = 1 << 22


class StoredIndex(NamedTuple):
    stamp: Any  # JSON that says which data the arrays describe
    arrays: Arrays


def index_pieces(stamp: Any, arrays: Arrays) -> Iterator[Any]:
    """The bytes of an index file, in pieces."""
    layout = [[name, array.dtype.str, len(array)] for name, array in arrays.items()]
    header = json.dumps({"stamp": stamp, "arrays": layout}).encode()
    parts = [np.ascontiguousarray(array).view(np.uint8).data for array in arrays.values()]
    checksum = 0
    for part in [memoryview(_START.pack(_MAGIC, FORMAT, len(header)) + header), *parts]:
        for piece in (part, bytes(-len(part) % _ALIGNMENT)):
            checksum = crc32(piece, checksum)
            yield piece
    yield struct.pack("<I", checksum)


def parse_index(data: bytes | mmap.mmap, verify: bool = True) -> StoredIndex | None:
    """The index in `data`, whose memory its arrays share. None if it is damaged or of another format."""
    try:
        magic, version, size = _START.unpack_from(data)
        if (magic, version) != (_MAGIC, FORMAT):
            return None
        if verify and struct.pack("<I", crc32(memoryview(data)[:-4])) != data[-4:]:
            return None
        offset = _START.size + size
        header, arrays = json.loads(data[_START.size : offset]), {}
        for name, dtype, length in header["arrays"]:
            offset += -offset % _ALIGNMENT
            arrays[name] = np.frombuffer(data, dtype, length, offset)
            offset += arrays[name].nbytes
        return StoredIndex(header["stamp"], arrays)
    except (struct.error, ValueError, KeyError, TypeError):
        return None


def map_index(path: str) -> StoredIndex | None:
    """The index in a local file. None also if there is no such file."""
    try:
        with open(path, "rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return parse_index(data, verify=len(data) <= _VERIFIED_UP_TO)
    except (OSError, ValueError):  # an empty file cannot be mapped
        return None
