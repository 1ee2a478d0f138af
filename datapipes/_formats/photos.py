"""The one route from an image file to its pixels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from datapipes._formats import pillow_images
from datapipes._formats.jpeg import Pixels, decode_top, read_frame
from datapipes._formats.pillow_images import is_deep, open_header, pillow_module
from datapipes._store.errors import too_large

MAX_PIXELS = 178_956_970  # Pillow's own limit
# For each EXIF orientation: whether the upright image's rows are the stored columns, and whether its rows
# and its columns run backwards.
ORIENTATIONS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


class Photo:
    """An image file. `check` gets its header, which has `width`, `height` and `mode`, before any decoding.

    `height` and `width` are as stored. `orientation` is EXIF's if `oriented`, and otherwise 1.
    """

    def __init__(self, data: bytes, check: Callable[[Any], None], oriented: bool) -> None:
        self._data, self._frame = data, read_frame(data)
        self._header: Any = None
        self._stored: Any = None
        if self._frame is None:
            check(self.header)
            self.width, self.height = self._by_pillow().size
            self.orientation = pillow_images.orientation_of(self._stored) if oriented else 1
        else:
            check(self._frame)
            self.height, self.width, metadata = self._frame.height, self._frame.width, self._frame.metadata
            self.orientation = pillow_images.orientation_in(metadata) if oriented and metadata else 1

    @property
    def header(self) -> Any:
        if self._header is None:
            self._header = open_header(self._data)
        return self._header

    def pixels(self, rows: int, most_reduction: int) -> tuple[Pixels, int]:
        """At least the first `rows` rows as 8-bit RGB, and the factor by which the decoder reduced them."""
        if (top := self._by_libjpeg(rows, most_reduction)) is not None:
            return top, most_reduction
        return pillow_images.rgb_of(self._by_pillow(), self.header), 1

    def image(self) -> Any:
        """As a Pillow image in the file's own mode."""
        if (pixels := self._by_libjpeg(self.height, 1)) is None:
            image = self._by_pillow()
        else:
            image = pillow_module().fromarray(pixels if self.header.mode == "RGB" else pixels[..., 0])
            image.info, image.format = self.header.info, self.header.format
        return pillow_images.turned_upright(image, self.orientation)

    def _by_libjpeg(self, rows: int, reduction: int) -> Pixels | None:
        return None if self._frame is None else decode_top(self._data, self._frame, rows, reduction)

    def _by_pillow(self) -> Any:
        if self._stored is None:
            self._stored = pillow_images.as_stored(self.header, self._data)
        return self._stored


def upright(pixels: Any, orientation: int) -> Any:
    """A view of an array whose first two axes are the stored rows and columns."""
    transposed, down, across = ORIENTATIONS[orientation]
    return (pixels.swapaxes(0, 1) if transposed else pixels)[:: -1 if down else 1, :: -1 if across else 1]


def check_pixels(max_pixels: int, header: Any) -> None:
    if header.width * header.height > max_pixels:
        raise ValueError(
            f"This image of {header.width:,} by {header.height:,} pixels is over the limit of "
            f"{max_pixels:,}. If that size is right, raise max_pixels=."
        )


def read_image(form: str, mode: str | None, max_size: int, oriented: bool, data: bytes) -> Any:
    """The image as a "tensor", "array" or "pil", in a Pillow `mode`, or in its own for None."""
    pillow = pillow_module()

    def check(header: Any) -> None:
        deep, pixels = is_deep(mode or header.mode), header.width * header.height
        if pixels > (pillow.MAX_IMAGE_PIXELS or pixels):
            open_header(data)  # Pillow's own limit holds for every format
        if pixels * (4 if deep else pillow.getmodebands(mode or header.mode)) > max_size:
            raise too_large(f"This image of {header.width:,} by {header.height:,} pixels", max_size)
        if is_deep(header.mode) and not deep:
            raise ValueError(
                f"Turning this image of mode {header.mode} into {mode} would lose all but 8 bits of its "
                "values. Use decode(mode=None) to keep them."
            )
        if (mode is None or deep) and isinstance(header, pillow.Image) and pillow_images.loses_bits(header):
            raise ValueError(
                f"This {header.format} image has several channels of more than 8 bits, which Pillow cuts to "
                "8. Pass mode='RGB' to accept that, or give decoders= one that keeps all 16, like OpenCV's."
            )

    photo = Photo(data, check, oriented)
    if mode == "RGB" and form != "pil":
        array = upright(photo.pixels(photo.height, 1)[0], photo.orientation)
    else:
        image = photo.image()
        image = image if mode in (None, image.mode) else image.convert(mode)
        if form == "pil":
            return image
        array = pillow_images.array_of(image)
    if form == "array":
        return array.copy()
    return torch.from_numpy((array[None] if array.ndim == 2 else array.transpose(2, 0, 1)).copy())
