"""A short cut for small, ordinary JPEG files.

`Image.open` takes apart every table and comment in Python, which for a thumbnail takes longer than decoding
it. Pillow's decoder needs only the size and the mode. It trusts that size, so the walk to the frame header
accepts nothing that libjpeg could read in another way.
"""

from __future__ import annotations

from typing import Any

_FRAMES = frozenset({0xC0, 0xC1, 0xC2})  # baseline, extended and progressive
_PASSED = frozenset({0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)})  # tables, comments and metadata
_MODES = {1: "L", 3: "RGB"}
# Above this the header is a small part of the work, and Pillow's check for huge images applies.
_MOST_PIXELS = 512 * 512


def quick_jpeg(pillow: Any, data: bytes) -> Any:
    """The image without its metadata, or None for anything unusual or damaged."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, last = 2, len(data) - 10
    while at <= last and data[at] == 0xFF:
        marker, length = data[at + 1], data[at + 2] << 8 | data[at + 3]
        if marker in _FRAMES:
            height, width = data[at + 5] << 8 | data[at + 6], data[at + 7] << 8 | data[at + 8]
            mode = _MODES.get(data[at + 9])
            if mode is None or data[at + 4] != 8 or not 0 < width * height <= _MOST_PIXELS:
                return None
            try:
                return pillow.frombytes(mode, (width, height), data, "jpeg", mode, "")
            except (OSError, ValueError):
                return None
        if marker not in _PASSED or length < 2:
            return None
        at += 2 + length
    return None
