"""Which part of an image is kept. Only arithmetic on sizes, which are always `(height, width)`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

Size = tuple[int, int]
Range = tuple[float, float]

_TRIES = 10
# A random crop takes this many uniform draws, whichever of its tries fits. Golden tests pin their meaning.
CROP_DRAWS = 2 + 2 * _TRIES


class Span(NamedTuple):
    """On one axis, the pixels from `start` to `stop` are resized to `resized`, and `size` are kept."""

    start: int
    stop: int
    resized: int
    skipped: int  # of the resized pixels, before those that are kept
    size: int

    def mirrored(self, length: int) -> Span:
        """The same part of an axis of `length` pixels that runs the other way."""
        skipped = self.resized - self.skipped - self.size
        return Span(length - self.stop, length - self.start, self.resized, skipped, self.size)


Crop = tuple[Span, Span]


def _box(top: int, left: int, height: int, width: int, size: Size) -> Crop:
    return Span(top, top + height, size[0], 0, size[0]), Span(left, left + width, size[1], 0, size[1])


def whole(image: Size, size: Size) -> Crop:
    return _box(0, 0, *image, size)


def random_resized(image: Size, size: Size, scale: Range, ratio: Range, draws: Sequence[float]) -> Crop:
    """A box whose share of the area is uniform in `scale`, and whose shape is log-uniform in `ratio`.

    If none of ten fits, it is the largest central box whose shape is allowed. That is torchvision's rule.
    """
    height, width = image
    for for_area, for_shape in zip(draws[2:CROP_DRAWS:2], draws[3:CROP_DRAWS:2]):
        area = height * width * (scale[0] + for_area * (scale[1] - scale[0]))
        shape = ratio[0] * (ratio[1] / ratio[0]) ** for_shape
        high, wide = round(math.sqrt(area / shape)), round(math.sqrt(area * shape))
        if 0 < high <= height and 0 < wide <= width:
            return _box(
                int(draws[0] * (height - high + 1)), int(draws[1] * (width - wide + 1)), high, wide, size
            )
    high = max(1, min(height, round(width / ratio[0])))
    wide = max(1, min(width, round(height * ratio[1])))
    return _box((height - high) // 2, (width - wide) // 2, high, wide, size)


def center(image: Size, size: Size, resize: int) -> Crop:
    """The middle, once the shorter side has been brought to `resize`. It rounds as torchvision does."""
    resized = [side * resize // min(image) for side in image]
    rows, columns = (
        Span(0, side, to, round((to - kept) / 2), kept) for side, to, kept in zip(image, resized, size)
    )
    return rows, columns
