"""The chunks that one process has open, for all its sources together.

Invariants: a reader keeps the `Handle` in a variable while it reads, and a handle closes only when nothing
refers to it. So any thread may drop any handle from the table at any time, and no lock is needed.
"""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from datapipes._random.permutation import Places
from datapipes._sources.indexed.catalog import Catalog
from datapipes._sources.indexed.remote_spans import RemoteSpans, Spans
from datapipes._store.chunk_cache import Pieces, touch
from datapipes._store.read_ahead import Demand, Fetcher, Ranks, Want, bytes_at_a_time
from datapipes._store.reading import close
from datapipes._store.side_by_side import on_threads

# How often the cache hears which chunks are in use, and evicted ones are closed so that their space is free.
_TIDY_SECONDS = 0.1
# A process decodes chunks of so many bytes at a time, or one larger one. Each takes a few times its size.
MOST_DECODED = 64 << 20


class Handle:
    """An open chunk. `entry` is its path in the cache, or None if the data file itself is open."""

    __slots__ = ("entry", "size", "used", "value")

    def __init__(self, value: Any, entry: str | None, size: int = 0) -> None:
        self.value, self.entry, self.size, self.used = value, entry, size, True

    def __del__(self) -> None:
        with suppress(Exception):
            close(self.value)


# By the owner, the chunk and, where threads may not share it, the thread. The oldest comes first.
_handles: dict[tuple[int, int, int], Handle] = {}
_maps: dict[tuple[int, int, int], Handle] = {}  # those that hold no descriptor
_MOST_MAPS = 16_000  # a quarter of those that Linux allows a process
_tidied = 0.0
if hasattr(os, "register_at_fork"):  # many libraries' handles share a file position with their copies
    os.register_at_fork(after_in_child=_handles.clear)
    os.register_at_fork(after_in_child=_maps.clear)


@functools.cache
def _most_open() -> int:
    """A quarter of the descriptors that the process may have."""
    allowed = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 1024
    return min(allowed // 4, 4096) if allowed > 0 else 4096


def _close(key: tuple[int, int, int]) -> None:
    _handles.pop(key, None)
    _maps.pop(key, None)


def _tidy(limit: int) -> None:
    """An evicted chunk that is in use stays open, but such chunks take at most half as much as the cache."""
    global _tidied
    _tidied, evicted = time.monotonic(), 0
    for key, handle in (_handles | _maps).items():
        if handle.entry is not None:
            used, handle.used = handle.used, False
            if not (touch if used else os.path.exists)(handle.entry):
                if not used or evicted > limit // 2:
                    _close(key)
                evicted += handle.size * used


@functools.lru_cache(64)
def _decoders(count: int, process: int) -> threading.Semaphore:
    return threading.Semaphore(count)


def decoded_at_once(pieces: Pieces, largest: int) -> Iterator[Any]:
    """`pieces()`, once there is memory for a chunk of a source whose `largest` has so many bytes."""
    with _decoders(max(1, MOST_DECODED >> largest.bit_length()), os.getpid()):
        yield from pieces()


def close_all(owner: int, only_cached: bool = False, keep_maps: bool = False) -> None:
    for key, handle in (_handles | ({} if keep_maps else _maps)).items():
        if key[0] == owner and not (only_cached and handle.entry is None):
            _close(key)


class Asked(NamedTuple):
    """The items of a probe."""

    chunks: Places  # of each
    spans: Spans | None  # if the source has remote files that are read by range


class OpenChunks(Fetcher):
    """Opens the chunks of one source on demand, for one pass, and says which of them to fetch ahead."""

    partly_read: frozenset[Any] = frozenset()  # the fields that may be streams in this pass

    def __init__(
        self,
        catalog: Catalog,
        entry_of: Callable[[int], tuple[str, Pieces]],
        opener: Callable[[int, str], Any],
        sizes: Places,
        remote: RemoteSpans | None,
        per_thread: bool,
        holds_descriptors: bool,
    ) -> None:
        """`entry_of` gives the name and the contents of a chunk's entry in the cache, and `sizes` about its
        bytes there, or 0 if it needs none. `opener` takes a chunk and a local path."""
        self.catalog, self.cache, self.remote = catalog, catalog.cache, remote
        self._entry_of, self._opener, self._sizes, self._per_thread = entry_of, opener, sizes, per_thread
        self._handles = _handles if holds_descriptors else _maps
        self.has_entries = bool(sizes.any())

    def plan(self, asked: Asked, room: float, ranks: Ranks, probes: float) -> Demand:
        own = Demand(bytes_at_a_time(asked.chunks, self._sizes), int(self._sizes.sum()))
        if self.remote is None or asked.spans is None:
            return own
        other = self.remote.plan(asked.spans, room - own.at_a_time, ranks, probes)
        return Demand(own.at_a_time + other.at_a_time, own.in_all + other.in_all)

    def wants(self, asked: Asked, known: set[Any]) -> Iterator[tuple[float, Want]]:
        count = len(asked.chunks)
        if self.has_entries:
            for chunk, turn in zip(*(each.tolist() for each in np.unique(asked.chunks, return_index=True))):
                if chunk not in known and (size := self._sizes.item(chunk)):
                    known.add(chunk)
                    if self._key(chunk) not in self._handles:
                        name, pieces = self._entry_of(chunk)
                        yield turn / count, Want(name, size, pieces)
        if self.remote is not None and asked.spans is not None:
            yield from ((turn / count, want) for turn, want in self.remote.wants(asked.spans, known))

    def are_all_open(self) -> bool:
        chunks = range(len(self._sizes))
        return len(chunks) <= len(self._handles) and all(self._key(n) in self._handles for n in chunks)

    def _key(self, chunk: int) -> tuple[int, int, int]:
        return id(self.catalog), chunk, threading.get_ident() if self._per_thread else 0

    def __getitem__(self, chunk: int) -> Handle:
        if (handle := self._handles.get(key := self._key(chunk))) is None:
            while len(self._handles) >= (_most_open() if self._handles is _handles else _MOST_MAPS):
                with suppress(RuntimeError, StopIteration):  # another thread has changed the table
                    self._handles.pop(next(iter(self._handles)), None)
            handle = self._handles[key] = self._open(chunk)
        handle.used = True
        return handle

    def _open(self, chunk: int) -> Handle:
        if size := self._sizes.item(chunk):
            return self.cache.open(
                *self._entry_of(chunk), lambda path: Handle(self._opener(chunk, path), path, size)
            )
        file = self.catalog.file_of(chunk)
        try:
            return Handle(self._opener(chunk, file.path), None)
        except Exception:
            file.check()
            raise

    def prepare(self, chunks: Collection[int]) -> None:
        """Call it before reading these chunks: it fetches those that are missing side by side."""
        if self.has_entries and (cached := list(filter(self._sizes.item, chunks))):
            if time.monotonic() - _tidied > _TIDY_SECONDS:
                _tidy(self.cache.limit)
            if len(missing := [chunk for chunk in cached if self._key(chunk) not in self._handles]) > 1:
                entries = dict(map(self._entry_of, missing))
                absent = [entry for entry in entries.items() if not self.cache.has(entry[0])]
                list(on_threads(lambda entry: self.cache.fill(*entry), absent, threads=16))

    def check(self, chunks: Collection[int]) -> None:
        """Call it after reading these chunks: it raises if a local file has changed."""
        for file in set(map(self.catalog.file_of, chunks)):
            if file.storage is None:
                file.check()
