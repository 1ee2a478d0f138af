"""Finds or builds the index of each file, and joins them into one that all processes of a machine map.

A file's index is looked for in the machine's cache, then beside the file; otherwise the file is scanned.
"""

from __future__ import annotations

import logging
import mmap
import os
import tempfile
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from datapipes._errors.errors import warn
from datapipes._formats.index_file import Arrays, index_pieces, map_index, parse_index
from datapipes._sources.indexed.catalog import bounds_name, bounds_of
from datapipes._store.atomic import FOLDER, atomic
from datapipes._store.chunk_cache import (
    CANNOT_WRITE,
    FOLDER_VARIABLE,
    ChunkCache,
    entry_name,
    touch,
    write_private,
)
from datapipes._store.data_file import DataFile, sibling_path
from datapipes._store.outages import is_outage
from datapipes._store.progress import Report, progress_bar
from datapipes._store.side_by_side import on_threads
from datapipes._threads.watchdog import paused

# A smaller local file is scanned about as quickly as an index of its own is found and checked.
_KEPT_FROM = 1 << 20
# Fetching so many bytes to index them is worth a warning.
_WARNED_FROM = 32 << 20
UNSCANNED = "unscanned"
_log = logging.getLogger("datapipes")


@dataclass(frozen=True)
class Indexer:
    """Indexes files for one format and one choice of its settings."""

    name: str | None  # of those two, in the names of index files. With None, nothing is ever stored
    scan: Callable[[DataFile, Report], Arrays]
    cache: ChunkCache
    cached: bool = True  # whether the machine's cache keeps what is scanned
    threads: bool = True  # whether `scan` may run on several at once
    scans_whole: bool = False  # whether it reads all of a file
    # What may stand in for the scan of a remote file until that is fetched. It has the array `UNSCANNED`.
    count: Callable[[DataFile], Arrays | None] = lambda file: None
    # For a format whose scan has changed: whether an earlier release's index would now come out otherwise.
    is_outdated: Callable[[Arrays], bool] | None = None

    def joined(self, files: list[DataFile]) -> Arrays:
        if self.name is None or not self.cached:
            return self._join(files, None)
        try:
            return self.cache.despite_deletion(lambda: self._mapped(files))
        except OSError as error:
            if error.errno not in CANNOT_WRITE:
                raise
            arrays = self._join(files, None)
            warn(
                f"Cannot store an index in {self.cache.folder} ({error.strerror}), so each run builds it "
                f"again, in memory. Make room there, or set {FOLDER_VARIABLE} to another folder."
            )
            return arrays

    def store_beside(self, files: list[DataFile]) -> None:
        for file, arrays in zip(files, self._each(files, keep=False, to_store=True), strict=True):
            pieces = index_pieces(file.versions, arrays)
            if file.storage is None:
                with atomic(self._beside(file)) as stored:
                    stored.writelines(pieces)
            else:
                file.storage.write(self._beside(file), b"".join(pieces))
        with suppress(OSError):  # it may have only counts
            os.unlink(self.cache.index_path(entry_name(self.name, [file.path for file in files])))

    def _stamp(self, keys: Any) -> str:
        return entry_name(keys) if self.is_outdated is None else entry_name(keys, "revised")

    def _mapped(self, files: list[DataFile]) -> Arrays:
        name = entry_name(self.name, [file.path for file in files])
        path, stamp = self.cache.index_path(name), self._stamp([file.key for file in files])
        if (arrays := _cached(path, stamp)) is not None:
            return arrays
        with self.cache.locked(name, waits=False) as is_first:
            pass
        if not is_first:  # another rank is at it, so this one scans from the other end
            with paused():
                deque(self._each([file for file in reversed(files) if self._is_kept(file)], keep=True), 0)
        # Whoever builds it is timed. Those who wait for it may have to for longer than their time-out.
        with paused(), self.cache.locked(name), paused(False):
            if (arrays := _cached(path, stamp)) is not None:
                return arrays
            self.cache.remove_unused_indexes()
            arrays = self._join(files, self.cache.index_path(""))
            write_private(path, lambda: index_pieces(stamp, arrays))
            return _cached(path, stamp) or arrays

    def _join(self, files: list[DataFile], folder: str | None) -> Arrays:
        """With a `folder` the arrays grow in nameless files there, since they may outgrow the memory."""
        with ExitStack() as stack:
            spools: dict[str, IO[bytes]] = defaultdict(
                lambda: stack.enter_context(tempfile.TemporaryFile(dir=folder))
            )
            parts: dict[str, list[Any]] = defaultdict(list)
            lengths: dict[str, Any] = defaultdict(lambda: np.zeros(len(files), np.int64))
            dtypes = {}
            for number, arrays in enumerate(self._each(files, keep=folder is not None)):
                for name, array in arrays.items():
                    lengths[name][number], dtypes[name] = len(array), array.dtype
                    if folder is None:
                        parts[name].append(array)
                    elif len(array):
                        spools[name].write(np.ascontiguousarray(array).data)
            joined = {name: np.concatenate(each) for name, each in parts.items()}
            for name, spool in spools.items():
                spool.flush()
                mapped = mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ)
                joined[name] = np.frombuffer(mapped, dtypes[name])
        return joined | {bounds_name(name): bounds_of(each) for name, each in lengths.items()}

    def _each(self, files: list[DataFile], keep: bool, to_store: bool = False) -> Iterator[Arrays]:
        """The index of each file. With `keep`, a run that is killed or a list that grows loses no scan."""
        remote = sum(file.size for file in files if file.is_remote)
        slow = self.threads and (remote > 0 or any(file.size >= _KEPT_FROM for file in files))
        unwarned = threading.Semaphore(not to_store and self.scans_whole and remote >= _WARNED_FROM)
        with progress_bar("Indexing", sum(file.size for file in files)) as report_of:

            def made(file: DataFile, report: Report) -> Arrays:
                if (stored := self._stored(file)) is not None:
                    return stored
                if file.is_remote and not to_store and (counted := self.count(file)) is not None:
                    return counted
                if file.is_remote and unwarned.acquire(blocking=False):
                    warn(
                        f"{file.name} has no stored index, so each machine fetches up to "
                        f"{remote / 1e6:,.0f} MB before its first batch. Store the indexes once, with "
                        "`dataloader2 index PATH` or the source's build_index()."
                    )
                with file.unchanged():
                    return self.scan(file, report)

            def index(file: DataFile) -> Arrays:
                report = report_of(file.size)
                kept = keep and self._is_kept(file)
                arrays = self._kept(file, lambda: made(file, report)) if kept else made(file, report)
                report(1)
                return arrays

            yield from on_threads(index, files, slow, 32 if remote else 8)

    def _is_kept(self, file: DataFile) -> bool:
        return file.size >= _KEPT_FROM or (file.is_remote and self.scans_whole)

    def _kept(self, file: DataFile, make: Callable[[], Arrays]) -> Arrays:
        name, stamp = entry_name(self.name, file.path), self._stamp(file.key)
        with self.cache.locked(name):
            if (arrays := _cached(path := self.cache.index_path(name), stamp)) is not None:
                return arrays
            made = make()
            if UNSCANNED not in made:
                write_private(path, lambda: index_pieces(stamp, made))
            return made

    def _stored(self, file: DataFile) -> Arrays | None:
        if not file.size and file.partner is None:
            return {}
        if self.name is not None and (data := self._read_beside(file)) is not None:
            stored = parse_index(data)
            fits = stored is not None and file.has_versions(stored.stamp)
            if stored is not None and fits and not (self.is_outdated and self.is_outdated(stored.arrays)):
                return stored.arrays
            _log.warning("The index beside %s is stale or damaged. build_index() renews it.", file.name)
        return None

    def _beside(self, file: DataFile) -> str:
        return sibling_path(file.path, f"{FOLDER}/{{name}}.{self.name}.index")

    def _read_beside(self, file: DataFile) -> bytes | None:
        path = self._beside(file)
        try:
            with open(path, "rb") if file.storage is None else file.storage.open(path) as stream:
                return stream.read()
        except OSError as error:  # servers have many ways to say that there is none
            if is_outage(error):
                raise
            return None


def _cached(path: str, stamp: str) -> Arrays | None:
    stored = map_index(path)
    if stored is None or stored.stamp != stamp:
        return None
    touch(path)
    return stored.arrays
