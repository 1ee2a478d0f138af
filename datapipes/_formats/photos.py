"""An image file of any common format as 8-bit RGB. Its size is known before its pixels are decoded."""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np

from datapipes._formats.jpeg import Pixels, damaged, decode_top, read_frame
from datapipes._formats.pillow_images import OPENED, as_stored, open_header, orientation_of, pillow_module

# What Pillow's readers raise on a damaged file.
_DAMAGE = (OSError, SyntaxError, EOFError, struct.error)


class Photo:
    """`height` and `width` are as stored. `orientation` is EXIF's if `oriented`, and otherwise 1."""

    def __init__(self, data: bytes, max_pixels: int, oriented: bool) -> None:
        self._data, self._frame, self._max_pixels = data, read_frame(data), max_pixels
        self._whole: Pixels | None = None
        if self._frame is None:
            self._whole, orientation = self._by_pillow(oriented)
            self.height, self.width = self._whole.shape[:2]
        else:
            self.height, self.width = self._frame.height, self._frame.width
            self._check_size(self._frame)
            orientation = orientation_of(open_header(data)) if oriented else 1
        self.orientation = orientation

    def pixels(self, rows: int, most_reduction: int) -> tuple[Pixels, int]:
        """At least the first `rows` rows, and the factor by which the decoder has reduced them."""
        if self._frame is not None:
            top = decode_top(self._data, self._frame, rows, most_reduction)
            if top is not None:
                return top, most_reduction
        return self._by_pillow(False)[0] if self._whole is None else self._whole, 1

    def _check_size(self, image: Any) -> None:
        if image.width * image.height > self._max_pixels:
            raise ValueError(
                f"This image of {image.width:,} by {image.height:,} pixels is over the limit of "
                f"{self._max_pixels:,}. If that size is right, raise max_pixels=."
            )

    def _by_pillow(self, oriented: bool) -> tuple[Pixels, int]:
        try:
            self._check_size(image := open_header(self._data, _formats()))
            kind, image = image.format, as_stored(image)
        except _DAMAGE as error:
            raise damaged(error) from None
        return _rgb(image, kind), orientation_of(image) if oriented else 1


@functools.cache
def _formats() -> tuple[str, ...]:
    """Only newer versions of Pillow read AVIF."""
    return (*OPENED, "AVIF") if ".avif" in pillow_module().registered_extensions() else OPENED


def _rgb(image: Any, kind: str) -> Pixels:
    """Pillow keeps the upper 8 of 16 bits in colour, but would clip grey to 255."""
    if image.mode.startswith("I;16") or (image.mode == "I" and kind != "TIFF"):
        return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, axis=2)
    if image.mode in ("I", "F"):
        raise ValueError(
            "This image holds signed, 32-bit or floating-point values, which have no fixed range. Read it "
            "with decode(mode=None) or a map() of your own, and scale it there."
        )
    image.info.pop("transparency", None)  # dropped like any alpha, and without Pillow's warning
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
