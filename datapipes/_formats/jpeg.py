"""JPEG files: their header, decoding no more of them than a crop needs, and finding missing data.

`Image.open` takes apart every table and comment in Python, which for a thumbnail takes longer than decoding
it. The decoder trusts the header that is read here, so the walk accepts nothing that libjpeg could read in
another way.
"""

from __future__ import annotations

import itertools
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from datapipes._errors.checks import require
from datapipes._formats.media_types import damaged

Pixels = NDArray[np.uint8]  # rows, columns, and red, green and blue

_START, _END = b"\xff\xd8", b"\xff\xd9"
_PROGRESSIVE, _SCAN, _RESTART_INTERVAL, _METADATA = 0xC2, 0xDA, 0xDD, 0xE1
_FRAMES = frozenset({0xC0, 0xC1, _PROGRESSIVE})
_ARITHMETIC_FRAMES = frozenset({0xC9, 0xCA, 0xCB, 0xCD, 0xCE, 0xCF})
_PASSED = frozenset({0xC4, 0xDB, _RESTART_INTERVAL, 0xFE, *range(0xE0, 0xF0)})  # tables, comments, metadata
_RESTARTS = range(0xD0, 0xD8)
_MODES = {1: "L", 3: "RGB"}
_MARKER, _RESTART = re.compile(rb"\xff[^\x00\x01\xd8\xff]"), re.compile(rb"\xff[\xd0-\xd7]")
_METADATA_KINDS = {b"Exif\0\0": "exif", b"http://ns.adobe.com/xap/1.0/\0": "xmp"}  # by Pillow's names
_FILLER = bytes(number * 37 % 251 for number in range(64))


class Frame(NamedTuple):
    """The header of an ordinary JPEG: 8 bits, and grey or three colours."""

    offset: int
    height: int
    width: int
    mode: str
    one_scan: bool  # each row is complete before the next begins
    scan: int  # where the coded pixels begin
    restart_interval: int
    metadata: dict[str, bytes]


def read_frame(data: bytes) -> Frame | None:
    """None for another format, and for anything unusual or damaged."""
    if not data.startswith(_START):
        return None
    at, last, frame, interval = 2, len(data) - 10, 0, 0
    metadata: dict[str, bytes] = {}
    while at <= last and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == _SCAN and frame:
            height, width = data[frame + 5] << 8 | data[frame + 6], data[frame + 7] << 8 | data[frame + 8]
            mode = _MODES.get(channels := data[frame + 9])
            if mode is None or data[frame + 4] != 8 or not height or not width:
                return None
            one_scan = data[frame + 1] != _PROGRESSIVE and data[at + 4] == channels
            return Frame(frame, height, width, mode, one_scan, end, interval, metadata)
        if marker in _FRAMES and not frame:
            frame = at
        elif marker not in _PASSED or end < at + 4:
            return None
        elif marker == _RESTART_INTERVAL:
            interval = data[at + 4] << 8 | data[at + 5]
        elif marker == _METADATA:
            for start, kind in _METADATA_KINDS.items():
                if data.startswith(start, at + 4):
                    metadata.setdefault(kind, data[at + 4 + len(start) : end])
        at = end
    return None


def decode_top(data: bytes, frame: Frame, rows: int, reduction: int) -> Pixels | None:
    """At least the first `rows` rows, at 1/`reduction` of their size. None if Pillow had better try.

    Most of the time goes to undoing the Huffman code, which cannot skip ahead, but can stop early. libjpeg
    stops there if the header says that the image ends there.
    """
    simplejpeg = require("simplejpeg", "images")
    try:  # A warning about the header would end the decoding below before it has given any pixel.
        simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    if data.rfind(_END, frame.scan) < 0:
        raise damaged("it has no end marker")
    # Colours are interpolated between rows, so the last one needs the next.
    rows = min(frame.height, rows + 2 * reduction) if frame.one_scan else frame.height
    height, width = -(-rows // reduction), -(-frame.width // reduction)
    pixels = np.empty((height, width, 3), np.uint8)
    scaled = {"min_height": height, "min_width": width} if reduction > 1 else {}
    try:
        simplejpeg.decode_jpeg(_shortened(data, frame, rows), buffer=pixels, **scaled)
    except ValueError as error:
        # libjpeg goes on after a warning, and only the first is raised, at the end. The rows that it did not
        # read are "extraneous bytes" before the end marker. Any earlier warning may hide a worse one.
        if "extraneous bytes before marker 0xd9" in str(error):
            return pixels
        if str(error).startswith(("Corrupt JPEG data", "Premature end")) and "extraneous" not in str(error):
            raise damaged(error) from None
        return None
    return pixels


def _shortened(data: bytes, frame: Frame, rows: int) -> bytes | bytearray:
    """A file of the first `rows` rows, which ends at the first restart marker after them."""
    if rows == frame.height:
        return data
    shortened = bytearray(data)
    shortened[frame.offset + 5 : frame.offset + 7] = rows.to_bytes(2, "big")
    if frame.restart_interval:
        # The interval counts blocks of 8 by 8 values of the coarsest channel.
        samplings = data[frame.offset + 11 : frame.offset + 19 : 3] if frame.mode == "RGB" else b"\x11"
        wide, high = 8 * max(each >> 4 for each in samplings), 8 * max(each & 15 for each in samplings)
        passed = (-(-rows // high) * -(-frame.width // wide) - 1) // frame.restart_interval
        if marker := next(itertools.islice(_RESTART.finditer(data, frame.scan), passed, None), None):
            shortened[marker.start() :] = _END
    return shortened


def with_filler(data: bytes) -> bytes:
    """The file with more coded data wherever some ends.

    Where data is missing, libjpeg makes up pixels, and Pillow does not say so. Only such pixels depend on
    what follows the data, so a sound file is one that this does not change.
    """
    parts: list[bytes] = []
    copied, at, restarts = 0, 2, None  # `restarts` counts within a scan
    while found := _MARKER.search(data, at):
        start, at = found.span()
        marker = data[start + 1]
        if marker in _ARITHMETIC_FRAMES:  # this code may leave out its last zeros
            return data
        if restarts is not None:
            parts += data[copied:start], _FILLER
            copied = start
            if marker in _RESTARTS:
                if marker != _RESTARTS[restarts % 8]:
                    raise damaged("a restart marker is missing")
                restarts += 1
                continue
            parts += bytes([0xFF, _RESTARTS[restarts % 8]]), _FILLER
        if found[0] == _END:
            break
        restarts = 0 if marker == _SCAN else None
        at += 0 if marker in _RESTARTS else int.from_bytes(data[at : at + 2], "big")
    return b"".join([*parts, data[copied:]])
