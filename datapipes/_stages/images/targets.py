"""Boxes and masks, which follow the crop and the flip of their image."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from datapipes._formats.media_types import IMAGE
from datapipes._formats.photos import Photo, check_pixels
from datapipes._formats.pillow_images import array_of
from datapipes._stages.images.crops import Crop, Size, Span
from datapipes._stages.media.columns import changed_within, mistake
from datapipes._stages.media.files import contents, is_file, opened

_IF_AS_STORED = "If it was made for the pixels as they are stored, pass apply_exif_orientation=False."


class View(NamedTuple):
    """What was done to an image."""

    size: Size  # upright, before the crop
    turned: bool
    crop: Crop
    flip: bool


class Targets:
    """The columns of a sample that describe its image."""

    def __init__(self, boxes: Any, masks: Any, labels: Any, max_pixels: int, oriented: bool) -> None:
        if isinstance(boxes, list | tuple):
            raise ValueError(f"boxes must name one column, got {boxes!r}.")
        if labels is not None and boxes is None:
            raise ValueError(f"labels={labels!r} names what each box has one of, so it needs boxes=.")
        self.boxes, self.masks, self._drops = boxes, _names(masks), labels is not None
        self.columns = _names(boxes) + self.masks
        self._labels = [name for name in _names(labels) if name not in self.masks]
        self._check, self._oriented = partial(check_pixels, max_pixels), oriented

    def followed(self, item: Any, view: View) -> Any:
        """`item` with its targets cropped."""
        kept: Any = None

        def boxes(value: Any) -> torch.Tensor:
            nonlocal kept
            corners = _moved(_corners(value, view), view)
            if self._drops:
                kept = (corners[:, 2:] - corners[:, :2] >= 1).all(axis=1)
            return torch.from_numpy(corners if kept is None else corners[kept])

        def masks(argument: str, value: Any) -> torch.Tensor:
            values = self._mask(value, view)
            if self._drops and values.ndim > 2 and not (is_file(value) or hasattr(value, "getbands")):
                values = _of_boxes(argument, kept, values)
            rows, columns = map(_nearest, view.crop)
            values = values.take(rows, -2).take(columns[::-1] if view.flip else columns, -1)
            return torch.from_numpy(values.astype(np.int32) if values.dtype == np.uint16 else values)

        if self.boxes is not None:
            item = changed_within(item, self.boxes, f"boxes={self.boxes!r}", boxes)
        for name in self.masks:
            item = changed_within(item, name, argument := f"masks={name!r}", partial(masks, argument))
        for name in self._labels:
            item = changed_within(
                item, name, argument := f"labels={name!r}", partial(_of_boxes, argument, kept)
            )
        return item

    def _mask(self, value: Any, view: View) -> NDArray[Any]:
        """The values, with the rows and columns last."""
        if isinstance(value, list | tuple) and (not value or is_file(value[0]) or np.ndim(value[0]) > 1):
            each = [self._mask(part, view) for part in value]
            return np.stack(each) if each else np.zeros((0, *view.size), np.uint8)
        if is_file(value):
            with opened(value, IMAGE) as file:
                value = Photo(contents(file), self._check, self._oriented).image()
        if hasattr(value, "getbands"):  # a Pillow image. A palette's numbers are kept, and not its colours
            values = array_of(value)
            values = values.transpose(2, 0, 1) if values.ndim == 3 else values
        else:
            values = np.asarray(value)
        if values.shape[-2:] != view.size:
            raise ValueError(
                f"A mask of shape {values.shape} does not end in its image's height and width, {view.size}. "
                + _IF_AS_STORED * view.turned
            )
        return values


def _names(columns: Any) -> list[Any]:
    return list(columns) if isinstance(columns, list | tuple) else [] if columns is None else [columns]


def _corners(value: Any, view: View) -> NDArray[np.float32]:
    """The boxes as a new array of four columns."""
    if "XYXY" not in str(getattr(value, "format", "XYXY")):  # torchvision's `BoundingBoxes` say theirs
        raise mistake(f"Boxes must be in the format xyxy, got {value.format}. Convert them first.")
    corners = np.asarray(value).astype(np.float32)
    if corners.size and (corners.ndim > 2 or corners.shape[-1:] != (4,)):
        raise ValueError(f"Boxes must have the shape (count, 4), got {corners.shape}.")
    corners = corners.reshape(-1, 4)
    if not (ordered := corners[:, :2] <= corners[:, 2:]).all():
        raise ValueError(
            f"The box {corners[~ordered.all(axis=1)][0].tolist()} is not (left, top, right, bottom) in "
            "pixels. Convert boxes that have a width and a height, as COCO's do."
        )
    if 0 < corners.max(initial=0) <= 1 and (corners % 1).any():
        raise ValueError(
            f"The box {corners[0].tolist()} is in shares of its image. Multiply it by the width and height."
        )
    ends = corners[:, 2:] - 1
    if view.turned and (ends > view.size[::-1]).any() and (ends <= view.size).all():
        raise ValueError(f"A box lies outside its image, which is turned upright. {_IF_AS_STORED}")
    return corners


def _moved(corners: NDArray[np.float32], view: View) -> NDArray[np.float32]:
    rows, columns = view.crop
    for span, edges in ((columns, corners[:, 0::2]), (rows, corners[:, 1::2])):
        factor = span.resized / (span.stop - span.start)
        edges[:] = ((edges - span.start) * factor - span.skipped).clip(0, span.size)
    if view.flip:
        corners[:, 0::2] = columns.size - corners[:, 2::-2]
    return corners


def _nearest(span: Span) -> NDArray[np.int64]:
    """The pixel that each one of the crop takes, rounded as by torch's "nearest"."""
    length = span.stop - span.start
    places = np.arange(span.skipped, span.skipped + span.size, dtype=np.float32)
    taken = (places * (np.float32(length) / np.float32(span.resized))).astype(np.int64)
    return span.start + np.minimum(taken, length - 1)


def _of_boxes(argument: str, kept: NDArray[np.bool_], values: Any) -> Any:
    """The entries of the boxes that are `kept`, in the same kind of container."""
    count = len(values) if isinstance(values, list | tuple) or np.ndim(values) else None
    if count != len(kept):
        raise ValueError(f"{argument} must have an entry for each of {len(kept)} boxes: {values!r:.100}.")
    if isinstance(values, list | tuple):
        return type(values)(value for value, keep in zip(values, kept) if keep)
    return values[torch.from_numpy(kept) if isinstance(values, torch.Tensor) else kept]
