"""Batches travel in reused slots of shared memory: a worker writes them once, and the caller gets views.

Invariants: a slot is the worker's until a reply names it, and then the training process's until the last
array on it has died and its id has been sent back. So a worker that dies while writing spoils nothing.
Before a fork, the slots under batches become private copies, and the worker retires them later.
The worker never waits for a slot; their number is bounded by the requests it gets and by `_MOST_HELD`.
"""

from __future__ import annotations

import itertools
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from datapipes._errors.errors import add_note
from reading_service._protocol.arrays import is_simple, reduce_array, reduce_as_integers, reduce_tensor
from reading_service._protocol.backend import Channel
from reading_service._protocol.pickling import QuickPickler
from reading_service._transport.recycling import ALIGNMENT, Bytes, keep_heap_for, lease
from reading_service._transport.segments import Segment

_SMALLEST_SLOT = 1 << 22  # pages that are never written cost nothing
_INLINE_UP_TO = 4096  # a longer pickle goes into the slot, so that a worker never blocks on its pipe
_PICKLED_UP_TO = 1024  # a tensor this small is quicker inside the pickle than in a slot
_COPIED_UP_TO = 16384  # a copy this small is cheaper than a slot that a kept label holds on to
_MOST_HELD = 8  # slots per worker that the caller's batches may hold; further batches are copied out

_NUMPY_TYPES = {torch.from_numpy(np.empty(0, code)).dtype: np.dtype(code).str for code in "?bBhiqefdFD"}
_current = threading.local()


class Manifest(NamedTuple):
    """Travels with a reply."""

    used: list[tuple[int, int]]  # slot and bytes written
    new: list[tuple[int, int, Any]]  # slot, size and handle
    retired: list[int]


class SlotWriter:
    """A worker's side. `create(size)` makes the memory of a slot."""

    def __init__(self, create: Callable[[int], Any]) -> None:
        self._create = create
        self.returned: deque[int] = deque()  # any thread appends
        self.slots: dict[int, tuple[Any, Bytes]] = {}
        self.nbytes = 0
        self._ids = itertools.count()
        self._used: dict[int, int] = {}
        self._free: list[int] = []
        self._new: list[int] = []
        self._retired: list[int] = []
        self._wanted = 0  # the size of recent replies
        self._pickler = QuickPickler({torch.Tensor: self._reduce_tensor, np.ndarray: self._reduce_array})

    def _take_back(self) -> None:
        while self.returned:
            if (slot := self.returned.popleft()) < 0:
                self._retire(~slot)
            else:
                self._free.append(slot)

    def _retire(self, slot: int) -> None:
        del self.slots[slot]
        self._retired.append(slot)

    def _reserve(self, nbytes: int) -> tuple[int, int]:
        size = -(-nbytes // ALIGNMENT) * ALIGNMENT
        self.nbytes += size
        for slot, offset in self._used.items():
            if offset + size <= self.slots[slot][0].size:
                self._used[slot] = offset + size
                return slot, offset
        wanted = max(size, self._wanted)
        self._take_back()
        while self._free:
            slot = self._free.pop()  # the latest is the likeliest to be in the cache
            if wanted <= self.slots[slot][0].size <= max(16 * wanted, _SMALLEST_SLOT):
                break
            self._retire(slot)
        else:
            slot, segment = next(self._ids), self._create(max(2 * wanted, _SMALLEST_SLOT))
            self.slots[slot] = (segment, segment.array())
            self._new.append(slot)
            keep_heap_for(wanted)
        self._used[slot] = size
        return slot, 0

    def allocate(self, nbytes: int) -> Bytes:
        slot, offset = self._reserve(nbytes)
        return self.slots[slot][1][offset : offset + nbytes]

    def _locate(self, address: int) -> tuple[int, int] | None:
        for slot, used in self._used.items():
            if 0 <= (offset := address - self.slots[slot][0].address) < used:
                return slot, offset
        return None

    def _place(self, array: Any) -> tuple[Any, ...]:
        """Copy an array into a slot, keeping the order of its axes in memory."""
        axes = None
        if not array.flags.c_contiguous and 0 not in array.strides:
            order = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
            array, axes = array.transpose(order), np.argsort(order).tolist()
        slot, offset = self._reserve(array.nbytes)
        np.ndarray(array.shape, array.dtype, self.slots[slot][1], offset)[...] = array
        simple = array.dtype.kind != "V" and array.dtype.metadata is None
        return slot, offset, array.shape, array.dtype.str if simple else array.dtype, axes

    def _reduce_array(self, array: Any) -> Any:
        if array.dtype.hasobject or not array.nbytes:
            return reduce_array(array)
        return _array, self._place(array)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        code = _NUMPY_TYPES.get(tensor.dtype)
        if not is_simple(tensor) or not tensor.numel():
            return reduce_tensor(tensor)
        if code is None:
            return reduce_as_integers(tensor)
        if tensor.nbytes <= _PICKLED_UP_TO and tensor.is_contiguous():
            array = tensor.numpy()
            return _small_tensor, (array.shape, code, bytearray(array.tobytes()))
        if (place := self._locate(tensor.data_ptr())) is not None:  # collate wrote it there
            return _tensor, (*place, tuple(tensor.shape), code, None)
        return _tensor, self._place(tensor.numpy())

    def pack(self, record: Any) -> Any:
        try:
            data = self._pickler.dumps(record)
        except Exception as error:
            add_note(
                error,
                "A worker cannot send this output to the training process. Read open files before the "
                "pipeline ends, or use ThreadedReadingService.",
            )
            raise
        if len(data) <= _INLINE_UP_TO:
            self.nbytes += len(data)
            return data
        return self._place(np.frombuffer(data, np.uint8))[:3]

    def finish(self) -> Manifest:
        """Hand over the slots that were written since the last call."""
        new = [(slot, self.slots[slot][0].size, self.slots[slot][0].handle) for slot in self._new]
        manifest = Manifest(list(self._used.items()), new, self._retired)
        self._wanted = max(sum(self._used.values()), self._wanted * 7 // 8)
        self._used, self._new, self._retired, self.nbytes = {}, [], [], 0
        return manifest


class PackingChannel(Channel):
    """The link of a worker that has memory of its own."""

    def __init__(self, writer: SlotWriter) -> None:
        super().__init__()
        self._writer = writer

    def allocate(self, nbytes: int) -> Bytes:
        return self._writer.allocate(nbytes)

    def pack(self, record: Any) -> Any:
        packed = self._writer.pack(record)
        self.nbytes = self._writer.nbytes
        return packed


def unpack(records: Iterable[Any], slots: dict[int, Bytes], copy: bool) -> Iterator[Any]:
    """Rebuild packed records on the bytes of their slots, or with `copy` on private memory."""
    for record in records:
        if not isinstance(record, bytes):
            slot, offset, (size,) = record
            record = slots[slot][offset : offset + size]
        _current.source = slots, copy
        try:
            value = pickle.loads(record)
        finally:
            _current.source = None
        yield value


def _array(slot: int, offset: int, shape: tuple[int, ...], dtype: Any, axes: list[int] | None) -> Any:
    slots, copy = _current.source
    array: Any = np.ndarray(shape, dtype, slots[slot], offset)
    if copy or array.nbytes <= _COPIED_UP_TO:
        array = array.copy()
    return array if axes is None else array.transpose(axes)


def _tensor(*place: Any) -> torch.Tensor:
    return torch.from_numpy(_array(*place))


def _small_tensor(shape: tuple[int, ...], dtype: str, data: bytearray) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, data))


