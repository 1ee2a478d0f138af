"""Turns a picture and a crop into a tensor, with as little decoding and copying as it can."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.nn.functional import interpolate

from datapipes._formats.jpeg import Pixels
from datapipes._formats.photos import ORIENTATIONS, Photo, upright
from datapipes._formats.pillow_images import pillow_module
from datapipes._stages.images.crops import Crop, Size, Span

# libjpeg reduces by these for free, but not with the resize's filter. While the resize is left this factor,
# and the result has some tens of pixels, even a page of small print stays within 3 grey levels.
_REDUCTIONS, _LEFT_TO_RESIZE, _FEWEST = (8, 4, 2), 3, 32
# torch resizes a whole side to keep its middle, which for a thin strip could take gigabytes.
_MOST_WASTED = 4


class Decoded:
    """Like a `Photo`, for pixels with the channels last, in any layout. They are only read."""

    def __init__(self, pixels: Pixels, orientation: int = 1) -> None:
        self._pixels, self.orientation = pixels, orientation
        self.height, self.width = pixels.shape[:2]

    def pixels(self, rows: int, most_reduction: int) -> tuple[Pixels, int]:
        return self._pixels, 1


Picture = Photo | Decoded


def upright_size(picture: Any) -> Size:
    transposed = ORIENTATIONS[picture.orientation][0]
    return (picture.width, picture.height) if transposed else (picture.height, picture.width)


def _stored_crop(picture: Picture, crop: Crop) -> Crop:
    """The part of the stored pixels that a crop of the upright image keeps."""
    if picture.orientation == 1:
        return crop
    transposed, *backwards = ORIENTATIONS[picture.orientation]
    rows, columns = (
        span.mirrored(length) if back else span
        for span, length, back in zip(crop, upright_size(picture), backwards)
    )
    return (columns, rows) if transposed else (rows, columns)


def cropped(picture: Picture, crop: Crop, flip: bool) -> Pixels:
    """A view with the channels last. `crop` is of the upright image, which is turned last, when small."""
    rows, columns = _stored_crop(picture, crop)
    pixels, reduction = picture.pixels(rows.stop, _most_reduction(crop))
    wasteful = rows.resized > _MOST_WASTED * rows.size or columns.resized > _MOST_WASTED * columns.size
    if reduction > 1 or wasteful or columns.resized == 1:  # torch fails on a result of one column
        resized = _by_pillow(pixels, reduction, rows, columns)
    else:
        resized = _by_torch(pixels, rows, columns)
    resized = resized if picture.orientation == 1 else upright(resized, picture.orientation)
    return resized[:, ::-1] if flip else resized


def _most_reduction(crop: Crop) -> int:
    rows, columns = crop
    down = (rows.stop - rows.start) // max(rows.resized, _FEWEST)
    most = min(down, (columns.stop - columns.start) // max(columns.resized, _FEWEST)) // _LEFT_TO_RESIZE
    return 1 if most < 2 else next(reduction for reduction in _REDUCTIONS if reduction <= most)


def _by_torch(pixels: Pixels, rows: Span, columns: Span) -> Pixels:
    """Several times quicker than Pillow, on a dense batch, and quickest if that has the channels last."""
    part, size = pixels[rows.start : rows.stop, columns.start : columns.stop], (rows.resized, columns.resized)
    if part.shape[:2] != size:
        if part.strides[2] == 1:  # torch warns of memory that it could not write to
            batch = np.require(part, requirements=["C", "W"]).reshape(1, *part.shape).transpose(0, 3, 1, 2)
        else:
            batch = part.transpose(2, 0, 1)[None].copy()
        resized = interpolate(torch.from_numpy(batch), size, mode="bilinear", antialias=True)
        part = resized.numpy()[0].transpose(1, 2, 0)
    return part[rows.skipped : rows.skipped + rows.size, columns.skipped : columns.skipped + columns.size]


def _by_pillow(pixels: Pixels, reduction: int, rows: Span, columns: Span) -> Pixels:
    """The same filter, for a box whose edges lie between pixels. It computes only what is kept."""
    parts, edges = [], []
    for span in (rows, columns):
        first, step = span.start // reduction, (span.stop - span.start) / span.resized
        parts.append(slice(first, -(-span.stop // reduction)))
        kept = span.start + span.skipped * step, span.start + (span.skipped + span.size) * step
        edges.append([min(edge, span.stop) / reduction - first for edge in kept])
    (top, bottom), (left, right), pillow = *edges, pillow_module()
    part, size, box = pixels[parts[0], parts[1]], (columns.size, rows.size), (left, top, right, bottom)
    images = [part] if part.shape[2] == 3 else part.transpose(2, 0, 1)  # it would take a fourth for alpha
    return np.dstack(
        [pillow.fromarray(each).resize(size, pillow.Resampling.BILINEAR, box) for each in images]
    )
