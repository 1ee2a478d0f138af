"""Notices what the user has changed since some moment. Worker processes would still have the old things."""

from __future__ import annotations

import operator
import os
from itertools import islice
from typing import Any
from zlib import crc32

import numpy as np
import torch

from datapipes._core.graph import walk
from datapipes._plan.sources import contents_reader, epoch_takers, sources_of
from datapipes._samples.attributes import Attribute, is_a, names_in, own_attributes, reachable
from datapipes._samples.buffers import IMMUTABLE, checksum, is_array, memory_owner
from datapipes._torch_shim import IterPipe, tensor_version

_MOST_ENTRIES = 4096  # of a collection
_READ_WHOLE = 1 << 20  # bytes of an array


class Snapshot:
    """The items of the sources."""

    def __init__(self, root: IterPipe) -> None:
        self._read = contents_reader(root)
        self._contents = self._read()
        sources = [source._wrapped() for source in sources_of(root)]
        self._lists = [(source, source.copy()) for source in sources if type(source) is list]

    def out_of_date(self) -> bool:
        if self._contents != self._read():
            return True
        return not all(all(map(operator.is_, now, before)) for now, before in self._lists)


class AttributeSnapshot:
    """What the datasets and functions of a graph hold, such as a transform or a flag."""

    def __init__(self, root: IterPipe) -> None:
        self._stages = walk(root)
        self._told_the_epoch = set(map(id, epoch_takers(root)))
        # The attributes are kept, so that no new object gets the id of an old one.
        self._before = {key: (found, _fingerprint(found.value)) for key, found in self._attributes().items()}

    @property
    def changed_by_the_epoch(self) -> bool:
        return bool(self._told_the_epoch)

    def _attributes(self) -> dict[tuple[int, str], Attribute]:
        return {
            (id(found.holder), found.path): found
            for stage in self._stages
            for found in reachable(stage)
            if not ("epoch" in found.name and id(found.holder) in self._told_the_epoch)
        }

    def out_of_date(self) -> bool:
        holders = {holder for holder, _ in self._before}
        for key, found in self._attributes().items():
            before, fingerprint = self._before.get(key, (None, None))
            changed = key[0] in holders if before is None else fingerprint != _fingerprint(found.value)
            if changed and not ((before is None or before.value is None) and _is_handle(found.value)):
                return True
        return False


def _fingerprint(value: Any) -> tuple[Any, ...]:
    """Of the value itself, and not of what it holds. Shared memory is left out: workers see that change."""
    kind = type(value)
    if kind in IMMUTABLE:
        return kind, value
    if kind is list or issubclass(kind, dict):
        step = len(value) // _MOST_ENTRIES + 1
        entries = value[::step] if kind is list else islice(dict.values(value), _MOST_ENTRIES)
        return id(value), len(value), hash(tuple(map(id, entries)))
    if value is os.environ:
        return tuple(os.environ.items())
    if kind is set:
        return id(value), len(value)
    if issubclass(kind, torch.Tensor) and not (value.is_cpu and value.is_shared()):
        return id(value), tensor_version(value)
    if kind is np.ndarray and is_array(value) and is_a(memory_owner(value), np.ndarray):
        return id(value), crc32(value.tobytes()) if value.nbytes <= _READ_WHOLE else checksum(value)
    return (id(value),)


def _is_handle(value: Any) -> bool:
    """Whether this is like an open file. A dataset that opens one on first use does so in each process."""
    if callable(value) or is_a(value, torch.Tensor | np.ndarray):
        return False
    try:
        value.__reduce_ex__(4)
    except Exception:
        return True
    return False


class EpochSnapshot:
    """The epochs that sources have been told. A user who tells them another would be overruled."""

    def __init__(self, root: IterPipe) -> None:
        self._takers = epoch_takers(root)
        self._told: list[list[int]] | None = None

    def read(self) -> list[list[int]]:
        """For each source, the numbers that its `set_epoch` names."""
        return [
            [value for name in _names_set(taker) if type(value := own_attributes(taker).get(name)) is int]
            for taker in self._takers
        ]

    def overruled(self, before: list[list[int]]) -> list[str]:
        """Call it once the sources know the epoch, with what `read` gave before that."""
        earlier, self._told = self._told, self.read()
        return [
            f"{type(taker).__name__}.set_epoch() was called with another epoch than the loader's, and the "
            "loader calls it again with its own. Call loader.set_epoch(epoch) instead."
            for taker, told, found, now in zip(self._takers, earlier or [], before, self._told)
            if told != found != now and len(now) == 1
        ]


def _names_set(taker: Any) -> list[str]:
    code = getattr(type(taker).set_epoch, "__code__", None)
    return [] if code is None else names_in(code)
