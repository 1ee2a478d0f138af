"""`random_split` never overlaps, and `in_memory_cache` never changes a stream."""

import io
import random

import numpy as np
import pytest
from shaping_helpers import Calls, Planned, numbers, stream
from torch.utils.data import RandomSampler

from datapipes.iter import IterableWrapper, Sampler, mix

HALVES = {"train": 1, "valid": 1}


@pytest.mark.parametrize("total", [0, 1, 10, 5000])
def test_splits_divide_the_rows_alike_with_and_without_an_index(total):
    weights = {"a": 0.7, "b": 0.2, "c": 0.1, "none": 0}
    splits = numbers(total).random_split(weights, 5)
    parts = [list(split) for split in splits]
    assert sorted(row for part in parts for row in part) == list(range(total))
    assert list(map(len, parts)) == list(map(len, splits)) == [round(total * w) for w in weights.values()]
    assert [Planned(split).read(seed=9) for split in stream(total).random_split(weights, 5, total)] == parts


def test_the_seed_picks_the_split():
    one, two = (list(numbers(40).random_split(HALVES, seed, target="valid")) for seed in (1, 2))
    assert one != two == list(numbers(40).random_split(HALVES, 1, target="valid").override_seed(2))


def test_a_skipped_row_does_not_move_the_others():
    flaky = numbers(40).map(lambda n: n // (n != 3), on_error="skip").random_split(HALVES, 0, 40)
    for damaged, whole in zip(flaky, numbers(40).random_split(HALVES, 0)):
        assert list(damaged) == [row for row in whole if row != 3]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (numbers(8).shuffle().map(str), r"shuffle\(\).*after random_split"),
        (numbers(8).sharding_filter(), r"sharding_filter\(\).*Shard after"),
        (mix({numbers(4): 1, numbers(4): 1}), "mix"),
        (numbers(8).batch(4).in_batch_shuffle().unbatch(), "in_batch_shuffle"),
        (numbers(8).random_map(lambda n, rng: rng.random()).filter(bool), "random_map"),
        (Sampler(numbers(8), RandomSampler), "RandomSampler"),
        (IterableWrapper(set("abcdefgh")), "Sort it"),
    ],
)
def test_a_moving_order_is_refused(source, text):
    with pytest.raises(ValueError, match=text):
        Planned(source.random_split(HALVES, 0, 8, "train"))


def test_plain_loops_refuse_a_shuffle_too():
    with pytest.raises(ValueError, match="shuffle"):
        list(numbers(8).shuffle().random_split(HALVES, 0)[0])
    harmless = numbers(8).shuffle().set_shuffle(False).random_map(lambda n, rng: n)
    assert len(Planned(harmless.random_split(HALVES, 0)[0]).read()) == 4


def test_split_arguments():
    with pytest.raises(TypeError, match="total_length="):
        stream(8).random_split(HALVES, 0)
    with pytest.raises(ValueError, match="more than total_length=4"):
        list(numbers(8).random_split(HALVES, 0, 4, "train"))
    with pytest.raises(KeyError, match="valid"):
        numbers(8).random_split(HALVES, 0, target="test")


@pytest.mark.parametrize("source", [numbers, stream])
def test_a_cache_reads_once_and_later_shuffles_go_on(source):
    calls = Calls()
    planned = Planned(source(20).map(calls).in_memory_cache().shuffle())
    first, second = planned.read(seed=1), planned.read(seed=2)
    assert first != second and sorted(first) == sorted(second) == sorted(calls.seen)


@pytest.mark.parametrize("source", [numbers, stream])
def test_a_warm_cache_gives_what_a_cold_one_gives(source):
    def noisy(item):
        return item, random.random()

    pipe = source(20).map(noisy).in_memory_cache().shuffle().map(noisy)
    warm = Planned(pipe)
    warm.read(seed=1)
    whole = warm.read(seed=2)
    assert whole == Planned(pipe).read(seed=2)
    assert warm.read(count=7, seed=2) + Planned(pipe).read(warm.position, seed=2) == whole


@pytest.mark.parametrize("source", [numbers, stream])
def test_each_lane_has_its_own_cache(source):
    planned = Planned(source(6).sharding_filter().in_memory_cache())
    for _ in range(2):
        assert [planned.read(lane=lane, lanes=2) for lane in range(2)] == [[0, 2, 4], [1, 3, 5]]


def test_a_shuffle_before_the_cache_is_not_frozen():
    with pytest.warns(UserWarning, match="Put the cache before"):
        planned = Planned(numbers(20).shuffle().in_memory_cache())
    assert planned.read(seed=1) != planned.read(seed=2)


@pytest.mark.parametrize("source", [numbers, stream])
def test_later_stages_cannot_change_the_cache(source):
    def spoil(row):
        row["x"] += 1
        return int(row["x"][0])

    pipe = source(3).map(lambda n: {"x": np.array([n])}).in_memory_cache().map(spoil)
    assert list(pipe) == list(pipe) == list(pipe) == [1, 2, 3]


def test_an_abandoned_pass_is_not_taken_for_a_whole_one():
    pipe = stream(5).in_memory_cache()
    next(iter(pipe))
    assert list(pipe) == list(pipe) == list(range(5))


def test_size_counts_the_items_own_bytes():
    def third_of_a_mib(_):
        return np.zeros(2**20 // 3, np.uint8)

    calls = Calls()
    pipe = numbers(5).map(calls).map(third_of_a_mib).in_memory_cache(1)
    assert len(list(pipe)) == len(list(pipe)) == 5 and calls.seen[5:] == [3, 4]
    pipe = stream(5).map(third_of_a_mib).in_memory_cache(1)
    with pytest.warns(UserWarning, match="too small"):
        assert len(list(pipe)) == len(list(pipe)) == 5


def test_open_files_are_not_cached():
    with pytest.raises(TypeError, match="Read it first"):
        list(stream(1).map(lambda _: ("name", io.BytesIO(b"x"))).in_memory_cache())
