"""What an entry of the disk cache was made from, so that it is never given for other data."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from datapipes._errors.masking import mask, revealed
from datapipes._stages.files.signed_urls import unsigned

EVERYBODY, OWNER = 0o666, 0o600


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
