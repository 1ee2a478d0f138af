"""Turns a photo and a crop into a tensor, with as little decoding and copying as it can."""

from __future__ import annotations

import numpy as np
import torch

from datapipes._formats.jpeg import Pixels
from datapipes._formats.photos import Photo
from datapipes._stages.images.crops import Crop, Size, Span

# For each EXIF orientation: whether the upright image's rows are the stored columns, and whether its rows
# and its columns run backwards.
_ORIENTATIONS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
# libjpeg reduces by these for free. Its filter is not the resize's, and a box's edges move to whole reduced
# pixels. Neither shows while the resize is left a factor of 2, and the box enough pixels.
_REDUCTIONS, _LEFT_TO_RESIZE, _FEWEST_PIXELS = (8, 4, 2), 2, 128


def upright_size(photo: Photo) -> Size:
    transposed = _ORIENTATIONS[photo.orientation][0]
    return (photo.width, photo.height) if transposed else (photo.height, photo.width)


def cropped(photo: Photo, crop: Crop, flip: bool) -> torch.Tensor:
    """`crop` is of the upright image. The pixels are turned last, when they are fewest."""
    transposed, *backwards = _ORIENTATIONS[photo.orientation]
    spans = [
        span.mirrored(length) if back else span
        for span, length, back in zip(crop, upright_size(photo), backwards)
    ]
    rows, columns = reversed(spans) if transposed else spans
    channels = _resized(*photo.pixels(rows.stop, _most_reduction(crop)), rows, columns)
    if transposed:
        channels = channels.swapaxes(1, 2)
    return torch.from_numpy(
        channels[:, :: -1 if backwards[0] else 1, :: -1 if backwards[1] != flip else 1].copy()
    )


def _most_reduction(crop: Crop) -> int:
    most = min(
        (span.stop - span.start) / max(_LEFT_TO_RESIZE * span.resized, _FEWEST_PIXELS) for span in crop
    )
    return next((reduction for reduction in _REDUCTIONS if reduction <= most), 1)


def _resized(pixels: Pixels, reduction: int, rows: Span, columns: Span) -> Pixels:
    """A view with the channels first. torch's kernel is quickest on a contiguous batch with them last."""
    box = [slice(round(span.start / reduction), round(span.stop / reduction)) for span in (rows, columns)]
    part = np.ascontiguousarray(pixels[box[0], box[1]])
    batch = torch.from_numpy(part.reshape(1, *part.shape).transpose(0, 3, 1, 2))
    resized = torch.nn.functional.interpolate(
        batch, (rows.resized, columns.resized), mode="bilinear", antialias=True
    )
    kept = [slice(span.skipped, span.skipped + span.size) for span in (rows, columns)]
    return resized.numpy()[0, :, kept[0], kept[1]]
