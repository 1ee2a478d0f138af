"""Finds or builds the index of each file, and joins them into one that all processes of a machine map.

A file's index is looked for in the machine's cache, then beside the file; otherwise the file is scanned.
"""

from __future__ import annotations

import logging
import mmap
import secrets
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from datapipes._errors.errors import warn
from datapipes._formats.index_file import Arrays, index_pieces, map_index, parse_index
from datapipes._sources.indexed.catalog import bounds_name, bounds_of
from datapipes._store.atomic import atomic
from datapipes._store.cache_entry import FOLDER
from datapipes._store.chunk_cache import CANNOT_WRITE, FOLDER_VARIABLE, ChunkCache, entry_name, touch
from datapipes._store.data_file import DataFile, sibling_path
from datapipes._store.progress import Report, progress_bar
from datapipes._store.side_by_side import on_threads
from datapipes._threads.watchdog import paused

# A smaller local file is scanned about as quickly as an index of its own is found and checked.
_KEPT_FROM = 1 << 20
_log = logging.getLogger("datapipes")


@dataclass(frozen=True)
class Indexer:
    """Indexes files for one format and one choice of its settings."""

    name: str | None  # of those two, in the names of index files. With None, nothing is ever stored
    scan: Callable[[DataFile, Report], Arrays]
    cache: ChunkCache
    cached: bool = True  # whether the machine's cache keeps what is scanned
    threads: bool = True  # whether `scan` may run on several at once

    def joined(self, files: list[DataFile]) -> Arrays:
        if self.name is None or not self.cached:
            return self._join(files, None)
        try:
            return self._mapped(files)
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
        for file, arrays in zip(files, self._each(files, keep=False), strict=True):
            pieces = index_pieces(file.versions, arrays)
            if file.storage is None:
                _write(self._beside(file), pieces)
            else:
                file.storage.write(self._beside(file), b"".join(pieces))

    def _mapped(self, files: list[DataFile]) -> Arrays:
        name = entry_name(self.name, [file.path for file in files])
        path, stamp = self.cache.index_path(name), entry_name([file.key for file in files])
        if (arrays := _cached(path, stamp)) is not None:
            return arrays
        # Whoever builds it is timed. Those who wait for it may have to for longer than their time-out.
        with paused(), self.cache.locked(name), paused(False):
            if (arrays := _cached(path, stamp)) is not None:
                return arrays
            self.cache.remove_unused_indexes()
            _write(path, index_pieces(stamp, arrays := self._join(files, self.cache.index_path(""))))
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

    def _each(self, files: list[DataFile], keep: bool) -> Iterator[Arrays]:
        """The index of each file. With `keep`, a run that is killed or a list that grows loses no scan."""
        slow = self.threads and any(file.is_remote or file.size >= _KEPT_FROM for file in files)
        with progress_bar("Indexing", sum(file.size for file in files)) as report_of:

            def index(file: DataFile) -> Arrays:
                report = report_of(file.size)
                kept = keep and (file.is_remote or file.size >= _KEPT_FROM)
                arrays = self._kept(file, report) if kept else self._found_or_scanned(file, report)
                report(1)
                return arrays

            yield from on_threads(index, files, slow)

    def _kept(self, file: DataFile, report: Report) -> Arrays:
        path, stamp = self.cache.index_path(entry_name(self.name, file.path)), entry_name(file.key)
        if (arrays := _cached(path, stamp)) is None:
            _write(path, index_pieces(stamp, arrays := self._found_or_scanned(file, report)))
        return arrays

    def _found_or_scanned(self, file: DataFile, report: Report) -> Arrays:
        if not file.size and file.partner is None:
            return {}
        if self.name is not None and (data := self._read_beside(file)) is not None:
            stored = parse_index(data)
            if stored is not None and file.has_versions(stored.stamp):
                return stored.arrays
            _log.warning("The index beside %s is stale or damaged. build_index() renews it.", file.name)
        with file.unchanged():
            return self.scan(file, report)

    def _beside(self, file: DataFile) -> str:
        return sibling_path(file.path, f"{FOLDER}/{{name}}.{self.name}.index")

    def _read_beside(self, file: DataFile) -> bytes | None:
        path = self._beside(file)
        try:
            with open(path, "rb") if file.storage is None else file.storage.stream(path) as stream:
                return stream.read()
        except OSError:  # servers have many ways to say that there is none
            return None


def _cached(path: str, stamp: str) -> Arrays | None:
    stored = map_index(path)
    if stored is None or stored.stamp != stamp:
        return None
    touch(path)
    return stored.arrays


def _write(path: str, pieces: Iterator[Any]) -> None:
    with atomic(path, secrets.token_hex(16)) as file:
        file.writelines(pieces)
