"""TFRecord files, without TensorFlow.

Each record stands between its length and its checksum, and is an `Example` or a `SequenceExample` in the
protobuf wire format.
"""

from __future__ import annotations

import struct
from collections.abc import Container, Iterator
from itertools import count
from typing import Any

import google_crc32c
import numpy as np
import torch

from datapipes._errors.errors import Failure
from datapipes._store.errors import too_long
from datapipes._store.reading import read_up_to

_HEADER = struct.Struct("<QI")  # the record's length, and the checksum of that length
# Wire types, and the field numbers of a Feature's three kinds of list.
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_BYTES, _FLOATS, _INTEGERS = 1, 2, 3
_LONGEST_VARINT = 10
_FEW = 64  # bytes of integers for which a plain loop beats NumPy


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


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number that starts at `at`, and where it ends."""
    value = shift = 0
    for byte in data[at : at + _LONGEST_VARINT]:
        value |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            return value, at + shift // 7
    raise ValueError("a number is cut off or too long")


def _fields(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """The number, wire type and bytes of each field of a message."""
    at, end = 0, len(data)
    while at < end:
        tag, at = (data[at], at + 1) if data[at] < 128 else _varint(data, at)
        wire = tag & 7
        if wire == _SIZED:
            size, at = (data[at], at + 1) if at < end and data[at] < 128 else _varint(data, at)
        elif wire == _VARINT:
            size = _varint(data, at)[1] - at
        elif wire in (_FIXED32, _FIXED64):
            size = 4 if wire == _FIXED32 else 8
        else:
            raise ValueError(f"a field has the wire type {wire}")
        if at + size > end or tag < 8:
            raise ValueError("a field is cut off or has no number")
        yield tag >> 3, wire, data[at : at + size]
        at += size


def _messages(data: bytes) -> list[bytes]:
    """The values of field 1, which in all these messages is the repeated one."""
    return [value for number, wire, value in _fields(data) if number == 1 and wire == _SIZED]


def _integers(data: bytes) -> Any:
    if len(data) <= _FEW:
        values, at = [], 0
        while at < len(data):
            value, at = _varint(data, at)
            values.append(value & 0xFFFFFFFFFFFFFFFF)
        return np.array(values, np.uint64).view(np.int64)
    raw = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(raw < 128) + 1
    sizes = np.diff(ends, prepend=0)
    if raw[-1] >= 128 or sizes.max() > _LONGEST_VARINT:
        raise ValueError("a number is cut off or too long")
    shifts = 7 * (np.arange(len(raw)) - np.repeat(ends - sizes, sizes))
    return np.bitwise_or.reduceat((raw & 127).astype(np.int64) << shifts, ends - sizes)


def _feature(data: bytes) -> Any:
    kind, body = _BYTES, b""
    for number, wire, value in _fields(data):
        if wire == _SIZED and number <= _INTEGERS:  # the last kind counts, and repeats of it add up
            kind, body = number, body + value if number == kind else value
    if kind == _BYTES:
        return _messages(body)
    unpacked = _FIXED32 if kind == _FLOATS else _VARINT
    parts = [value for number, wire, value in _fields(body) if number == 1 and wire in (_SIZED, unpacked)]
    if kind == _FLOATS:
        return torch.from_numpy(np.frombuffer(b"".join(parts), "<f4").astype(np.float32))
    return torch.from_numpy(_integers(b"".join(parts)))


def _entries(data: bytes, keys: Container[str] | None) -> Iterator[tuple[str, bytes]]:
    for entry in _messages(data):
        name = body = b""
        for number, wire, value in _fields(entry):
            if wire == _SIZED and number == 1:
                name = value
            elif wire == _SIZED and number == 2:
                body += value
        if keys is None or name.decode() in keys:
            yield name.decode(), body


def decode_example(data: bytes, keys: Container[str] | None) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The features and the feature lists named in `keys`. Raises `ValueError` if `data` is no example."""
    features: dict[str, Any] = {}
    sequences: dict[str, list[Any]] = {}
    for number, wire, value in _fields(data):
        if wire != _SIZED or number > 2:  # another kind of message would otherwise read as an empty example
            raise ValueError(f"it has an unknown field {number}")
        for key, body in _entries(value, keys):
            if number == 1:
                features[key] = _feature(body)
            else:
                sequences[key] = [_feature(step) for step in _messages(body)]
    return features, sequences
