"""Ways in which mixing, batching by tokens and padding could mislead."""

import functools
import random
import warnings
from itertools import islice

import numpy as np
import pytest
import torch
from conformance import SERVICES, check_promises

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import IterableWrapper, mix, pad_collate


def warnings_of(pipe, workers=0):
    service = MultiProcessingReadingService(workers, "fork")
    with warnings.catch_warnings(record=True) as caught, DataLoader2(pipe, reading_service=service) as loader:
        warnings.simplefilter("always", UserWarning)
        list(islice(loader, 200))
        list(islice(loader, 10))
    return [str(each.message) for each in caught if each.category is UserWarning]


@pytest.mark.parametrize(("lanes", "workers"), [(24, 0), (6, 2)])
def test_an_endless_mix_of_sharded_files_needs_each_source_in_each_lane(lanes, workers):
    def files(count):
        return IterableWrapper(range(count)).sharding_filter(lanes=lanes).flatmap(lambda n: [n] * 50)

    with pytest.raises(ValueError, match=f"one of the {lanes} lanes.*blend"):
        warnings_of(mix({files(8): 5, files(4): 3, files(18): 2}, "never"), workers)
    assert warnings_of(mix({files(24): 5, files(30): 3}, "never"), workers) == []
    rows = [IterableWrapper(range(size)).sharding_filter(lanes=lanes) for size in (500, 900)]
    assert warnings_of(mix(dict.fromkeys(rows, 1), "never")) == []


def test_statistics_give_the_shares_of_a_mix():
    loader = DataLoader2(mix({IterableWrapper("a" * 30): 1, IterableWrapper([1] * 10).map(int): 1}))
    list(loader)
    shares = {name: (each.items, each.share) for name, each in loader.stats().sources.items()}
    assert shares == {"1: IterableWrapper(str)": (30, 0.75), "2: IterableWrapper(list)": (10, 0.25)}


class Counting:
    loads = 0

    def __init__(self, first, size):
        self.first, self.size = first, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        Counting.loads += 1
        return self.first + index + random.random() / 2


@pytest.mark.parametrize("stop", ["all", "never"])
def test_lanes_of_a_mix_of_indexed_pipes_load_only_their_own_items(stop):
    def mixed():
        left = IterableWrapper(Counting(0, 500)).shuffle().map(lambda x: x + random.random() / 2)
        return mix({left: 2, IterableWrapper(Counting(1000, 300)): 1}, stop).map(float)

    wanted = list(islice(DataLoader2(mixed().sharding_filter(lanes=1), seed=0), 800))
    Counting.loads = 0
    assert list(islice(DataLoader2(mixed().sharding_filter(lanes=16), seed=0), 800)) == wanted
    assert Counting.loads <= 816


def test_a_token_budget_does_not_count_fields():
    with pytest.raises(TypeError, match="len_fn"):
        list(IterableWrapper([{"input_ids": [0] * 512}] * 9).max_token_bucketize(2048))
    with pytest.raises(TypeError, match="len_fn"):
        list(IterableWrapper([([0] * 512, 1)] * 9).max_token_bucketize(2048))
    assert warnings_of(IterableWrapper([(1, 2, 3), ("a", "b")]).max_token_bucketize(3, buffer_size=1)) == []


def test_token_batches_can_be_shuffled_and_count_their_padding():
    rows = [[0] * length for length in np.random.default_rng(0).integers(1, 200, 1500)]
    pipe = IterableWrapper(rows).shuffle().max_token_bucketize(1024, include_padding=True, shuffle=True)
    batches = list(DataLoader2(pipe.collate(pad_collate), seed=0))
    assert max(batch.numel() for batch in batches) <= 1024 and sum(map(len, batches)) == len(rows)
    assert abs(np.corrcoef([batch.shape[1] for batch in batches], range(len(batches)))[0, 1]) < 0.25
    small = IterableWrapper(rows[:12]).sharding_filter().max_token_bucketize(300, shuffle=True)
    first, second = check_promises(lambda: small, {"1 process": SERVICES["1 process"]})
    assert first != second and sorted(first) == sorted(second)


def test_padding_along_any_dimensions():
    audio = [{"wave": torch.rand(2, time), "text": [1] * time} for time in (3, 5)]
    batch = pad_collate(audio, dim=-1, multiple_of=2)
    assert torch.equal(batch["wave"][0], torch.nn.functional.pad(audio[0]["wave"], (0, 3)))
    assert batch["text"].shape == (2, 6)
    images = [(np.ones((3, 2, 5)), np.ones((1, 4))), (np.ones((3, 4, 1)), np.ones((2, 4)))]
    (pixels, sizes), (boxes, counts) = pad_collate(images, dim={0: (1, 2)}, with_lengths=True)
    assert (pixels.shape, sizes.tolist(), pixels.sum().item()) == ((2, 3, 4, 5), [[2, 5], [4, 1]], 42)
    assert (boxes.shape, counts.tolist()) == ((2, 2, 4), [1, 2])
    pad = functools.partial(pad_collate, [image for image, _ in images])
    with pytest.raises(ValueError, match=r"dim=\(-2, -1\)"):
        pad(dim=1)
    with pytest.raises(ValueError, match="3 dimensions"):
        pad(dim=3)
