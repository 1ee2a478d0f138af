"""`decode_image` and `crop_image`: from a file, or from pixels, to a cropped and resized tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from datapipes._core.base import label
from datapipes._core.graph import walk
from datapipes._core.skips import OnError
from datapipes._errors.checks import at_least
from datapipes._formats.media_types import IMAGE
from datapipes._formats.photos import MAX_PIXELS, Photo, check_pixels
from datapipes._formats.pillow_images import rgb_of
from datapipes._stages.images.crops import RATIO, SCALE, Cropping
from datapipes._stages.images.resizing import Decoded, Picture, cropped, upright_size
from datapipes._stages.images.targets import Targets, View
from datapipes._stages.media.columns import changed, mistake
from datapipes._stages.media.files import column_of, contents, opened
from datapipes._stages.media.stage import Draws, MediaStage
from datapipes._stages.transform.mapping import writes


class _ImageStage(MediaStage):
    """Define `_picture`, a context manager that gives the pixels of a value."""

    _medium = IMAGE

    def __init__(
        self, datapipe: Any, input_col: Any, cropping: Cropping, targets: Targets, on_error: OnError
    ) -> None:
        super().__init__(datapipe, input_col, cropping.draws, on_error)
        self._cropping = cropping
        self._targets = targets if targets.columns else None
        for name in targets.columns:
            self._check_in_step(name)

    def _check_in_step(self, name: Any) -> None:
        """Refuse boxes or masks that an earlier stage has left behind when it moved their image."""
        for stage in reversed(walk(self.datapipe)):
            if writes(stage, name):
                return
            if not isinstance(stage, _ImageStage) or not stage._cropping.moves:
                continue
            same_image = None in (stage.input_col, self.input_col) or writes(stage, self.input_col)
            if same_image and not (stage._targets and name in stage._targets.columns):
                raise ValueError(
                    f"{label(stage)} resizes or flips the image without {name!r}, which then no longer fits "
                    f"it in {label(self)}. Pass the same boxes= and masks= to both. If a map() between them "
                    "makes that column, name it as its output_col=."
                )

    def _detail(self) -> str:
        return str(self._cropping)

    def _tunables(self) -> dict[str, Any]:
        return self._cropping.settings()

    def _picture(self, value: Any) -> AbstractContextManager[Picture]:
        raise NotImplementedError

    def _sample(self, item: Any, rng: Draws = None) -> Any:
        if self._targets is None:
            return super()._sample(item, rng)
        if (column := column_of(item, self.input_col, IMAGE)) is None:
            raise mistake("With boxes= or masks=, say where a sample has its image with input_col=.")
        views: list[View] = []
        item = changed(item, column, lambda value: self._one(value, rng, views.append))
        return self._targets.followed(item, *views)

    def _one(self, value: Any, rng: Draws, tell: Callable[[View], None] | None = None) -> torch.Tensor:
        with self._picture(value) as picture:
            crop, flip = self._cropping.choose(size := upright_size(picture), rng)
            pixels = cropped(picture, crop, flip)
        if tell is not None:
            tell(View(size, picture.orientation != 1, crop, flip))
        if self._cropping.size is None:  # a later resize is quickest with the channels last in memory
            own = pixels.ravel() if isinstance(picture, Photo) else pixels.flatten()  # a caller's are copied
            return torch.from_numpy(own.reshape(pixels.shape)).permute(2, 0, 1)
        return torch.from_numpy(pixels.transpose(2, 0, 1).copy())


class ImageDecoder(_ImageStage):
    """Turn a path, bytes or a stream into an upright uint8 RGB tensor of `size`, with the channels first.

    The contents decide the format: JPEG, PNG, WebP, AVIF, GIF, BMP, PPM or TIFF. Resizing is bilinear and
    antialiased. The draws are like those of `random_map`, so they repeat on threads and at any world size.

    Args:
        size: the side of a square, `(height, width)`, or None to keep each image's shape.
        crop: "random_resized" as torchvision's `RandomResizedCrop`, with its `scale` and `ratio`; "center",
            once the shorter side is brought to `resize`; or None, which resizes the whole image.
        flip: mirror half of the images, left to right.
        input_col: the index or key of the image, or of a list of images. The tensor takes its place. Of a
            list of keys, each sample must have one, and the tensor goes under the first. A tar sample with
            one image needs none.
        resize: by default 256/224 of `size`.
        max_side: with `size=None`, a larger image is shrunk until its longer side fits.
        multiple_of: with `size=None`, each side is resized to the nearest multiple, such as a patch's size.
        boxes: the column of the boxes, as `(left, top, right, bottom)` in pixels of the upright image. They
            become a float32 tensor, cut to the crop. A dotted name reaches into a nested field.
        masks: one or several columns of masks: image files, arrays, or lists of those. They are resized
            without mixing their values.
        labels: one or several columns that have an entry for each box. With it, a box that has less than a
            pixel left is dropped, together with those entries and its mask in each list or stack of masks.
            Without it, every box stays.
        apply_exif_orientation: False takes the pixels as they are stored, and not as a viewer shows them.
        max_pixels: a larger image is refused before it is decoded. The default is Pillow's own limit, twice
            `PIL.Image.MAX_IMAGE_PIXELS`, which also holds for every file but an ordinary JPEG.
        on_error: as for `map`.

    >>> red = b"P6 1 1 255\\n" + bytes([255, 0, 0])
    >>> [(image.shape, label) for image, label in ImageDecoder([(red, 7)], 32, input_col=0)]
    [(torch.Size([3, 32, 32]), 7)]
    """

    _stage_name = "decode_image"

    def __init__(
        self,
        datapipe: Any,
        size: int | Sequence[int] | None,
        crop: Literal["random_resized", "center"] | None = None,
        flip: bool = False,
        input_col: Any = None,
        *,
        scale: Sequence[float] = SCALE,
        ratio: Sequence[float] = RATIO,
        resize: int | None = None,
        max_side: int | None = None,
        multiple_of: int = 1,
        boxes: Any = None,
        masks: Any = None,
        labels: Any = None,
        apply_exif_orientation: bool = True,
        max_pixels: int = MAX_PIXELS,
        on_error: OnError = "raise",
    ) -> None:
        self.apply_exif_orientation = bool(apply_exif_orientation)
        self.max_pixels = at_least(1, "max_pixels", max_pixels)
        cropping = Cropping(size, crop, flip, scale, ratio, resize, max_side, multiple_of)
        targets = Targets(boxes, masks, labels, self.max_pixels, self.apply_exif_orientation)
        super().__init__(datapipe, input_col, cropping, targets, on_error)
        IMAGE.require()

    def _tunables(self) -> dict[str, Any]:
        return super()._tunables() | {"upright": self.apply_exif_orientation, "max_pixels": self.max_pixels}

    @contextmanager
    def _picture(self, value: Any) -> Iterator[Picture]:
        with opened(value, IMAGE) as file:
            yield Photo(contents(file), partial(check_pixels, self.max_pixels), self.apply_exif_orientation)


class ImageCropper(_ImageStage):
    """Crop, resize and flip an image that is decoded already, as `decode_image` does with a file.

    It takes a uint8 tensor with the channels first, an array with the channels last, or a Pillow image, and
    never writes to it. The arguments and the result are those of `ImageDecoder`. Put it after
    `decode_image(None, max_side=...)` and `cache()`, so that each file is decoded only once. Give both stages
    the same `boxes` and `masks`.

    >>> [image.shape for image in ImageCropper([torch.zeros(3, 40, 60, dtype=torch.uint8)], 32, "center")]
    [torch.Size([3, 32, 32])]
    """

    _stage_name = "crop_image"

    def __init__(
        self,
        datapipe: Any,
        size: int | Sequence[int] | None,
        crop: Literal["random_resized", "center"] | None = None,
        flip: bool = False,
        input_col: Any = None,
        *,
        scale: Sequence[float] = SCALE,
        ratio: Sequence[float] = RATIO,
        resize: int | None = None,
        max_side: int | None = None,
        multiple_of: int = 1,
        boxes: Any = None,
        masks: Any = None,
        labels: Any = None,
        on_error: OnError = "raise",
    ) -> None:
        cropping = Cropping(size, crop, flip, scale, ratio, resize, max_side, multiple_of)
        targets = Targets(boxes, masks, labels, MAX_PIXELS, True)
        super().__init__(datapipe, input_col, cropping, targets, on_error)

    def _picture(self, value: Any) -> AbstractContextManager[Picture]:
        if isinstance(value, torch.Tensor):
            pixels = value.numpy().transpose(1, 2, 0) if value.ndim == 3 else value.numpy()
        elif isinstance(value, np.ndarray):
            pixels = value
        elif hasattr(value, "getbands"):
            pixels = rgb_of(value.copy(), value)
        else:
            raise mistake(
                f"crop_image() needs a tensor, an array or a Pillow image, got {value!r:.100}. Say where a "
                "sample has it with input_col=. For a file, use decode_image()."
            )
        pixels = pixels[..., None] if pixels.ndim == 2 else pixels
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size:
            raise mistake(
                "crop_image() needs a uint8 tensor of shape (channels, height, width) or an array of shape "
                f"(height, width, channels), with at most 4 channels, got {value.dtype} of shape "
                f"{tuple(value.shape)}."
            )
        return nullcontext(Decoded(pixels))
