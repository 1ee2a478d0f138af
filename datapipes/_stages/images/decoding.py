"""`decode_image`: from a file to a cropped and resized tensor in one step."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from datapipes._core.context import ReadContext
from datapipes._core.item_stage import ItemStage
from datapipes._core.seeded import Seeded
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._errors.errors import add_note
from datapipes._formats.jpeg import simplejpeg_module
from datapipes._formats.limits import MAX_CONTENTS
from datapipes._formats.photos import Photo
from datapipes._formats.pillow_images import pillow_module
from datapipes._stages.images import crops
from datapipes._stages.images.columns import changed
from datapipes._stages.images.resizing import cropped, upright_size
from datapipes._store.reading import closing
from datapipes._store.whole import read_whole

_CROPS = (None, "random_resized", "center")


SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
MAX_PIXELS = 178_956_970


class ImageDecoder(Seeded, ItemStage[Any]):
    """Turn a path, bytes or a stream into a uint8 RGB tensor of `size`, with the channels first.

    The contents decide the format: JPEG, PNG, WebP, AVIF, GIF, BMP, PPM or TIFF. Resizing is bilinear and
    antialiased. The draws are like those of `random_map`, so they repeat on threads and at any world size.

    Args:
        size: the side of a square, or `(height, width)`.
        crop: "random_resized" as torchvision's `RandomResizedCrop`, with its `scale` and `ratio`; "center",
            once the shorter side is brought to `resize`; or None, which resizes the whole image.
        flip: mirror half of the images, left to right.
        input_col: the index or key of the image, in samples that hold more. The tensor takes its place. Of
            a list of keys, each sample must have one, and the tensor goes under the first.
        resize: by default 256/224 of `size`.
        apply_exif_orientation: turn each image upright first. By default it is taken as it is stored.
        max_pixels: a larger image is refused before it is decoded. The default is Pillow's limit.
        on_error: as for `map`.

    >>> red = b"P6 1 1 255\\n" + bytes([255, 0, 0])
    >>> [(image.shape, label) for image, label in ImageDecoder([(red, 7)], 32, input_col=0)]
    [(torch.Size([3, 32, 32]), 7)]
    """

    _stage_name = "decode_image"

    def __init__(
        self,
        datapipe: Any,
        size: int | Sequence[int],
        crop: Literal["random_resized", "center"] | None = None,
        flip: bool = False,
        input_col: Any = None,
        *,
        scale: Sequence[float] = SCALE,
        ratio: Sequence[float] = RATIO,
        resize: int | None = None,
        apply_exif_orientation: bool = False,
        max_pixels: int = MAX_PIXELS,
        on_error: OnError = "raise",
    ) -> None:
        super().__init__(datapipe, on_error=on_error)
        if crop not in _CROPS:
            raise ValueError(f"crop must be 'random_resized', 'center' or None, got {crop!r}.")
        if flip not in (False, True):
            raise ValueError(f"flip must be True, which mirrors half of the images, or False, got {flip!r}.")
        self.size, self.crop, self.flip = _size(size), crop, bool(flip)
        self.input_col = input_col
        self.scale, self.ratio = _range("scale", scale), _range("ratio", ratio)
        if self.scale[0] > 1:
            raise ValueError(f"scale is a share of the image's area, such as (0.08, 1), got {scale!r}.")
        if crop != "random_resized" and (self.scale, self.ratio) != (SCALE, RATIO):
            raise ValueError(f"scale and ratio need crop='random_resized', got crop={crop!r}.")
        if crop != "center" and resize is not None:
            raise ValueError(
                f"resize={resize!r} needs crop='center'. The output's size is the first argument."
            )
        side = max(self.size)
        self.resize = round(side * 256 / 224) if resize is None else at_least(side, "resize", resize)
        self.apply_exif_orientation = bool(apply_exif_orientation)
        self.max_pixels = at_least(1, "max_pixels", max_pixels)
        self._traits = Traits(Kind.ITEM, takes_rng=self.flip or crop == "random_resized")
        pillow_module(), simplejpeg_module()  # so that `on_error` never skips a missing package

    def _detail(self) -> str:
        return "{}x{}".format(*self.size)

    def _tunables(self) -> dict[str, Any]:
        names = "size", "crop", "flip", "scale", "ratio", "resize", "apply_exif_orientation", "max_pixels"
        return {name: getattr(self, name) for name in names}

    def _function(self, ctx: ReadContext) -> Callable[..., Any]:
        return self._decode

    def _decode(self, item: Any, rng: np.random.Generator | None = None) -> Any:
        return changed(item, self.input_col, lambda file: self._tensor(file, rng))

    def _tensor(self, file: Any, rng: np.random.Generator | None) -> torch.Tensor:
        if isinstance(file, Mapping) and file.keys() == {"bytes", "path"}:  # as Hugging Face stores images
            file = file["path"] if file["bytes"] is None else file["bytes"]
        try:
            photo = Photo(_contents(file), self.max_pixels, self.apply_exif_orientation)
            draws = [] if rng is None else rng.random(crops.CROP_DRAWS + 1).tolist()
            return cropped(photo, self._crop(upright_size(photo), draws), self.flip and draws[-1] < 0.5)
        except (OSError, ValueError) as error:
            if name := file if isinstance(file, str | os.PathLike) else getattr(file, "name", None):
                add_note(error, f"The image is {name!s:.300}")
            raise

    def _crop(self, image: crops.Size, draws: list[float]) -> crops.Crop:
        if self.crop == "random_resized":
            return crops.random_resized(image, self.size, self.scale, self.ratio, draws)
        return crops.center(image, self.size, self.resize) if self.crop else crops.whole(image, self.size)


def _contents(file: Any) -> bytes:
    if isinstance(file, bytes | bytearray | memoryview):
        return bytes(file)
    if isinstance(file, str | os.PathLike):
        contents = _read_path(os.fspath(file))
    elif hasattr(file, "read"):
        with closing(file):
            if isinstance(file.read(0), str):
                raise TypeError('decode_image() got a stream of text. Use open_files("b").')
            contents = read_whole(file, MAX_CONTENTS)
    else:
        raise TypeError(
            f"decode_image() needs a path, bytes or a stream, got {file!r:.100}. Say where a sample has it "
            "with input_col=, and put decode_image() before batch() and any other decoding."
        )
    if contents is None:
        raise ValueError(f"The file has more than {MAX_CONTENTS:,} bytes, which is the limit for an image.")
    return bytes(contents)


def _read_path(path: str) -> bytes | None:
    if "://" in path:
        raise ValueError("decode_image() opens local paths only. Fetch URLs with read_from_remote() first.")
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        return file.read(size) if size <= MAX_CONTENTS else None


def _size(size: Any) -> crops.Size:
    sides = size if isinstance(size, Sequence) else [size, size]
    if len(sides) != 2:
        raise ValueError(f"size must be one number or (height, width), got {size!r}.")
    return at_least(1, "size", sides[0]), at_least(1, "size", sides[1])


def _range(name: str, bounds: Any) -> crops.Range:
    if not (isinstance(bounds, Sequence) and len(bounds) == 2 and 0 < bounds[0] <= bounds[1] < math.inf):
        raise ValueError(f"{name} must be (lowest, highest), both above 0, got {bounds!r}.")
    return float(bounds[0]), float(bounds[1])
