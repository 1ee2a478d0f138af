"""Folders of JPEG files, made of the photographs in scikit-image's wheel."""

from __future__ import annotations

import io
import itertools
import random
from importlib.resources import files
from pathlib import Path

from PIL import Image, ImageOps

_PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "ihc.png", "motorcycle_left.png", "rocket.jpg")
_PHOTOGRAPHS_OF_SCIENCE = ("hubble_deep_field.jpg", "retina.jpg")
_IMAGENET_SIZES = ((500, 375), (500, 333), (375, 500), (500, 400))
_LARGE, _TILE = (4000, 3000), (800, 600)


def _photographs() -> list[Image.Image]:
    folder = files("skimage") / "data"
    return [Image.open(str(folder / name)).convert("RGB") for name in _PHOTOGRAPHS + _PHOTOGRAPHS_OF_SCIENCE]


def _jpeg(image: Image.Image, quality: int, subsampling: str) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=subsampling)
    return file.getvalue()


def imagenet_sized() -> list[bytes]:
    """About 95 KB each. Half have their colour at full resolution."""
    fitted = [
        ImageOps.fit(image, size, Image.Resampling.LANCZOS)
        for image in _photographs()
        for size in _IMAGENET_SIZES
    ]
    return [_jpeg(image, *saved) for image in fitted for saved in ((95, "4:4:4"), (97, "4:2:0"))]


def twelve_megapixels() -> list[bytes]:
    """Mosaics, since one photograph enlarged so far would be far smoother than a camera's."""
    tiles = [ImageOps.fit(image, _TILE, Image.Resampling.LANCZOS) for image in _photographs()]
    choose, mosaics = random.Random(0).choice, [Image.new("RGB", _LARGE) for _ in range(4)]
    for mosaic in mosaics:
        for corner in itertools.product(*(range(0, side, step) for side, step in zip(_LARGE, _TILE))):
            mosaic.paste(choose(tiles), corner)
    return [_jpeg(mosaic, 92, "4:2:0") for mosaic in mosaics]


def write(root: Path, photos: list[bytes], count: int) -> Path:
    """`count` files in four classes. Those with the same contents are hard links."""
    paths = [root / f"class{number % 4}" / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if number < len(photos):
            path.write_bytes(photos[number])
        else:
            path.hardlink_to(paths[number % len(photos)])
    return root
