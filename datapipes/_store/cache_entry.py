"""One entry of the disk cache. Users keep these files, so docs/formats.md describes the layout.

Invariants: only the holder of the lock writes; every file appears whole; and a record that says "begun" is
in place before the first file is, so that a reader never takes a part of an entry for all of it.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import filelock

from datapipes._store.atomic import FOLDER as FOLDER
from datapipes._store.atomic import atomic

FORMAT = 1


class Entry:
    """What the cache holds for the path that `on_disk_cache`'s `filepath_fn` gave."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._folder, name = os.path.split(path.rstrip(os.sep))
        self._record = os.path.join(self._folder, FOLDER, name + ".json")
        self._input = os.path.join(self._folder, FOLDER, name + ".input")
        self._lock = os.path.join(self._folder, FOLDER, name + ".lock")

    @property
    def tag(self) -> str:
        """Names this entry's partial files."""
        return hashlib.sha256(os.fsencode(os.path.abspath(self.path))).hexdigest()[:16]

    def files(self) -> list[str] | None:
        """The paths of a complete entry, or None. It takes no lock, so a full cache may be read-only."""
        # Look at the file first: a writer that makes it has written its record by then.
        single = os.path.isfile(self.path)
        try:
            with open(self._record, "rb") as file:
                record = json.load(file)
        except FileNotFoundError:
            # torchdata's list may be incomplete, but it shows that the entry has more than one file.
            return [self.path] if single and not os.path.exists(self.path + ".torchdata_list") else None
        except ValueError:
            return None
        if not isinstance(record, dict):
            return None
        if record.get("format") != FORMAT:
            raise ValueError(
                f"{self._record!r} has the cache format {record.get('format')!r}, and this version reads "
                f"{FORMAT}. Upgrade dataloader2, or use another cache folder."
            )
        names = record.get("files")
        if not names or not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            return None
        paths = [os.path.join(self._folder, name) for name in names]
        return paths if all(map(os.path.isfile, paths)) else None

    def made_from(self) -> dict[str, Any] | None:
        """The note on the entry's input. One that was copied in, or is from an earlier release, has none."""
        with suppress(OSError, ValueError), open(self._input, "rb") as file:
            note = json.load(file)
            if isinstance(note, dict) and note.keys() >= {"item", "resolved", "files"}:
                return note
        return None

    def note_input(self, note: dict[str, Any], tag: str | None = None) -> None:
        with atomic(self._input, tag) as file:
            file.write(json.dumps(note).encode() + b"\n")

    def is_new(self) -> bool:
        """Whether no writer has begun this entry before."""
        return not any(map(os.path.exists, (self._record, self._input, self.path + ".torchdata_list")))

    def forget(self, written: Iterable[str]) -> None:
        """Make an entry that was begun new again. A file at its own path would pass for all of it."""
        for path in (*{self.path} & {*written}, self._input, self._record):
            with suppress(OSError):
                os.unlink(path)

    @contextmanager
    def locked(self, timeout: float) -> Iterator[None]:
        """The system frees the lock of a process that dies, so none is ever stale."""
        os.makedirs(os.path.dirname(self._lock), exist_ok=True)
        lock = filelock.FileLock(self._lock)
        try:
            lock.acquire(timeout=timeout)
        except filelock.Timeout:
            raise TimeoutError(
                f"Another process has been writing the cache entry {self.path!r} for over {timeout} seconds. "
                "Allow more with end_caching(timeout=...) or the CacheTimeout adapter."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def begin(self) -> None:
        self._write(None)

    def finish(self, paths: list[str]) -> list[str]:
        """Mark the entry complete, and return the paths as `files` will spell them."""
        if paths == [self.path] and not os.path.exists(self.path + ".torchdata_list"):
            os.unlink(self._record)
            return paths
        folder = os.path.join(os.path.abspath(self._folder), "")
        names = [os.path.abspath(path).removeprefix(folder) for path in paths]
        self._write(names)
        return [os.path.join(self._folder, name) for name in names]

    def _write(self, names: Any) -> None:
        with atomic(self._record, self.tag) as file:
            file.write(json.dumps({"format": FORMAT, "files": names}).encode() + b"\n")
