"""Turns a photo and a crop into a tensor, with as little decoding and copying as it can."""

from __future__ import annotations

import numpy as np
import torch

from datapipes._formats.jpeg import Pixels
from datapipes._formats.photos import Photo
from datapipes._formats.pillow_images import pillow_module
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
# libjpeg reduces by these for free, but not with the resize's filter. That hardly shows while the resize is
# left this factor, and the result has some tens of pixels.
_REDUCTIONS, _LEFT_TO_RESIZE, _FEWEST = (8, 4, 2), 1.25, 32
# torch resizes a whole side to keep its middle, which for a thin strip could take gigabytes.
_MOST_WASTED = 4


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
    pixels, reduction = photo.pixels(rows.stop, _most_reduction(crop))
    if reduction == 1 and all(span.resized <= _MOST_WASTED * span.size for span in crop):
        resized = _by_torch(pixels, rows, columns)
    else:
        resized = _by_pillow(pixels, reduction, rows, columns)
    channels = resized.transpose((2, 1, 0) if transposed else (2, 0, 1))
    down, across = (-1 if back else 1 for back in (backwards[0], backwards[1] != flip))
    return torch.from_numpy(channels[:, ::down, ::across].copy())


def _most_reduction(crop: Crop) -> int:
    most = min((span.stop - span.start) / (_LEFT_TO_RESIZE * max(span.resized, _FEWEST)) for span in crop)
    return next((reduction for reduction in _REDUCTIONS if reduction <= most), 1)


def _by_torch(pixels: Pixels, rows: Span, columns: Span) -> Pixels:
    """Several times quicker than Pillow, on a contiguous batch with the channels last."""
    part = np.ascontiguousarray(pixels[rows.start : rows.stop, columns.start : columns.stop])
    batch = torch.from_numpy(part.reshape(1, *part.shape).transpose(0, 3, 1, 2))
    size = rows.resized, columns.resized
    resized = torch.nn.functional.interpolate(batch, size, mode="bilinear", antialias=True).numpy()[0]
    return resized.transpose(1, 2, 0)[rows.skipped :, columns.skipped :][: rows.size, : columns.size]


def _by_pillow(pixels: Pixels, reduction: int, rows: Span, columns: Span) -> Pixels:
    """The same filter, for a box whose edges lie between pixels. It computes only what is kept."""
    parts, edges = [], []
    for span in (rows, columns):
        first, step = span.start // reduction, (span.stop - span.start) / span.resized
        parts.append(slice(first, -(-span.stop // reduction)))
        kept = span.start + span.skipped * step, span.start + (span.skipped + span.size) * step
        edges.append([min(edge, span.stop) / reduction - first for edge in kept])
    (top, bottom), (left, right), pillow = *edges, pillow_module()
    image = pillow.fromarray(pixels[parts[0], parts[1]])
    box = left, top, right, bottom
    return np.asarray(image.resize((columns.size, rows.size), pillow.Resampling.BILINEAR, box))
