"""Small digests of items, to notice that two readers of one source see different data."""

from __future__ import annotations

import os
from itertools import islice
from typing import Any
from zlib import crc32

import numpy as np
import torch

_PARTS = 16  # of a container; more would find little and cost much
_MASK, _PRIME = 0xFFFFFFFF, 4_294_967_291
_TORCH_IDS = (torch.int16, torch.int32, torch.int64)


def digest(item: Any, numbers: bool = False, moved: bool = False, depth: int = 3) -> int:
    """A checksum of an item's strings and integers, equal in every process.

    Floats and arrays count only with `numbers`: in a stream they may hold harmless random noise.
    With `moved`, a path or URL counts only by its last part, so the data may be in another folder.
    """
    if moved and isinstance(item, str | os.PathLike):
        item = str(item).partition("?")[0].replace("\\", "/").rpartition("/")[2]
    if isinstance(item, str | os.PathLike | int | np.integer) or (numbers and isinstance(item, float)):
        return crc32(str(item)[:4096].encode(errors="replace"))
    if isinstance(item, bytes):
        return crc32(item[:4096])
    if numbers and type(item) is torch.Tensor and item.layout is torch.strided and not item.is_nested:
        corner = item[(slice(4),) * min(item.ndim, 3)] if item.ndim else item
        return crc32(repr(corner.flatten()[:64].tolist()).encode())
    if numbers and isinstance(item, np.ndarray) and not item.dtype.hasobject:
        return crc32(item.flat[:64].tobytes())
    if depth and isinstance(item, dict):
        # A sum, because the order of keys may differ between processes.
        return sum(digest(pair, numbers, moved, depth) for pair in islice(item.items(), 16 * _PARTS)) & _MASK
    if depth and isinstance(item, tuple | list):
        return crc32(repr([digest(part, numbers, moved, depth - 1) for part in item[:_PARTS]]).encode())
    return 0


def fingerprint(item: Any, depth: int = 3) -> int:
    """Like `digest`, and quick enough for every item. Rows of ids count too, and a path may have moved."""
    kind = type(item)
    if kind is int:
        return item & _MASK
    if kind is str:
        if "/" in item and " " not in item:
            item = item.partition("?")[0].rpartition("/")[2]
        return crc32(item[:256].encode(errors="replace"))
    if kind is bytes:
        return crc32(item[:256])
    if kind is float or item is None or not depth:
        return 0
    if isinstance(item, tuple | list):
        total = 0
        for part in item[:8]:
            total = folded(total, fingerprint(part, depth - 1))
        return total
    if isinstance(item, dict):  # a sum, because the order of keys may differ between processes
        return sum(fingerprint(part, depth - 1) for part in islice(item.values(), 16 * _PARTS)) & _MASK
    if kind is torch.Tensor:
        is_plain = item.dtype in _TORCH_IDS and item.is_cpu and item.layout is torch.strided
        return fingerprint(item.numpy()) if is_plain and not item.is_nested else 0
    if isinstance(item, np.ndarray):
        is_ids = item.dtype.kind in "iu" and item.itemsize > 1
        return crc32(item.flat[:16].astype("<i8").tobytes()) if is_ids else 0
    return digest(item, moved=True)


def folded(total: int, value: int) -> int:
    """The digest of a sequence whose earlier members gave `total`."""
    return (total * 1_000_003 + value + 1) % _PRIME


def next_sample(number: int) -> int:
    """After item `number` of a stream, the next one to digest: the first 16, then ever more rarely."""
    return number + 1 if number < 16 else 1 << number.bit_length()
