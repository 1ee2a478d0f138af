"""Method forms of the stages for images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch

from datapipes._core.methods.late import stages
from datapipes._core.skips import OnError

if TYPE_CHECKING:
    from datapipes.iter import IterDataPipe

SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MAX_PIXELS = 178_956_970


class ImageMethods:
    """Mixed into `IterDataPipe`."""

    def decode_image(
        self,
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
    ) -> IterDataPipe[Any]:
        """Decode, crop and resize each image into a uint8 tensor. See `ImageDecoder`."""
        return stages.ImageDecoder(
            self,
            size,
            crop,
            flip,
            input_col,
            scale=scale,
            ratio=ratio,
            resize=resize,
            apply_exif_orientation=apply_exif_orientation,
            max_pixels=max_pixels,
            on_error=on_error,
        )

    def normalize_image(
        self,
        mean: float | Sequence[float] = MEAN,
        std: float | Sequence[float] = STD,
        input_col: Any = None,
        *,
        dtype: torch.dtype = torch.float32,
    ) -> IterDataPipe[Any]:
        """Turn uint8 images into normalised floats, where they are. See `ImageNormalizer`."""
        return stages.ImageNormalizer(self, mean, std, input_col, dtype=dtype)
