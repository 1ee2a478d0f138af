"""The chunks that one process has open, for all its sources together.

Invariants: a reader keeps the `Handle` in a variable while it reads, and a handle closes only when nothing
refers to it. So any thread may drop any handle from the table at any time, and no lock is needed.
"""

from __future__ import annotations

import functools
import os
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from datapipes._sources.indexed.catalog import Catalog
from datapipes._store.chunk_cache import Pieces, touch
from datapipes._store.reading import close
from datapipes._store.side_by_side import on_threads

# How often the cache hears which chunks are in use, and evicted ones are closed so that their space is free.
_TIDY_SECONDS = 0.1


class Handle:
    """An open chunk. `entry` is its path in the cache, or None if the data file itself is open."""

    __slots__ = ("entry", "used", "value")

    def __init__(self, value: Any, entry: str | None) -> None:
        self.value, self.entry, self.used = value, entry, True

    def __del__(self) -> None:
        with suppress(Exception):
            close(self.value)


# By the owner, the chunk and, where threads may not share it, the thread. The oldest comes first.
_handles: dict[tuple[int, int, int], Handle] = {}
_tidied = 0.0
if hasattr(os, "register_at_fork"):  # many libraries' handles share a file position with their copies
    os.register_at_fork(after_in_child=_handles.clear)


@functools.cache
def _most_open() -> int:
    """A quarter of the descriptors that the process may have."""
    allowed = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 1024
    return min(allowed // 4, 4096) if allowed > 0 else 4096


def _tidy() -> None:
    global _tidied
    _tidied = time.monotonic()
    for key, handle in _handles.copy().items():
        if handle.entry is not None:
            if handle.used:
                handle.used = False
                touch(handle.entry)
            elif not os.path.exists(handle.entry):
                _handles.pop(key, None)


def close_all(owner: int, only_cached: bool = False) -> None:
    for key, handle in _handles.copy().items():
        if key[0] == owner and not (only_cached and handle.entry is None):
            _handles.pop(key, None)


@dataclass(frozen=True, slots=True)
class OpenChunks:
    """Opens the chunks of one source on demand."""

    catalog: Catalog
    # The name and the contents of a chunk's entry in the cache. None reads the data file where it is.
    entry_of: Callable[[int], tuple[str, Pieces] | None]
    opener: Callable[[int, str], Any]  # from a chunk and a local path
    in_place: list[bool]  # for each chunk
    per_thread: bool

    def _key(self, chunk: int) -> tuple[int, int, int]:
        return id(self.catalog), chunk, threading.get_ident() if self.per_thread else 0

    def __getitem__(self, chunk: int) -> Handle:
        if (handle := _handles.get(key := self._key(chunk))) is None:
            while len(_handles) >= _most_open():
                with suppress(RuntimeError, StopIteration):  # another thread has changed the table
                    _handles.pop(next(iter(_handles)), None)
            handle = _handles[key] = self._open(chunk)
        handle.used = True
        return handle

    def _open(self, chunk: int) -> Handle:
        if (entry := self.entry_of(chunk)) is not None:
            return self.catalog.cache.open(*entry, lambda path: Handle(self.opener(chunk, path), path))
        file = self.catalog.file_of(chunk)
        try:
            return Handle(self.opener(chunk, file.path), None)
        except Exception:
            file.check()
            raise

    def prepare(self, chunks: Collection[int]) -> None:
        """Call it before reading these chunks: it fetches those that are missing side by side."""
        in_place = self.in_place
        if cached := [chunk for chunk in chunks if not in_place[chunk]]:
            if time.monotonic() - _tidied > _TIDY_SECONDS:
                _tidy()
            if len(missing := [chunk for chunk in cached if self._key(chunk) not in _handles]) > 1:
                entries = dict(filter(None, map(self.entry_of, missing)))
                absent = [entry for entry in entries.items() if not self.catalog.cache.has(entry[0])]
                list(on_threads(lambda entry: self.catalog.cache.fill(*entry), absent))

    def check(self, chunks: Collection[int]) -> None:
        """Call it after reading these chunks: it raises if a local file has changed."""
        for file in set(map(self.catalog.file_of, chunks)):
            if file.storage is None:
                file.check()
