"""Images as Pillow reads them, with the pixels as they are stored."""

from __future__ import annotations

import functools
import io
from typing import Any

import numpy as np
import torch

from datapipes._errors.checks import require
from datapipes._formats.jpeg import read_frame
from datapipes._store.errors import too_large

IMAGE_FORMATS = {
    **dict.fromkeys(["jpg", "jpeg"], "JPEG"),
    **dict.fromkeys(["ppm", "pgm", "pbm", "pnm"], "PPM"),
    **dict.fromkeys(["tif", "tiff"], "TIFF"),
    **{extension: extension.upper() for extension in ("png", "webp", "bmp", "gif")},
}
# Files are often misnamed, so the contents choose the format, but never one that starts another program.
OPENED = tuple(dict.fromkeys(IMAGE_FORMATS.values()))
_DEEP_MODES = ("I", "F")
# Above this a JPEG's header is a small part of the work, and Pillow's check for huge images applies.
_THUMBNAIL_PIXELS = 512 * 512
_ORIENTATION, _BITS_PER_SAMPLE = 274, 258  # tags of EXIF and TIFF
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


@functools.cache
def pillow_module() -> Any:
    return require("PIL.Image", "images")


def _loses_bits(image: Any) -> bool:
    """Whether the file has more than 8 bits a value where Pillow keeps 8, as it does for all but grey."""
    if image.mode.startswith(_DEEP_MODES):
        return False
    if image.format == "TIFF":
        return bool(max(image.tag_v2.get(_BITS_PER_SAMPLE, (1,))) > 8)
    if image.format == "PNG":
        return any(tile[3].endswith(";16B") for tile in image.tile)
    return image.format == "PPM" and any(type(tile[3]) is tuple and tile[3][-1] > 255 for tile in image.tile)


def as_stored(image: Any) -> Any:
    """Load the pixels. Pillow applies the orientation of a TIFF and of no other format, so that is undone."""
    orientation = orientation_of(image) if image.format == "TIFF" else 1
    image.load()
    if orientation in _TURNS_BACK:
        pillow = pillow_module()
        image, exif = image.transpose(pillow.Transpose[_TURNS_BACK[orientation]]), pillow.Exif()
        exif[_ORIENTATION] = orientation
        image.info["exif"] = exif.tobytes()  # for `ImageOps.exif_transpose`, as a JPEG has it
    return image


def orientation_of(image: Any) -> int:
    """The EXIF orientation: 1 for upright, and 2 to 8 for the mirrored and turned."""
    orientation = image.getexif().get(_ORIENTATION)
    return int(orientation) if orientation in _TURNS_BACK else 1


def open_header(data: bytes, formats: tuple[str, ...] = OPENED) -> Any:
    """The image, with its pixels not yet loaded."""
    pillow = pillow_module()
    try:
        return pillow.open(io.BytesIO(data), formats=formats)
    except pillow.UnidentifiedImageError:
        found = f"its {len(data):,} bytes start with {data[:12]!r}" if data else "the file is empty"
        raise ValueError(f"Not an image in one of the formats {', '.join(formats)}: {found}.") from None
    except pillow.DecompressionBombError as error:
        raise ValueError(f"{error} If that size is right, raise PIL.Image.MAX_IMAGE_PIXELS.") from None


def _thumbnail(data: bytes, max_size: int) -> Any:
    """A small, ordinary JPEG without its metadata, or None for any other file."""
    frame = read_frame(data)
    if frame is None or frame.width * frame.height > min(_THUMBNAIL_PIXELS, max_size // 4):
        return None
    try:
        size = frame.width, frame.height
        return pillow_module().frombytes(frame.mode, size, data, "jpeg", frame.mode, "")
    except (OSError, ValueError):
        return None


def _open_image(data: bytes, mode: str | None, max_size: int) -> Any:
    pillow, image = pillow_module(), open_header(data)
    deep = (mode or image.mode).startswith(_DEEP_MODES)
    if image.width * image.height * (4 if deep else pillow.getmodebands(mode or image.mode)) > max_size:
        raise too_large(f"This image of {image.width:,} by {image.height:,} pixels", max_size)
    if (mode is None or deep) and _loses_bits(image):
        raise ValueError(
            f"This {image.format} image has several channels of more than 8 bits, which Pillow cuts to 8. "
            "Pass mode='RGB' to accept that, or give decoders= one that keeps all 16, such as OpenCV's."
        )
    return as_stored(image)


def read_image(form: str, mode: str | None, max_size: int, data: bytes) -> Any:
    """The image as a "tensor", "array" or "pil", in a Pillow `mode`, or in its own for None."""
    image = None if form == "pil" else _thumbnail(data, max_size)
    if image is None:
        image = _open_image(data, mode, max_size)
    if mode is not None and image.mode != mode:
        if image.mode.startswith(_DEEP_MODES) and not mode.startswith(_DEEP_MODES):
            raise ValueError(
                f"Turning this image of mode {image.mode} into {mode} would clip its values to 255. "
                "Use decode(mode=None) to keep them."
            )
        image = image.convert(mode)
    if form == "pil":
        return image
    if image.mode == "RGB":  # the usual case, without the slow array interface
        array: Any = np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, 3)
    else:
        array = np.asarray(image)
        # Pillow stores True as 255, and some TIFF files are big-endian. torch takes neither.
        native = array.dtype.newbyteorder("=")
        array = array.view(np.uint8) > 0 if array.dtype == bool else array.astype(native, copy=False)
    if form == "array":
        return array.copy()
    return torch.from_numpy((array[None] if array.ndim == 2 else array.transpose(2, 0, 1)).copy())
