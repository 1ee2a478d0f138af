"""`normalize_image`: from bytes to the floats that a model takes, on whichever device they are."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from datapipes._core.context import ReadContext
from datapipes._core.item_stage import ItemStage
from datapipes._core.traits import Kind, Traits
from datapipes._stages.media.columns import changed

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ImageNormalizer(ItemStage[Any]):
    """Turn uint8 images into `(images / 255 - mean) / std`, in `dtype`. The defaults are ImageNet's.

    It takes a batch or one image, with the channels before the rows. Put it after `to_device`, so that a
    quarter of the bytes travel and the device does the arithmetic.

    >>> black = torch.zeros(1, 1, 1, dtype=torch.uint8)
    >>> list(ImageNormalizer([black], 0.5, 0.25))
    [tensor([[[-2.]]])]
    """

    _stage_name = "normalize_image"
    _traits = Traits(Kind.ITEM, suits_tail=True)

    def __init__(
        self,
        datapipe: Any,
        mean: float | Sequence[float] = MEAN,
        std: float | Sequence[float] = STD,
        input_col: Any = None,
        *,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(datapipe)
        self.mean, self.std = _per_channel(mean), _per_channel(std)
        if len({len(self.mean), len(self.std)} - {1}) > 1:
            raise ValueError(f"mean and std need a value for each channel, got {mean!r} and {std!r}.")
        if not (all(0 <= each <= 1 for each in self.mean) and all(0 < each < math.inf for each in self.std)):
            raise ValueError(
                f"mean must be from 0 to 1, and std above 0, got {mean!r} and {std!r}. If they are for "
                "values up to 255, divide them by that."
            )
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point type such as torch.bfloat16, got {dtype!r}.")
        self.input_col, self.dtype = input_col, dtype

    def _function(self, ctx: ReadContext) -> Callable[..., Any]:
        # Copying the constants to an accelerator would wait for it, so that is done once.
        normalized = functools.partial(self._normalized, functools.cache(self._constants))
        return lambda item: changed(item, self.input_col, normalized)

    def _constants(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """A factor and an offset for each channel, in at least single precision."""
        exact = torch.promote_types(self.dtype, torch.float32)
        mean, std = (
            torch.tensor(each, dtype=exact, device=device).view(-1, 1, 1) for each in (self.mean, self.std)
        )
        return 1 / (255 * std), -mean / std

    def _normalized(self, constants: Callable[[torch.device], Any], images: Any) -> torch.Tensor:
        if not isinstance(images, torch.Tensor):
            raise TypeError(
                f"normalize_image() needs a tensor, got a {type(images).__name__}. Put collate() first, and "
                "say where a batch has its images with input_col=."
            )
        channels = max(len(self.mean), len(self.std))
        if images.dtype != torch.uint8 or images.ndim < 3 or channels not in (1, images.shape[-3]):
            raise ValueError(
                f"normalize_image() needs uint8 images of shape (..., {channels}, height, width), got "
                f"{images.dtype} of shape {tuple(images.shape)}."
            )
        factor, offset = constants(images.device)
        floats = images.to(factor.dtype)
        return torch.addcmul(offset, floats, factor, out=floats).to(self.dtype)


def _per_channel(values: Any) -> tuple[float, ...]:
    return tuple(torch.as_tensor(values, dtype=torch.float64, device="cpu").flatten().tolist())
