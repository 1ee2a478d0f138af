"""Learns whether users' code keeps hold of the buffers that it returns.

Code *lends* a buffer if it still holds it, as a dataset does that returns a row of its own tensor: whoever
changes the sample then changes the dataset. It *reuses* a buffer if it writes later samples into it. Copying
every sample would make both harmless, and double the cost of the many functions that do neither. So the first
outputs are copied and watched, and from then on only the fields that need it are copied.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from datapipes._samples.attributes import own_attributes, reachable
from datapipes._samples.buffers import (
    IMMUTABLE,
    address_of,
    buffers_in,
    bytes_at,
    checksum,
    is_array,
    memory_owner,
    overlap,
    parts_of,
    place_of,
    span_of,
)
from datapipes._samples.copying import copy_buffers
from datapipes._torch_shim import StorageWeakRef

WHOLE = ...  # in place of a field's key: all of the sample

# Calls are watched until there were the most of them, or the fewest and so many bytes or buffers.
_FEWEST_CALLS, _MOST_CALLS, _MOST_BYTES, _MOST_BUFFERS = 3, 64, 1 << 23, 2048
_LARGEST = 1 << 28  # a larger array is the data itself, and no sample's buffer


@dataclass(frozen=True)
class Verdict:
    """The keys of the fields that are lent or reused. Those that are reused are among the lent."""

    lent: frozenset[Any]
    reused: frozenset[Any]
    calls: int  # how many were watched
    overwritten: str | None = None  # the name of a buffer that was seen to change, and from several threads
    switches: tuple[tuple[dict[str, Any], str, Any], ...] = ()  # the code's flags and transforms, by place

    def holds(self) -> bool:
        """False once the user has switched a transform, which may have been what made the copies."""
        return all(attributes.get(name) is value for attributes, name, value in self.switches)


@dataclass(slots=True)
class _Seen:
    call: int
    key: Any
    buffer: Any
    checksum: int
    length: int = 0
    thread: int = field(default_factory=threading.get_ident)


class Lending:
    """What is known of one function or dataset. Threads may share it; each process learns for itself."""

    def __init__(self) -> None:
        self.verdict: Verdict | None = None
        self.warned = False
        self.singly: bool | None = None  # whether `__getitems__` must be given one index at a time
        self._seen: list[_Seen] = []
        self._calls = self._bytes = self._checked = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Lending, ()

    def decided(self, code: object) -> Verdict | None:
        """Ask before each call of `code`. None means that its outputs must go through `watched`."""
        if self.verdict is None:
            full = self._bytes > _MOST_BYTES or len(self._seen) > _MOST_BUFFERS
            if self._calls < (_FEWEST_CALLS if full else _MOST_CALLS):
                self._calls += 1
            else:
                calls, self._calls, seen, self._seen = self._calls, 0, self._seen, []
                verdict = _judge(seen, calls, code)
                self.verdict = self.verdict or verdict
        return self.verdict

    def watched(self, output: Any, given: list[Any], remember: bool = True) -> Any:
        """A copy of `output`. It keeps what it has of the `given` buffers, which are the input's."""
        if type(output) in IMMUTABLE:
            return output
        made = {id(buffer): buffer for buffer in given}
        spans = [span_of(buffer) for buffer in given if is_array(buffer)]
        arrays = []
        for key, buffer in _keyed_buffers(output):
            if id(buffer) in made:
                continue
            if is_array(buffer):
                if not 0 < buffer.nbytes <= _LARGEST or any(address_of(buffer) in span for span in spans):
                    made[id(buffer)] = buffer
                    continue
                arrays.append(buffer)
                self._bytes += buffer.nbytes
            if remember:
                self._seen.append(_Seen(self._calls, key, buffer, checksum(buffer), _length(buffer)))
        return copy_buffers(output, {**made, **_overlapping_copies(arrays)}, _LARGEST)

    def forget_fresh_records(self) -> None:
        """Let go of the lists and dicts that nobody else has: they may hold open files."""
        start, self._checked = self._checked, len(self._seen)
        for entry in self._seen[start:]:
            if not is_array(entry.buffer) and _references(entry) <= _ALONE:
                entry.buffer = None


def _keyed_buffers(sample: Any) -> Iterable[tuple[Any, Any]]:
    parts = None if type(sample) is list else parts_of(sample)
    if not parts:
        return [(WHOLE, buffer) for buffer in buffers_in(sample)]
    outer = [(WHOLE, sample)] if next(buffers_in(sample), None) is sample else []
    return outer + [(key, buffer) for key, part in list(parts.items()) for buffer in buffers_in(part)]


