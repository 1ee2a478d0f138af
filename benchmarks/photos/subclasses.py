"""What torchvision's `tv_tensors` cost beside plain tensors, in lists that are not collated."""

from __future__ import annotations

import statistics
import time
from typing import Any

import torch
from torchvision import tv_tensors

from benchmarks.photos.loaders import SIZE, WORKERS
from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import IterableWrapper

_SAMPLES, _BATCH = 2048, 16


def _plain(index: int) -> tuple[Any, Any]:
    return torch.full((3, SIZE, SIZE), index % 256, dtype=torch.uint8), torch.full((8, 4), float(index))


def _wrapped(index: int) -> tuple[Any, Any]:
    image, boxes = _plain(index)
    return tv_tensors.Image(image), tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(SIZE, SIZE))


def _seconds(make: Any, kind: type) -> float:
    """Of a second epoch."""
    pipe = IterableWrapper(range(_SAMPLES)).sharding_filter().map(make).batch(_BATCH)
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(WORKERS)) as loader:
        for _ in range(2):
            start = time.perf_counter()
            count = sum(type(image) is kind for batch in loader for image, _ in batch)
            seconds = time.perf_counter() - start
    assert count == _SAMPLES
    return seconds


def compare(rounds: int) -> None:
    ratios = [_seconds(_wrapped, tv_tensors.Image) / _seconds(_plain, torch.Tensor) for _ in range(rounds)]
    print(
        f"An image and its boxes as tv_tensors take {statistics.median(ratios):.2f} times as long as plain "
        f"tensors ({min(ratios):.2f} to {max(ratios):.2f})"
    )
