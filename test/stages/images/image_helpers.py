"""Test images, and what Pillow makes of them. torchvision's transforms make the same calls."""

import io

import numpy as np
import pytest
import torch
from conformance import SERVICES
from PIL import Image

from datapipes.iter import IterableWrapper

SOME_OR_ALL = [{"1 process": SERVICES["1 process"]}, pytest.param(SERVICES, marks=pytest.mark.full)]


@pytest.fixture(scope="module")
def one_thread():
    """On a busy machine, torch's threads spend most of a small resize waiting for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def textured(height, width, seed=0):
    """Detail at every scale, and more of it than photographs have, so that a small shift shows."""
    rng, image = np.random.default_rng(seed), np.zeros((height, width, 3), np.int16)
    for grain in (2, 7, 40):
        noise = rng.integers(0, 86, (height // grain + 2, width // grain + 2, 3), np.uint8)
        image += np.asarray(Image.fromarray(noise).resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(image.astype(np.uint8))


def saved(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def resized(image, height, width):
    return image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)


def centered(image, size, resize):
    height, width = (int(resize * side / min(image.size)) for side in (image.height, image.width))
    top, left = round((height - size) / 2), round((width - size) / 2)
    return resized(image, height, width).crop((left, top, left + size, top + size))


def decoded(data, *arguments, seed=0, **options):
    (image,) = IterableWrapper([data]).decode_image(*arguments, **options).set_seed(seed)
    return image


def levels_apart(tensor, image):
    wanted = np.asarray(image).transpose(2, 0, 1)
    assert tensor.shape == wanted.shape and tensor.numpy().dtype == np.uint8 and tensor.is_contiguous()
    return np.abs(tensor.numpy().astype(int) - wanted).mean()
