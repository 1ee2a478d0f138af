"""A batch as a short text for each of its values, so that batches can be kept and compared field by field."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

Fingerprint = dict[str, str]

_SHOWN = 4  # values of an array
_DEEPEST = 12  # an object may hold itself


def fingerprint(batch: Any) -> Fingerprint:
    return dict(_values(batch, "batch", 0))


def _values(value: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense().flatten().contiguous()
        yield path, _array(value, dense[:_SHOWN].tolist(), dense.view(torch.uint8).numpy().tobytes())
    elif isinstance(value, str | bytes):
        data = value.encode(errors="replace") if isinstance(value, str) else value
        yield path, repr(value) if len(value) < 60 else f"{value[:40]!r}... (checksum {zlib.crc32(data):08x})"
    elif value is None or isinstance(value, bool | int | float | complex | np.generic):
        yield path, repr(value)
    elif depth == _DEEPEST or isinstance(value, io.IOBase) or hasattr(value, "read") or callable(value):
        yield path, type(value).__name__
    elif hasattr(value, "__array_interface__") and (array := np.asarray(value)).dtype != object:
        yield path, _array(array, array.flat[:_SHOWN].tolist(), array.tobytes())
    elif isinstance(value, Mapping | list | tuple | np.ndarray):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _values(part, f"{path}[{key!r}]", depth + 1)
    elif hasattr(value, "__dict__"):
        for name, part in vars(value).items():
            yield from _values(part, f"{path}.{name}", depth + 1)
    else:  # the default text has the object's address
        yield path, type(value).__name__ if type(value).__repr__ is object.__repr__ else repr(value)


def _array(array: Any, start: list[Any], data: bytes) -> str:
    kind = str(array.dtype).removeprefix("torch.")
    if tuple(array.shape) == (len(start),):
        return f"{start} of {kind}"
    return f"{start} at the start of {kind}{list(array.shape)} (checksum {zlib.crc32(data):08x})"


def difference(got: Fingerprint | None, wanted: Fingerprint | None) -> str:
    """The first value in which two batches differ. None stands for the end of the epoch."""
    if got is None or wanted is None:
        return "the epoch has ended too early" if got is None else "the epoch should have ended"
    path = next(path for path in wanted | got if got.get(path) != wanted.get(path))
    ours, theirs = got.get(path, "missing"), wanted.get(path, "missing")
    if (start := ours.partition(" (checksum")[0]) == theirs.partition(" (checksum")[0]:
        return f"{path} differs after {start}"
    return f"{path} is {ours}, and should be {theirs}"
