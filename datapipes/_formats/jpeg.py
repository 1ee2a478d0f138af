"""JPEG files: their frame header, and decoding no more of them than a crop needs.

`Image.open` takes apart every table and comment in Python, which for a thumbnail takes longer than decoding
it. The decoders need only the frame header. They trust it, so the walk to it accepts nothing that libjpeg
could read in another way.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datapipes._errors.checks import require

Pixels = NDArray[np.uint8]  # rows, columns, and red, green and blue

_START, _END = b"\xff\xd8", b"\xff\xd9"
_PROGRESSIVE = 0xC2
_FRAMES = frozenset({0xC0, 0xC1, _PROGRESSIVE})
_PASSED = frozenset({0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)})  # tables, comments and metadata
_MODES = {1: "L", 3: "RGB"}


class Frame(NamedTuple):
    """The header of an ordinary JPEG: 8 bits, and grey or three colours."""

    offset: int
    height: int
    width: int
    mode: str
    progressive: bool


def read_frame(data: bytes) -> Frame | None:
    """None for another format, and for anything unusual or damaged."""
    if not data.startswith(_START):
        return None
    at, last = 2, len(data) - 10
    while at <= last and data[at] == 0xFF:
        marker, length = data[at + 1], data[at + 2] << 8 | data[at + 3]
        if marker in _FRAMES:
            height, width = data[at + 5] << 8 | data[at + 6], data[at + 7] << 8 | data[at + 8]
            mode = _MODES.get(data[at + 9])
            if mode is None or data[at + 4] != 8 or not height or not width:
                return None
            return Frame(at, height, width, mode, marker == _PROGRESSIVE)
        if marker not in _PASSED or length < 2:
            return None
        at += 2 + length
    return None


@functools.cache
def simplejpeg_module() -> Any:
    return require("simplejpeg", "images")


def decode_top(data: bytes, frame: Frame, rows: int, reduction: int) -> Pixels | None:
    """At least the first `rows` rows, at 1/`reduction` of their size. None if Pillow had better try.

    Most of the time goes to undoing the Huffman code, which cannot skip ahead, but can stop early. libjpeg
    stops there if the header says that the image ends there.
    """
    simplejpeg = simplejpeg_module()
    try:  # A warning about the header would end the decoding below before it has given any pixel.
        simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    if data.rfind(_END, frame.offset) < 0:
        raise damaged("it has no end marker")
    # Colours are interpolated between rows, so the last one needs the next.
    rows = frame.height if frame.progressive else min(frame.height, rows + 2 * reduction)
    shortened = bytearray(data)
    shortened[frame.offset + 5 : frame.offset + 7] = rows.to_bytes(2, "big")
    height, width = -(-rows // reduction), -(-frame.width // reduction)
    pixels = np.empty((height, width, 3), np.uint8)
    scaled = {"min_height": height, "min_width": width} if reduction > 1 else {}
    try:
        simplejpeg.decode_jpeg(shortened, buffer=pixels, **scaled)
    except ValueError as error:
        # libjpeg goes on after a warning, and the first one is raised at the end. The rows that it did not
        # read are "extraneous bytes". Where data is missing or corrupt it makes up pixels.
        if "extraneous bytes" in str(error):
            return pixels
        if str(error).startswith(("Corrupt JPEG data", "Premature end")):
            raise damaged(error) from None
        return None
    return pixels


def damaged(reason: object) -> OSError:
    return OSError(
        f"This image is truncated or damaged: {str(reason).rstrip('.')}. Replace it, or skip such files "
        "with on_error='skip'."
    )
