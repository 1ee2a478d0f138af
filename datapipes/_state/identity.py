"""What a state remembers of a source's data: enough to notice a change, and nothing that a move changes.

An identity is a dict with a few of the keys in `_DIFFERENCES`. Two are compared on the keys that both have.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from zlib import crc32

Identity = dict[str, int]

# Asking a network file system for the size of every one of millions of files would take minutes.
_MOST_SIZES = 10_000
_QUERY = re.compile(r"\?[^\0]*")
_DIFFERENCES = {
    "length": "it had {:,} items, and now has {:,}",
    "files": "it had {:,} files, and now has {:,}",
    "names": "it has as many names as before, but other ones or in another order",
    "bytes": "its files had {:,} bytes, and now have {:,}",
    "sizes": "its files have the same names, but other sizes",
    "items": "it has as many items as before, but other ones or in another order",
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


def sizes_identity(paths: Sequence[str]) -> Identity:
    """The sizes of local files, or of some that are evenly spread. Empty if the first path names none."""
    if not paths or not os.path.isfile(paths[0]):
        return {}
    sizes = [_size(path) for path in paths[:: -(-len(paths) // _MOST_SIZES)]]
    total = {"bytes": sum(sizes)} if len(sizes) == len(paths) else {}
    return {**total, "sizes": crc32(repr(sizes).encode())}


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except (OSError, ValueError):  # reading it will say what is wrong
        return 0


def difference(saved: Identity, present: Identity) -> str | None:
    """How the data differs, in words, or None."""
    for key, words in _DIFFERENCES.items():
        if key in saved and key in present and saved[key] != present[key]:
            return words.format(saved[key], present[key])
    return None
