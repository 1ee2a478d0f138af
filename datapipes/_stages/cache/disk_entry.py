"""One entry of the disk cache, and what it was made from. docs/formats.md describes the layout.

Invariants: only the holder of the lock writes; every file appears whole; and a record that says "begun" is
in place before the first file is, so that a reader never takes a part of an entry for all of it.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import filelock

from datapipes._errors.masking import mask, revealed
from datapipes._stages.files.signed_urls import unsigned
from datapipes._store.atomic import FOLDER, atomic

FORMAT = 1
EVERYBODY, OWNER = 0o666, 0o600


class Entry:
    """What the cache holds for the path that `on_disk_cache`'s `filepath_fn` gave."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._folder, name = os.path.split(path.rstrip(os.sep))
        stem = os.path.join(self._folder, FOLDER, name)
        self._record, self._input, self._lock = f"{stem}.json", f"{stem}.input", f"{stem}.lock"
        self.tag = hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest()[:16]  # of its partial files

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

    def locked(self, timeout: float) -> AbstractContextManager[Any]:
        """The system frees the lock of a process that dies, so none is ever stale."""
        os.makedirs(os.path.dirname(self._lock), exist_ok=True)
        try:
            return filelock.FileLock(self._lock).acquire(timeout=timeout)
        except filelock.Timeout:
            raise TimeoutError(
                f"Another process has been writing the cache entry {self.path!r} for over {timeout} seconds. "
                "Allow more with end_caching(timeout=...) or the CacheTimeout adapter."
            ) from None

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


def _parts(item: Any) -> Iterator[Any]:
    """The plain values in an item."""
    if isinstance(item, Mapping | tuple | list):
        for part in item.values() if isinstance(item, Mapping) else item:
            yield from _parts(part)
    elif isinstance(item, str | os.PathLike):
        yield str(revealed(item))
    elif isinstance(item, bytes | int | float):
        yield item


def _digest(parts: list[Any], spell: Callable[[Any], Any]) -> str:
    spelled = [unsigned(part) if type(part) is str and "://" in part else spell(part) for part in parts]
    return hashlib.sha256(ascii(spelled).encode()).hexdigest()[:32]


class Input:
    """An item that goes into the cached section, with the local files that it names as they are now."""

    def __init__(self, item: Any, entry_path: str) -> None:
        self._parts, entry = list(_parts(item)), os.path.realpath(entry_path)
        self._folder = os.path.dirname(entry)
        real = {
            each: os.path.realpath(each) for each in self._parts if type(each) is str and os.path.isfile(each)
        }
        self._files = {name: path for name, path in real.items() if path != entry}
        # From the cache's folder, so that the data and its cache can move together.
        places = {name: os.path.relpath(path, self._folder) for name, path in self._files.items()}
        self.note: dict[str, Any] = {
            "item": _digest(self._parts, lambda part: part),
            "resolved": _digest(self._parts, lambda part: places.get(part, part)),
            "files": [
                [places[name], (status := os.stat(name)).st_size, status.st_mtime_ns] for name in places
            ],
        }

    def is_another_than(self, note: dict[str, Any]) -> bool:
        """Whether `note` is of another input. Files that are gone may only have moved, and are no other."""
        if note["item"] == self.note["item"] or note["resolved"] == self.note["resolved"]:
            return False
        places = [os.path.join(self._folder, file[0]) for file in note["files"]]
        return not places or any(map(os.path.exists, places))

    def has_changed_since(self, note: dict[str, Any]) -> bool:
        """An archive that was deleted once it was unpacked has not."""
        if note["item"] != self.note["item"] and note["resolved"] != self.note["resolved"]:
            return True
        now, then = ([file[1:] for file in each["files"]] for each in (self.note, note))
        return bool(now) and now != then

    def mode(self) -> int:
        """The most permissions for a copy. Only an address that needs no secret is known to be public."""
        mode = EVERYBODY
        for part in self._parts:
            if isinstance(part, str) and "://" in part:
                public = part.startswith(("http://", "https://", "file://")) and mask(part) == part
                mode &= EVERYBODY if public else OWNER
        for path in self._files.values():
            mode &= os.stat(path).st_mode | OWNER
            for folder in Path(path).parents:
                if not Path(self._folder).is_relative_to(folder):  # or it guards the copy too
                    mode &= (folder.stat().st_mode & 0o011) * 6 | OWNER
        return mode
