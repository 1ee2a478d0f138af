"""The framing of TFRecord files: each record stands between its length and its checksum."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from itertools import count
from typing import Any

import google_crc32c

from datapipes._errors.errors import Failure
from datapipes._store.errors import too_long
from datapipes._store.reading import read_up_to

_HEADER = struct.Struct("<QI")  # the record's length, and the checksum of that length


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _record_size(header: bytes, name: Any, number: int, max_size: int) -> int:
    if isinstance(header, str):
        raise TypeError(f"{name} was opened as text. Use open_files('b').")
    if len(header) < _HEADER.size:
        raise RuntimeError(f"{name} is truncated: it ends inside record {number}.")
    size, checksum = _HEADER.unpack(header)
    if checksum != _checksum(header[:8]):
        fix = " If it is compressed, put decompress() before this stage." * (number == 1)
        raise RuntimeError(f"{name} is damaged or no TFRecord file: record {number} has a bad header.{fix}")
    if size > max_size:
        raise too_long(f"Record {number}", name, max_size)
    return size


def bad_record(name: Any, number: int, reason: object) -> Failure:
    return Failure(RuntimeError(f"Cannot read record {number} of {name}: {reason}."))


def records(name: Any, file: Any, max_size: int) -> Iterator[bytes | Failure]:
    """The bytes of each record, or a `Failure` for a damaged one. A bad header raises: no end is known."""
    for number in count(1):
        if not (header := read_up_to(file, _HEADER.size)):
            return
        size = _record_size(header, name, number, max_size)
        data, trailer = read_up_to(file, size), read_up_to(file, 4)
        if len(data) + len(trailer) < size + 4:
            raise RuntimeError(f"{name} is truncated: it ends inside record {number}.")
        whole = int.from_bytes(trailer, "little") == _checksum(data)
        yield data if whole else bad_record(name, number, "its checksum is wrong, so the file is damaged")
