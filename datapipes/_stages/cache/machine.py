"""Looking into the machine's cache, and emptying it."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import NamedTuple

from datapipes._stages.cache.item_file import PART, description_of
from datapipes._store.chunk_cache import ChunkCache

_PARTS = (PART, "chunks", "indexes")
_ENTRY = re.compile(r"\.?[0-9a-f]{32}")  # the folder may be one in which the user has files too


class CacheEntry(NamedTuple):
    """One file in the machine's cache."""

    kind: str  #: "items" of `cache()`, "chunks" that sources have fetched or unpacked, or "indexes".
    path: str
    size: int  #: In bytes.
    last_used: float  #: In seconds, as `time.time()` gives them.
    description: str  #: For items, the stages that made them.


class CacheContents(NamedTuple):
    """What `list_cache` found."""

    folder: str
    limit: int  #: The most bytes of items and chunks.
    entries: list[CacheEntry]


def list_cache() -> CacheContents:
    """The files in this machine's cache, the largest first. `DATAPIPES_CACHE_DIR` names its folder.

    >>> {entry.kind for entry in list_cache().entries} <= {"items", "chunks", "indexes"}
    True
    """
    cache, entries = ChunkCache(), []
    for kind in _PARTS:
        with suppress(FileNotFoundError), os.scandir(os.path.join(cache.folder, kind)) as files:
            for file in files:
                if _ENTRY.match(file.name):
                    with suppress(FileNotFoundError):
                        status, about = file.stat(), description_of(file.path) if kind == PART else ""
                        entries.append(CacheEntry(kind, file.path, status.st_size, status.st_mtime, about))
    return CacheContents(cache.folder, cache.limit, sorted(entries, key=lambda entry: -entry.size))


def clear_cache() -> list[CacheEntry]:
    """Remove the files that `list_cache` gives, and return them. Running jobs make again what they need.

    The space of a file that a job is reading comes free when its epoch ends.
    """
    entries = list_cache().entries
    for entry in entries:
        with suppress(FileNotFoundError):
            os.unlink(entry.path)
    return entries