class SlotReader:
    """The training process's side, for one worker."""

    def __init__(self) -> None:
        self.segments: dict[int, Segment] = {}
        self._back: deque[tuple[int, Segment]] = deque()
        self._held: set[int] = set()
        self._lent = 0  # slots that came with replies and were not yet sent back

    def open(self, manifest: Manifest, records: Iterable[Any]) -> Iterator[Any]:
        """The records of a reply. Its slots go back once these, or this iterator if unused, are gone."""
        for slot in manifest.retired:
            del self.segments[slot]
        slots = {}
        self._lent += len(manifest.used)
        for slot, used in manifest.used:
            segment = self.segments[slot]
            slots[slot] = lease(segment.address, used, self._back.append, (slot, segment))
        return self._records(records, slots)

    def _records(self, records: Iterable[Any], slots: dict[int, Bytes]) -> Iterator[Any]:
        copy = len(self._held) - len(self._back) >= _MOST_HELD
        self._held.update(slots)
        for slot in slots:
            self.segments[slot].lend(slots[slot])
        yield from unpack(records, slots, copy)

    def returned(self) -> list[int]:
        """The slots that have come free since the last call. `~slot` stands for one that must be retired."""
        back = [self._back.popleft() for _ in range(len(self._back))]
        self._held.difference_update(slot for slot, _ in back)
        self._lent -= len(back)
        return [~slot if segment.private else slot for slot, segment in back]

    def large_slot_waits(self) -> bool:
        """Whether a slot has come free that is worth a message of its own."""
        return bool(self._back) and self._back[-1][1].size > 2 * _SMALLEST_SLOT

    def spare_slots(self) -> int:
        """How many slots no reply and no batch holds."""
        return len(self.segments) - self._lent + len(self._back)
