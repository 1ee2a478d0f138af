"""random_split over users' iterables, whose order no trait shows."""

import random

import pytest
import torch

from dataloader2 import DataLoader2
from datapipes.iter import IterableWrapper


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, make, shuffles):
        self.make, self.shuffles, self.passes = make, shuffles, 0

    def __len__(self):
        return 200

    def __iter__(self):
        self.passes += 1
        numbers = random.Random(self.passes).sample(range(200), 200) if self.shuffles else range(200)
        return map(self.make, numbers)


def parts(make, shuffles):
    return IterableWrapper(Stream(make, shuffles)).map(lambda item: item).random_split({"a": 9, "b": 1}, 0)


@pytest.mark.parametrize("read", [list, lambda part: list(DataLoader2(part))])
@pytest.mark.parametrize("make", [int, lambda number: torch.tensor([number / 2])])
def test_a_stream_that_shuffles_itself_is_refused_on_its_second_pass(read, make):
    train, valid = parts(make, shuffles=True)
    assert len(read(train)) == 180
    with pytest.raises(ValueError, match=r"random_split\(\) would put a row in two splits.*Stream"):
        read(valid)


def test_noise_in_a_stream_of_one_order_is_no_shuffle():
    train, valid = parts(lambda number: (number, torch.rand(2)), shuffles=False)
    assert sorted(number for part in (train, valid) for number, _ in DataLoader2(part)) == list(range(200))


def test_fewer_rows_than_were_stated_are_an_error():
    (part,) = IterableWrapper(iter(range(3))).random_split({"a": 1}, 0, total_length=4)
    with pytest.raises(ValueError, match="got 3 rows, not total_length=4"):
        list(part)
