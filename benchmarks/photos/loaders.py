"""Each loader gives shuffled uint8 batches for ever, after an antialiased random resized crop and a flip."""

from __future__ import annotations

from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from nvidia.dali import fn, pipeline_def, types
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_jpeg, read_file
from torchvision.transforms import v2

from dataloader2 import DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from datapipes.iter import ImageFolderSource

SIZE, WORKERS, MAX_SIDE = 224, 2, 512
CACHED, UNCACHED = "cached", "processes"
Batches = Generator[torch.Tensor, None, None]


def ours(service: Callable[[int], Any], cached: bool, root: Path, batch: int) -> Batches:
    source, crop = ImageFolderSource(root), {"crop": "random_resized", "flip": True, "input_col": 0}
    if cached:
        photos = source.decode_image(None, max_side=MAX_SIDE, input_col=0).cache()
        pipe = photos.shuffle().sharding_filter().crop_image(SIZE, **crop)
    else:
        pipe = source.shuffle().sharding_filter().decode_image(SIZE, **crop)
    with DataLoader2(pipe.batch(batch).collate(), reading_service=service(WORKERS), seed=0) as loader:
        while True:
            yield from (images for images, _ in loader)


def dali(root: Path, batch: int) -> Batches:
    """It leaves the channels last, which is quicker for it."""

    @pipeline_def(batch_size=batch, num_threads=WORKERS, device_id=None, seed=0)
    def graph() -> Any:
        files, labels = fn.readers.file(file_root=str(root), shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(
            files, device="cpu", random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3], num_attempts=10
        )
        images = fn.resize(images, size=[SIZE, SIZE], interp_type=types.INTERP_LINEAR, antialias=True)
        return fn.flip(images, horizontal=fn.random.coin_flip()), labels

    pipeline = graph()
    while True:
        yield torch.from_numpy(pipeline.run()[0].as_array()).permute(0, 3, 1, 2)


def by_torch(with_pillow: bool, root: Path, batch: int) -> Batches:
    steps = [v2.RandomResizedCrop(SIZE, antialias=True), v2.RandomHorizontalFlip()]
    if with_pillow:
        dataset = ImageFolder(root, v2.Compose([*steps, v2.PILToTensor()]))
    else:
        dataset = ImageFolder(
            root, v2.Compose(steps), loader=lambda path: decode_jpeg(read_file(path), ImageReadMode.RGB)
        )
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(dataset, batch, True, num_workers=WORKERS, persistent_workers=True)
    while True:
        yield from (images for images, _ in loader)


LOADERS: dict[str, Callable[[Path, int], Batches]] = {
    CACHED: partial(ours, MultiProcessingReadingService, True),
    UNCACHED: partial(ours, MultiProcessingReadingService, False),
    "threads": partial(ours, ThreadedReadingService, False),
    "DALI": dali,
    "decode_jpeg": partial(by_torch, False),
    "Pillow": partial(by_torch, True),
}
