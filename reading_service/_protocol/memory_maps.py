"""Pickles an array that is mapped from a file as its place in that file, for a process on this machine."""

from __future__ import annotations

import mmap
import os
from typing import Any

import numpy as np

from datapipes._samples.buffers import address_of

_COMPARED = 4096  # bytes at each end


def reduce_mapped(array: Any) -> Any | None:
    """None unless `array` is a `np.memmap`, or a view of one, whose file is still there."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    # A map in mode "c" may hold changes that its file does not.
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)) or whole.mode == "c":
        return None
    if not array.size or whole.filename is None or not _is_at_its_path(whole):
        return None
    place = os.fspath(whole.filename), "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
    view = array.shape, array.dtype, address_of(array) - address_of(whole), array.strides
    return _mapped, (*place, type(array), array.flags.writeable, *view)


def _is_at_its_path(whole: Any) -> bool:
    """The file may have been removed or replaced since it was mapped."""
    try:
        again = np.memmap(whole.filename, np.uint8, "r", whole.offset, whole.nbytes)
    except (OSError, ValueError):
        return False
    ours = np.ndarray(whole.nbytes, np.uint8, whole.ravel(order="K"))
    return all(np.array_equal(ours[end], again[end]) for end in (slice(_COMPARED), slice(-_COMPARED, None)))


def _mapped(
    path: str, mode: Any, offset: int, size: int, kind: type, writeable: bool, shape: Any, *layout: Any
) -> Any:
    whole = np.memmap(path, np.uint8, mode, offset, size)
    dtype, start, strides = layout
    array: Any = np.ndarray.__new__(kind, shape, dtype, whole, start, strides)
    if kind is np.memmap:
        vars(array).update(vars(whole))  # its file's name, and what `flush` needs
    array.flags.writeable = writeable
    return array
