"""Which part of an image is kept. Only arithmetic on sizes, which are always `(height, width)`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from datapipes._errors.checks import at_least

Size = tuple[int, int]
Range = tuple[float, float]

SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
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


def fitted(image: Size, max_side: int | None, multiple_of: int) -> Size:
    """The nearest size of the same shape that is within `max_side`, with sides that are multiples."""
    most = max(image) + multiple_of if max_side is None else max_side
    steps = (round(side * min(1, most / max(image)) / multiple_of) for side in image)
    height, width = (max(1, min(count, most // multiple_of)) * multiple_of for count in steps)
    return height, width


class Cropping:
    """The checked arguments that decide a crop and a flip, as `ImageDecoder` explains them."""

    def __init__(
        self,
        size: int | Sequence[int] | None,
        crop: str | None,
        flip: bool,
        scale: Sequence[float],
        ratio: Sequence[float],
        resize: int | None,
        max_side: int | None,
        multiple_of: int,
    ) -> None:
        if crop not in (None, "random_resized", "center"):
            raise ValueError(f"crop must be 'random_resized', 'center' or None, got {crop!r}.")
        if flip not in (False, True):
            raise ValueError(f"flip must be True, which mirrors half of the images, or False, got {flip!r}.")
        self.size, self.crop, self.flip = None if size is None else _size(size), crop, bool(flip)
        self.scale, self.ratio = _range("scale", scale), _range("ratio", ratio)
        if self.scale[0] > 1:
            raise ValueError(f"scale is a share of the image's area, such as (0.08, 1), got {scale!r}.")
        if crop != "random_resized" and (self.scale, self.ratio) != (SCALE, RATIO):
            raise ValueError(f"scale and ratio need crop='random_resized', got crop={crop!r}.")
        if crop != "center" and resize is not None:
            raise ValueError(f"resize={resize!r} needs crop='center'. The output's size is size=.")
        if size is None and crop is not None:
            raise ValueError(f"crop={crop!r} needs a size. With size=None the whole image is kept.")
        if size is not None and (max_side, multiple_of) != (None, 1):
            raise ValueError(f"max_side and multiple_of need size=None, got size={size!r}.")
        side = max(self.size or [1])
        self.resize = round(side * 256 / 224) if resize is None else at_least(side, "resize", resize)
        self.multiple_of = at_least(1, "multiple_of", multiple_of)
        self.max_side = None if max_side is None else at_least(self.multiple_of, "max_side", max_side)

    @property
    def draws(self) -> bool:
        return self.flip or self.crop == "random_resized"

    @property
    def moves(self) -> bool:
        """Whether a pixel may end up in another place."""
        return self.flip or (self.size, self.max_side, self.multiple_of) != (None, None, 1)

    def __str__(self) -> str:
        return "" if self.size is None else "{}x{}".format(*self.size)

    def settings(self) -> dict[str, Any]:
        """For a saved state. Those of `size=None` are named only there."""
        names = ["size", "crop", "flip", "scale", "ratio", "resize"]
        return {name: getattr(self, name) for name in names + ["max_side", "multiple_of"] * (not self.size)}

    def choose(self, image: Size, rng: np.random.Generator | None) -> tuple[Crop, bool]:
        """The crop for an image of that size, and whether it is then mirrored."""
        draws = rng.random(CROP_DRAWS + 1).tolist() if rng is not None and self.draws else []
        if self.size is None:
            crop = whole(image, fitted(image, self.max_side, self.multiple_of))
        elif self.crop == "random_resized":
            crop = random_resized(image, self.size, self.scale, self.ratio, draws)
        else:
            crop = center(image, self.size, self.resize) if self.crop else whole(image, self.size)
        return crop, self.flip and draws[-1] < 0.5


def _size(size: Any) -> Size:
    sides = size if isinstance(size, Sequence) else [size, size]
    if len(sides) != 2:
        raise ValueError(f"size must be one number or (height, width), got {size!r}.")
    return at_least(1, "size", sides[0]), at_least(1, "size", sides[1])


def _range(name: str, bounds: Any) -> Range:
    if not (isinstance(bounds, Sequence) and len(bounds) == 2 and 0 < bounds[0] <= bounds[1] < math.inf):
        raise ValueError(f"{name} must be (lowest, highest), both above 0, got {bounds!r}.")
    return float(bounds[0]), float(bounds[1])
