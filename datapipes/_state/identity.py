"""What a state remembers of a source's data: enough to notice a change, and nothing that a move changes.

An identity is a dict with a few of the keys in `_DIFFERENCES`, and one key for each file or column whose
contents were sampled. Two are compared on the keys that both have, so a later release may add keys.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from zlib import crc32

Identity = dict[str, int]
Range = tuple[int, int, int]  # a file's number, and the start and stop of some of its bytes

FILE, COLUMN = "file ", "column "  # keys start so, and go on with a name
_SAMPLED_FILES, _SAMPLED_BYTES = 16, 4096
# Asking a network file system for the size of every one of millions of files would take minutes.
_MOST_SIZES = 10_000
_SUMS = ("bytes", "bytes by place", "bytes by square")
_QUERY = re.compile(r"\?[^\0]*")
_DIFFERENCES = {
    "length": "it had {:,} items, and now has {:,}",
    "files": "it had {:,} files, and now has {:,}",
    "names": "it has as many names as before, but other ones or in another order",
    "bytes": "its files had {:,} bytes, and now have {:,}",
    "sizes": "its files have the same names, but other sizes",
    "items": "it has as many items as before, but other ones or in another order",
    "values": "it has as many items as before, but other ones or in another order",
}


def names_digest(paths: Sequence[str]) -> int:
    """A checksum of paths or URLs, without the folder that they share and without any signature."""
    text = "\0".join(["", *paths])
    prefix = os.path.commonprefix(paths)  # noqa: RUF071 (commonpath spoils URLs)
    folder = prefix[: max(prefix.rfind("/"), prefix.rfind("\\")) + 1].partition("?")[0]
    text = text.replace("\0" + folder, "\0")
    if folder.startswith(("http://", "https://")):
        text = _QUERY.sub("", text)
    return crc32(text.replace("\\", "/").encode(errors="replace"))


def spread(length: int, most: int) -> list[int]:
    """At most so many places, from the first to the last."""
    count = min(length, most)
    return [(length - 1) * step // max(count - 1, 1) for step in range(count)]


class _OfFiles(Identity):
    """Knows its files, so that a message can name the one that has changed."""

    names: Sequence[str] = ()
    sizes: Sequence[int] = ()

    def resized(self, saved: Identity) -> str | None:
        """If one file has another size, the sums of the sizes by place and by its square tell which."""
        if not all(key in saved and key in self for key in _SUMS):
            return None
        grown, by_place, by_square = (self[key] - saved[key] for key in _SUMS)
        place = by_place // grown if grown else -1
        if not 0 <= place < len(self.names) or (by_place, by_square) != (grown * place, grown * place**2):
            return None
        size = self.sizes[place]
        return f"the file {_shown(self.names[place])!r} had {size - grown:,} bytes, and now has {size:,}"


def files_identity(
    names: Sequence[str], sizes: Sequence[int], read: Callable[[list[Range]], Iterable[bytes]] | None
) -> Identity:
    """The sizes of files and, if `read` gives the bytes of ranges, the middles of a few of them."""
    identity = _OfFiles(
        {key: sum(int(size) * n**power for n, size in enumerate(sizes)) for power, key in enumerate(_SUMS)}
    )
    identity.names, identity.sizes = names, sizes
    if read is not None:
        starts = {n: max(0, int(sizes[n]) - _SAMPLED_BYTES) // 2 for n in spread(len(names), _SAMPLED_FILES)}
        ranges = [(n, at, min(at + _SAMPLED_BYTES, int(sizes[n]))) for n, at in starts.items() if sizes[n]]
        for (number, _, _), data in zip(ranges, read(ranges)):
            key = FILE + _shown(names[number])
            identity[key] = crc32(data, identity.get(key, 0))
    return identity


def _shown(name: str) -> str:
    return name.partition("?")[0].replace("\\", "/").rpartition("/")[2]


def sizes_identity(paths: Sequence[str]) -> Identity:
    """Of local files, or of some that are evenly spread. Empty if the first path names none."""
    if not paths or not os.path.isfile(paths[0]):
        return {}
    asked = paths[:: -(-len(paths) // _MOST_SIZES)]
    sizes = list(map(_size, asked))
    identity = files_identity(asked, sizes, lambda ranges: [_bytes(asked[n], *at) for n, *at in ranges])
    if len(asked) < len(paths):
        del identity["bytes"]
    identity["sizes"] = crc32(repr(sizes).encode())
    return identity


def _bytes(path: str, start: int, stop: int) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(stop - start)
    except OSError:  # reading it will say what is wrong
        return b""


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except (OSError, ValueError):  # reading it will say what is wrong
        return 0


def _changed(saved: Identity, present: Identity) -> list[str]:
    return [key for key, value in present.items() if saved.get(key, value) != value]


def changed_file(saved: Identity, present: Identity) -> str | None:
    """Which of the same files has changed, in words, if that can be told."""
    changed = _changed(saved, present)
    if "files" in changed or "names" in changed:
        return None
    if isinstance(present, _OfFiles) and (words := present.resized(saved)):
        return words
    files = [key.removeprefix(FILE) for key in changed if key.startswith(FILE)]
    return f"the file {files[0]!r} has other contents" if files else None


def difference(saved: Identity, present: Identity) -> str | None:
    """How the data differs, in words, or None."""
    if (file := changed_file(saved, present)) is not None:
        return file
    changed = _changed(saved, present)
    for key, words in _DIFFERENCES.items():
        if key in changed:
            return words.format(saved[key], present[key])
    if columns := [key for key in changed if key.startswith(COLUMN)]:
        return (
            f"{columns[0].removeprefix(COLUMN)} has other values or another order (if that does not decide "
            "which sample is at which index, give the dataset a state_settings() method)"
        )
    return None
