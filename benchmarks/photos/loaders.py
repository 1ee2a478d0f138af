"""Each loader gives shuffled uint8 batches after a random resized crop with antialiasing, and a flip."""

from __future__ import annotations

from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dataloader2 import DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from datapipes.iter import ImageFolderSource

SIZE, WORKERS = 224, 2
Batches = Generator[torch.Tensor, None, None]


def ours(service: Callable[[int], Any], root: Path, batch: int) -> Batches:
    pipe = ImageFolderSource(root).shuffle().sharding_filter()
    pipe = pipe.decode_image(SIZE, crop="random_resized", flip=True, input_col=0).batch(batch).collate()
    with DataLoader2(pipe, reading_service=service(WORKERS), seed=0) as loader:
        yield from (images for images, _ in loader)


def dali(root: Path, batch: int) -> Batches:
    """It leaves the channels last, which is quicker for it."""
    from nvidia.dali import fn, pipeline_def, types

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


def _by_torch(dataset: Any, batch: int) -> Batches:
    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(dataset, batch, shuffle=True, num_workers=WORKERS)
    return (images for images, _ in loader)


def _image_folder(root: Path, *last: Any, **options: Any) -> Any:
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(SIZE, antialias=True), v2.RandomHorizontalFlip(), *last]
    return ImageFolder(root, v2.Compose(steps), **options)


def pillow_dataset(root: Path) -> Any:
    from torchvision.transforms import v2

    return _image_folder(root, v2.PILToTensor())


def with_decode_jpeg(root: Path, batch: int) -> Batches:
    from torchvision.io import ImageReadMode, decode_jpeg, read_file

    dataset = _image_folder(root, loader=lambda path: decode_jpeg(read_file(path), ImageReadMode.RGB))
    return _by_torch(dataset, batch)


def with_pillow(root: Path, batch: int) -> Batches:
    return _by_torch(pillow_dataset(root), batch)


LOADERS: dict[str, Callable[[Path, int], Batches]] = {
    "Ours, processes": partial(ours, MultiProcessingReadingService),
    "Ours, threads": partial(ours, ThreadedReadingService),
    "DALI": dali,
    "DataLoader, decode_jpeg": with_decode_jpeg,
    "DataLoader, Pillow": with_pillow,
}
