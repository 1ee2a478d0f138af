"""Long lists of paths and the like, packed into shared memory before workers start.

Reading a Python object writes its reference count, so a forked worker would slowly copy the whole list,
and a spawned one would get a copy at once.
"""

from __future__ import annotations

import operator
import pickle
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from multiprocessing import reduction
from pathlib import PurePath
from typing import Any

import numpy as np

from datapipes._core.datasets import View, has_index, sample_digest
from datapipes._core.map_stage import MapStage
from datapipes._plan.sources import sources_of
from datapipes._samples.buffers import IMMUTABLE
from datapipes._samples.copying import shallow_copy
from datapipes._torch_shim import IterPipe
from reading_service._transport.segments import Segment

PACKED_FROM = 200_000  # items; a shorter list costs each worker a few tens of megabytes at most
_BLOCK = 16  # items per pickle: packing is quick, and a fetch still takes only about 2 µs


def _is_plain(item: Any, depth: int = 2) -> bool:
    if type(item) in (tuple, list, dict):
        parts = item.values() if isinstance(item, dict) else item
        return depth > 0 and len(item) <= 16 and all(_is_plain(part, depth - 1) for part in parts)
    return type(item) in IMMUTABLE or isinstance(item, PurePath)


def _worth_packing(source: Any) -> bool:
    if type(source) not in (list, tuple) or len(source) < PACKED_FROM:
        return False
    return all(map(_is_plain, source[:: len(source) // 64]))


class PackedList(View, Sequence[Any]):
    """Stands in for a list source. Every fetch gives a fresh copy of the item."""

    def __init__(self, segment: Segment, length: int, name: str, digest: int) -> None:
        self.segment, self._length = segment, length
        self._name, self._digest = name, digest
        memory = memoryview(segment.array())
        table = 8 * (-(-length // _BLOCK) + 1)
        self._offsets, self._blocks = memory[:table].cast("q"), memory[table:]

    @classmethod
    def of(cls, source: Sequence[Any], anonymous: bool) -> PackedList:
        offsets, data = [0], bytearray()
        for start in range(0, len(source), _BLOCK):
            data += pickle.dumps(source[start : start + _BLOCK], pickle.HIGHEST_PROTOCOL)
            offsets.append(len(data))
        table = np.array(offsets, np.int64).view(np.uint8)
        segment = Segment.create(len(table) + len(data), anonymous)
        np.concatenate([table, np.frombuffer(data, np.uint8)], out=segment.array())
        return cls(segment, len(source), type(source).__name__, sample_digest(source))

    def _type_name(self) -> str:
        return self._name

    def _sample_digest(self) -> int:
        return self._digest

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: Any) -> Any:
        block, place = divmod(range(self._length)[position], _BLOCK)
        return pickle.loads(self._blocks[self._offsets[block] : self._offsets[block + 1]])[place]

    def __reduce__(self) -> tuple[Any, ...]:
        handle = self.segment.handle
        passed = reduction.DupFd(handle) if isinstance(handle, int) else handle  # Windows has no `DupFd`
        return _attach, (self.segment.size, passed, self._length, self._name, self._digest)


class LongLists:
    """The packed lists of one loader. One whose items cannot have changed serves the next workers too."""

    def __init__(self, anonymous: bool) -> None:
        self._anonymous = anonymous
        self._packed: list[tuple[PackedList, list[Any] | None]] = []  # with the items, if they are immutable

    def pack(self, root: IterPipe) -> None:
        """Replace the long lists under the sources of `root`, a private copy of a graph."""
        earlier, self._packed = self._packed, []
        for source in sources_of(root):
            data = source._wrapped()
            if has_index(data) and (shared := self._replaced(data, earlier)) is not data:
                source._rewrap(shared)
        for packed, _ in earlier:
            packed.segment.drop_handle(unlink=True)

    def _replaced(self, data: Any, earlier: list[tuple[PackedList, list[Any] | None]]) -> Any:
        if isinstance(data, MapStage):
            if (inner := self._replaced(data.datapipe, earlier)) is not data.datapipe:
                data = shallow_copy(data)
                data.datapipe = inner
        elif _worth_packing(data):
            for place, (packed, items) in enumerate(earlier):
                if items is not None and len(items) == len(data) and all(map(operator.is_, items, data)):
                    self._packed.append(earlier.pop(place))
                    return packed
            with suppress(pickle.PicklingError, TypeError, AttributeError):  # then it stays a list
                self._packed.append((PackedList.of(data, self._anonymous), _if_immutable(data)))
                return self._packed[-1][0]
        return data

    def close(self) -> None:
        while self._packed:
            self._packed.pop()[0].segment.drop_handle(unlink=True)


def _if_immutable(items: Sequence[Any]) -> list[Any] | None:
    level = items
    while (kinds := set(map(type, level))) == {tuple}:
        level = list(chain.from_iterable(level))
    return list(items) if all(kind in IMMUTABLE or issubclass(kind, PurePath) for kind in kinds) else None


def _attach(size: int, handle: Any, *rest: Any) -> PackedList:
    return PackedList(Segment(size, handle if isinstance(handle, str) else handle.detach()), *rest)
