import math
import random

import numpy as np
import pytest
import torch
from image_helpers import one_thread as one_thread
from image_helpers import saved
from PIL import Image

from dataloader2 import DataLoader2
from datapipes.iter import IterableWrapper

pytestmark = pytest.mark.usefixtures("one_thread")
DRAWS = 1500


def boxes(height, width, count=DRAWS, **options):
    """Each pixel holds its row and column. Enlarging keeps the corners' values, so they tell the box."""
    rows, columns = np.indices((height, width), np.uint8)
    data = saved(Image.fromarray(np.dstack([rows, columns, rows])), "BMP")
    pipe = IterableWrapper([data] * count).decode_image(max(height, width), "random_resized", True, **options)
    found = []
    for image in DataLoader2(pipe, seed=0):
        (top, first), (bottom, last) = image[:2, 0, 0].tolist(), image[:2, -1, -1].tolist()
        found.append((top, min(first, last), bottom - top + 1, abs(last - first) + 1, first > last))
    return found


def by_the_rule(height, width, scale=(0.08, 1), ratio=(3 / 4, 4 / 3)):
    for _ in range(10):
        area = height * width * random.uniform(*scale)
        shape = math.exp(random.uniform(*map(math.log, ratio)))
        high, wide = round((area / shape) ** 0.5), round((area * shape) ** 0.5)
        if high <= height and wide <= width:
            return random.randint(0, height - high), random.randint(0, width - wide), high, wide
    shape = min(max(width / height, ratio[0]), ratio[1])
    high, wide = (height, round(height * shape)) if width / height > shape else (round(width / shape), width)
    return (height - high) // 2, (width - wide) // 2, high, wide


def by_torchvision(height, width, scale=(0.08, 1), ratio=(3 / 4, 4 / 3)):
    transforms = pytest.importorskip("torchvision.transforms")
    return transforms.RandomResizedCrop.get_params(torch.empty(3, height, width), scale, ratio)


@pytest.mark.parametrize("reference", [by_the_rule, by_torchvision])
@pytest.mark.parametrize(
    ("height", "width", "options"),
    [(45, 60, {}), (80, 9, {}), (40, 40, {"scale": (0.3, 0.6), "ratio": (0.3, 2)})],
)
def test_boxes_have_the_distribution_of_random_resized_crop(reference, height, width, options):
    random.seed(0)
    torch.manual_seed(0)
    wanted = np.array([reference(height, width, **options) for _ in range(4 * DRAWS)])
    ours = np.array(boxes(height, width, **options))
    for column in range(4):  # Kolmogorov and Smirnov's test, at a level of about 0.001
        shares = [(each[:, column, None] <= np.arange(81)).mean(0) for each in (ours, wanted)]
        assert np.abs(shares[0] - shares[1]).max() < 0.056
    assert abs(ours[:, 4].mean() - 0.5) < 0.04


def test_the_draws_of_a_seed_never_change():
    assert boxes(45, 60, 4) == [
        (0, 9, 44, 50, True),
        (0, 2, 44, 57, True),
        (17, 31, 21, 16, False),
        (6, 12, 39, 41, True),
    ]
