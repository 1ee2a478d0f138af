"""Reading and writing images with Pillow, without its silent changes to the values."""

from __future__ import annotations

import functools
import io
import struct
from typing import Any

import numpy as np
import torch

from datapipes._errors.checks import require
from datapipes._formats.jpeg import Pixels, with_filler
from datapipes._formats.media_types import IMAGE_FORMATS, damaged

# What Pillow's readers raise on a damaged file.
_DAMAGE = (OSError, SyntaxError, EOFError, struct.error)
_ORIENTATION, _BITS_PER_SAMPLE, _PHOTOMETRIC = 274, 258, 262  # tags of EXIF and TIFF
# For each orientation, what takes an upright image back to the stored one.
_TURNS_BACK = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}
# Pillow would store a deep image in any other format too, clipped to 8 bits or cut to 16.
_FORMATS_OF_DEEP_MODES = {"I;16": ("PNG", "TIFF", "PPM"), "I": ("TIFF",), "F": ("TIFF", "PPM")}


@functools.cache
def pillow_module() -> Any:
    return require("PIL.Image", "images")


@functools.cache
def _formats() -> tuple[str, ...]:
    """Files are often misnamed, so the contents choose the format, but never one that starts a program."""
    avif = ["AVIF"] if ".avif" in pillow_module().registered_extensions() else []
    return *dict.fromkeys(IMAGE_FORMATS.values()), *avif


def is_deep(mode: str) -> bool:
    """Whether a Pillow mode has more than 8 bits a value."""
    return mode.startswith(("I", "F"))


def open_header(data: bytes) -> Any:
    """The image, with its pixels not yet loaded."""
    pillow = pillow_module()
    try:
        return pillow.open(io.BytesIO(data), formats=_formats())
    except pillow.UnidentifiedImageError:
        found = f"its {len(data):,} bytes start with {data[:12]!r}" if data else "the file is empty"
        raise ValueError(f"Not an image in one of the formats {', '.join(_formats())}: {found}.") from None
    except pillow.DecompressionBombError as error:
        raise ValueError(f"{error} If that size is right, raise PIL.Image.MAX_IMAGE_PIXELS.") from None
    except _DAMAGE as error:
        raise damaged(error) from None


def loses_bits(header: Any) -> bool:
    """Whether the file has more than 8 bits a value where Pillow keeps 8, as it does for all but grey."""
    if is_deep(header.mode):
        return False
    if header.format == "TIFF":
        return bool(max(header.tag_v2.get(_BITS_PER_SAMPLE, (1,))) > 8)
    if header.format == "PNG":
        return any(tile[3].endswith(";16B") for tile in header.tile)
    return header.format == "PPM" and any(type(t[3]) is tuple and t[3][-1] > 255 for t in header.tile)


def as_stored(header: Any, data: bytes) -> Any:
    """Load the pixels. Pillow applies the orientation of a TIFF and of no other format, so that is undone."""
    orientation = orientation_of(header) if header.format == "TIFF" else 1
    filled = open_header(with_filler(data)) if header.format in ("JPEG", "MPO") else None
    try:
        header.load()
        if filled is not None and filled.tobytes() != header.tobytes():
            raise EOFError("a part of its data is missing")
    except _DAMAGE as error:
        raise damaged(error) from None
    if orientation == 1:
        return header
    pillow = pillow_module()
    image, exif = header.transpose(pillow.Transpose[_TURNS_BACK[orientation]]), pillow.Exif()
    exif[_ORIENTATION] = orientation
    image.info["exif"] = exif.tobytes()  # for `ImageOps.exif_transpose`, as a JPEG has it
    return image


def orientation_of(image: Any) -> int:
    """The EXIF orientation: 1 for upright, 2 to 8 for the mirrored and turned, and 1 if it is unreadable."""
    try:
        orientation = image.getexif().get(_ORIENTATION)
    except (*_DAMAGE, ValueError):
        return 1
    return int(orientation) if orientation in _TURNS_BACK else 1


def orientation_in(metadata: dict[str, bytes]) -> int:
    """The orientation that a JPEG's "exif" and "xmp" blocks state."""
    holder = pillow_module().Image()
    holder.info = metadata
    return orientation_of(holder)


def turned_upright(image: Any, orientation: int) -> Any:
    """A turned image loses the blocks that state its orientation, so that nothing turns it again."""
    if orientation == 1:
        return image
    inverse = {6: 8, 8: 6}.get(orientation, orientation)
    image = image.transpose(pillow_module().Transpose[_TURNS_BACK[inverse]])
    for block in ("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"):
        image.info.pop(block, None)
    return image


def rgb_of(image: Any, header: Any) -> Pixels:
    """Deep values are scaled from the range that the file states. Pillow would clip grey to 255."""
    if not is_deep(image.mode):
        image.info.pop("transparency", None)  # dropped like any alpha, and without Pillow's warning
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))
    tags = header.tag_v2 if header.format == "TIFF" else {}
    if image.mode == "F" or (image.mode == "I" and tags):
        raise ValueError(
            "This image holds signed, 32-bit or floating-point values, which have no fixed range. Read it "
            "with decode(mode=None) or a map() of your own, and scale it there."
        )
    grey = (np.asarray(image) >> (tags.get(_BITS_PER_SAMPLE, (16,))[0] - 8)).astype(np.uint8)
    white_is_zero = tags.get(_PHOTOMETRIC) == 0
    return np.repeat((~grey if white_is_zero else grey)[..., None], 3, axis=2)


def array_of(image: Any) -> Any:
    """Pillow stores True as 255, and some TIFF files are big-endian. torch takes neither."""
    array = np.asarray(image)
    return array.view(np.uint8) > 0 if array.dtype == bool else array.astype(array.dtype.newbyteorder("="))


def write_image(value: Any, kind: str) -> bytes:
    """A tensor with the channels first, an array with the channels last, or a Pillow image as a file."""
    pillow, image = pillow_module(), value
    if isinstance(image, torch.Tensor):
        image = (image.permute(1, 2, 0) if image.ndim == 3 else image).numpy(force=True)
    if isinstance(image, np.ndarray):
        if image.dtype not in (np.uint8, np.uint16, bool):
            raise TypeError(f"An image must hold uint8 values, not {image.dtype}. Convert it, or use '.npy'.")
        image = pillow.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
    if not isinstance(image, pillow.Image):
        raise TypeError(f"Expected an image or its bytes, got {value!r:.100}.")
    if is_deep(mode := image.mode[:4]):
        low, high = image.getextrema() if mode == "I" else (0, 0)
        mode = "I;16" if mode == "I" and 0 <= low <= high < 2**16 else mode
        if kind not in (holding := _FORMATS_OF_DEEP_MODES[mode]):
            raise ValueError(
                f"{kind} cannot hold the values of this image of mode {image.mode}. Store it as "
                f"'.{holding[0].lower()}' or '.npy'."
            )
    image.save(file := io.BytesIO(), kind, **({"quality": 95} if kind in ("JPEG", "WEBP") else {}))
    return file.getvalue()
