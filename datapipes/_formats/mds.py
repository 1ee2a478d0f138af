"""Mosaic's MDS shards, and the `index.json` that describes them.

A shard has its number of samples, the offset of each and of their end, its columns as JSON, and the samples.
A sample has the size of each value whose column has none of its own, and then the values. All these numbers
are little-endian and have 32 bits.
"""

from __future__ import annotations

import functools
import json
import pickle
import struct
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from datapipes._errors.checks import require
from datapipes._store.errors import unreadable

INDEX = "index.json"
Decode = Callable[[bytes], Any]
# A column's name, its encoding, and the size of its values if all have one.
Column = tuple[str, str, int | None]

_NUMBERS = [f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (8, 16, 32, 64)]
_NUMBERS.remove("float8")


class Shard(NamedTuple):
    """A shard, as its `index.json` describes it."""

    samples: int
    columns: tuple[Column, ...]
    sizes: dict[str, int]  # of its plain file and then of any compressed one, by their paths beside the index

    @property
    def plain_size(self) -> int:
        return next(iter(self.sizes.values()))


def parse_index(name: str, data: bytes) -> list[Shard]:
    try:
        shards = []
        for shard in json.loads(data)["shards"]:
            if shard["format"] != "mds":
                raise ValueError(f"it has shards of the format {shard['format']!r}, and not 'mds'")
            columns = zip(
                shard["column_names"], shard["column_encodings"], shard["column_sizes"], strict=True
            )
            sizes = {
                each["basename"]: each["bytes"] for each in (shard["raw_data"], shard["zip_data"]) if each
            }
            if outside := [path for path in sizes if path.startswith("/") or ".." in path.split("/")]:
                raise ValueError(f"its shard {outside[0]!r} lies outside its folder")
            shards.append(Shard(int(shard["samples"]), tuple(columns), sizes))
        return shards
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise unreadable(name, f"it is no index of MDS shards: {error}") from error


def _array(spelled: str, data: bytes) -> Any:
    """What the encoding, such as `ndarray:int32:2,3`, leaves out is at the start of each value."""
    dtype, _, sizes = spelled.partition(":")
    start = 0
    if not dtype:  # its bits, plus 1 if it is signed and 2 for floats
        dtype, start = f"{('uint', 'int', 'float')[data[0] % 4]}{data[0] & ~3}", 1
    if sizes:
        shape = list(map(int, sizes.split(",")))
    else:
        axes, width = data[start] >> 2, 1 << data[start] % 4
        shape, start = np.frombuffer(data, f"<u{width}", axes, start + 1).tolist(), start + 1 + axes * width
    if dtype not in _NUMBERS:
        raise ValueError(f"{dtype!r} is no type of numbers.")
    return np.frombuffer(data, dtype, -1, start).reshape(shape).copy()


def _pixels(data: bytes) -> Any:
    width, height, size = struct.unpack_from("<3I", data)
    image = require("PIL.Image", "images")
    return image.frombytes(data[12 : 12 + size].decode(), (width, height), data[12 + size :])


def _several(decode: Decode, start: int, data: bytes) -> list[Any]:
    """At `start` are the count and the sizes of the values, which follow."""
    (count,) = struct.unpack_from("<I", data, start)
    bounds = accumulate(struct.unpack_from(f"<{count}I", data, start + 4), initial=start + 4 + 4 * count)
    return [decode(data[first:last]) for first, last in pairwise(bounds)]


def _scalar(dtype: str, data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0]


_DECODERS: dict[str, Decode] = {
    **dict.fromkeys(["bytes", "jpeg", "png"], bytes),
    **dict.fromkeys(["jpeg_array", "jpegarray"], functools.partial(_several, bytes, 0)),
    **dict.fromkeys(["list[jpeg]", "list[png]"], functools.partial(_several, bytes, 4)),
    **{dtype: functools.partial(_scalar, dtype) for dtype in _NUMBERS},
    "str": bytes.decode,
    "int": lambda data: int.from_bytes(data, "little", signed=True),
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: Decimal(data.decode()),
    "json": json.loads,
    "pil": _pixels,
    "list[pil]": functools.partial(_several, _pixels, 4),
    "pkl": pickle.loads,
}


def _decoder(name: str, column: str, encoding: str, allow_pickle: bool) -> Decode:
    kind, _, rest = encoding.partition(":")
    if kind == "ndarray":
        return functools.partial(_array, rest)
    if encoding == "pkl" and not allow_pickle:
        raise ValueError(
            f"The column {column!r} of {name} is pickled, and unpickling can run any code. Leave it out with "
            "columns=, or pass allow_pickle=True if you trust whoever wrote it."
        )
    if encoding not in _DECODERS:
        raise ValueError(
            f"The column {column!r} of {name} has the unknown encoding {encoding!r}. Pass columns=."
        )
    return _DECODERS[encoding]


def sample_decoder(name: str, columns: Sequence[Column], wanted: Sequence[str], allow_pickle: bool) -> Decode:
    """From the bytes of a sample with `columns` to a dict of the `wanted` ones."""
    numbers = {column[0]: number for number, column in enumerate(columns)}
    steps = [
        (each, numbers[each], _decoder(name, *columns[numbers[each]][:2], allow_pickle)) for each in wanted
    ]
    fixed = [(number, size) for number, (_, _, size) in enumerate(columns) if size]
    head = struct.Struct(f"<{len(columns) - len(fixed)}I")

    def decode(data: bytes) -> dict[str, Any]:
        sizes = list(head.unpack_from(data))
        for number, size in fixed:
            sizes.insert(number, size)
        bounds = list(accumulate(sizes, initial=head.size))
        if bounds[-1] != len(data):
            raise ValueError(f"The sample has {len(data):,} bytes, and its values have {bounds[-1]:,}.")
        return {each: value(data[bounds[number] : bounds[number + 1]]) for each, number, value in steps}

    return decode