def _overlapping_copies(arrays: list[Any]) -> dict[int, Any]:
    """By id, copies of those arrays of one sample that share memory, such as `x[:-1]` and `x[1:]`."""
    groups: list[tuple[range, list[Any]]] = []
    dense = {id(array): array for array in arrays if len(span_of(array)) <= array.nbytes}
    for array in sorted(dense.values(), key=lambda array: span_of(array).start):
        span, members = span_of(array), [array]
        if groups and overlap(groups[-1][0], span):
            before, earlier = groups.pop()
            span, members = range(before.start, max(before.stop, span.stop)), [*earlier, array]
        groups.append((span, members))
    copies: dict[int, Any] = {}
    for span, members in (group for group in groups if len(group[1]) > 1):
        block = bytes_at(span).copy()
        for array in members:
            offset = address_of(array) - span.start
            if isinstance(array, torch.Tensor):
                count = len(span_of(array)) // array.itemsize
                flat = torch.frombuffer(block, dtype=array.dtype, count=count, offset=offset)
                copies[id(array)] = flat.as_strided(array.shape, array.stride())
            else:
                copies[id(array)] = np.ndarray(array.shape, array.dtype, block, offset, array.strides)
    return copies


def _length(buffer: Any) -> int:
    return len(buffer) if isinstance(buffer, list | dict | set) else 0


def _references(entry: _Seen) -> int:
    return sys.getrefcount(entry.buffer)


_ALONE = _references(_Seen(0, None, [], 0))  # what the count is when only the entry has the buffer


def _judge(seen: list[_Seen], calls: int, code: object) -> Verdict:
    seen[:] = [entry for entry in seen if entry.buffer is not None]
    changed = [entry for entry in seen if checksum(entry.buffer) != entry.checksum]
    reused = {entry.key for entry in changed}
    # A collection that only grows, such as a vocabulary, is shared on purpose.
    changed = [entry for entry in changed if _length(entry.buffer) == entry.length]
    threads = Counter(place for place, _ in {(place_of(each.buffer), each.thread) for each in changed})
    changed = [entry for entry in changed if threads[place_of(entry.buffer)] > 1]
    overwritten = _name_of(changed[0].buffer, code) if changed else None
    # A buffer that comes again and again may just not have been given other values yet.
    returns = Counter(place[:2] for place in {(each.key, place_of(each.buffer), each.call) for each in seen})
    reused.update(key for (key, _), count in returns.items() if count > calls // 2)
    del changed
    # A generator still has its last output in a variable.
    seen[:] = [entry for entry in seen if entry.call < calls and entry.key not in reused]
    lent = reused | _held_elsewhere(seen, code)
    return Verdict(frozenset(lent), frozenset(reused), calls, overwritten, _switches(code))


def _switches(code: object) -> tuple[tuple[dict[str, Any], str, Any], ...]:
    holders = {id(found.holder): own_attributes(found.holder) for found in reachable(code)}
    return tuple(
        (attributes, name, value)
        for attributes in holders.values()
        for name, value in list(attributes.items())
        if value is None or type(value) is bool or callable(value)
    )


def _weakly(entry: _Seen) -> tuple[Any, StorageWeakRef, range | None]:
    """A tensor's key and storage. Also its span if, as after `from_numpy`, the memory may outlive those."""
    storage = entry.buffer.untyped_storage()
    return entry.key, StorageWeakRef(storage), None if storage.resizable() else span_of(entry.buffer)


def _held_elsewhere(seen: list[_Seen], code: object) -> set[Any]:
    """Let go of the buffers, and return the keys of those whose memory lives on."""
    seen[:] = [replace(entry, buffer=memory_owner(entry.buffer)) for entry in seen]
    storages = [_weakly(entry) for entry in seen if isinstance(entry.buffer, torch.Tensor)]
    fields = [(entry.key, id(entry.buffer)) for entry in seen]
    seen[:] = {id(each.buffer): each for each in seen if not isinstance(each.buffer, torch.Tensor)}.values()
    while len(held := [entry for entry in seen if _references(entry) > _ALONE]) < len(seen):
        seen[:] = held  # those that go may have held others
    alive = {id(entry.buffer) for entry in seen}
    keys = {key for key, owner in fields if owner in alive}
    keys.update(key for key, storage, _ in storages if not storage.expired())
    if unsure := [(key, span) for key, _, span in storages if span and key not in keys]:
        arrays = [found for found in reachable(code) if is_array(found.value)]
        listed = any(found.path.endswith("]") for found in arrays)  # of a long list, only the start is seen
        spans = [span_of(found.value) for found in arrays]
        keys.update(key for key, span in unsure if listed or any(overlap(span, own) for own in spans))
    return keys


def _name_of(buffer: Any, code: object) -> str:
    span = span_of(buffer) if is_array(buffer) else range(0)
    for found in reachable(code):
        if found.value is buffer or (is_array(found.value) and overlap(span, span_of(found.value))):
            return found.path
    return f"one {type(buffer).__name__}"
