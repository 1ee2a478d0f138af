"""The permutation and the seeds. The golden values are part of the state format: never update them."""

import random
import zlib
from collections import Counter

import numpy as np
import pytest
import torch
from conformance import assert_same, global_generators

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes._random import global_rng
from datapipes._random.permutation import Permutation
from datapipes._random.seeds import derive, generator
from datapipes.iter import IterableWrapper


@pytest.mark.parametrize("length", sorted({2**k + d for k in range(1, 19) for d in (-1, 0, 1)}))
def test_permutation_is_a_bijection(length):
    positions = np.arange(length)
    assert np.array_equal(np.sort(Permutation(length, derive(length))(positions)), positions)


def test_permutation_of_a_huge_range_stays_inside_it():
    values = Permutation(10**12 + 1, 5)(np.arange(10**12 - 9999, 10**12 + 1))
    assert len(set(values.tolist())) == 10_000
    assert 0 <= values.min() < 10**10 and 99 * 10**10 < values.max() <= 10**12


@pytest.mark.parametrize(
    ("length", "golden"),
    [(4097, 4204111426), (65536, 1980167089), (1000003, 550888413), (2**30, 3481387575), (2**62, 4003372452)],
)
def test_the_permutation_is_the_same_however_many_positions_are_asked_at_once(length, golden):
    positions = np.arange(min(length, 70_000))
    whole, permutation = Permutation(length, 7)(positions), Permutation(length, 7)
    assert zlib.crc32(whole.astype("<i8").tobytes()) == golden
    parts = [permutation(part) for part in np.split(positions, [1, 30, 60, 500, 4000])]
    assert np.array_equal(np.concatenate(parts), whole)


def chi_square_is_ordinary(counts):
    counts = np.asarray(counts, float).ravel()
    statistic, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), len(counts) - 1
    return statistic < freedom + 4 * (2 * freedom) ** 0.5


def test_all_orders_of_a_small_range_are_equally_likely():
    orders = Counter(tuple(Permutation(4, derive(key))(np.arange(4))) for key in range(6000))
    assert len(orders) == 24
    assert chi_square_is_ordinary(list(orders.values()))


@pytest.mark.parametrize("length", [4097, 2**16 - 1])
def test_large_permutations_are_uniform_and_neighbours_are_independent(length):
    pairs = np.array([Permutation(length, derive(key))(np.array([0, 1])) for key in range(2000)])
    assert chi_square_is_ordinary(np.histogram2d(*pairs.T, bins=8, range=[[0, length]] * 2)[0])
    order = Permutation(length, 1)(np.arange(length))
    assert chi_square_is_ordinary(np.histogram2d(order[1:], order[:-1], bins=16)[0])
    assert chi_square_is_ordinary(np.bincount((order[1:] - order[:-1]) % length % 64))


def draws(_):
    return [random.getrandbits(16), int(np.random.randint(2**16)), int(torch.randint(2**16, ()))]


def golden():
    def read(pipe):
        loader = DataLoader2(pipe, seed=3)
        loader.set_epoch(2)
        return list(loader)

    source = IterableWrapper(range(8))
    lanes = source.sharding_filter(lanes=2).flatmap(lambda n: [n])
    return {
        "derive": [derive(0), derive(1, 2, 3)],
        "generator": generator(1, 2).bit_generator.random_raw(2).tolist(),
        "sorted": Permutation(10, 1)(np.arange(10)).tolist(),
        "feistel": Permutation(10**10, 1)(np.arange(3)).tolist(),
        "shuffle": read(source.shuffle().cycle(2)),
        "window": read(lanes.shuffle(buffer_size=3)),
        "random_map": read(
            source.header(3).sharding_filter().random_map(lambda _, r: r.bit_generator.random_raw() >> 48)
        ),
        "global, items": read(source.header(2).sharding_filter().map(draws)),
        "global, lanes": read(lanes.map(draws))[:3],
    }


GOLDEN = {
    "derive": [8493733112532773764, 3034334815109854690],
    "generator": [2767395183048917688, 13337618098021144614],
    "sorted": [9, 0, 5, 4, 8, 1, 2, 6, 7, 3],
    "feistel": [4237863186, 8109493596, 1940644321],
    "shuffle": [4, 6, 7, 5, 0, 3, 2, 1, 2, 3, 6, 4, 0, 7, 1, 5],
    "window": [4, 5, 2, 1, 0, 3, 6, 7],
    "random_map": [24860, 37626, 63132],
    "global, items": [[45647, 25677, 16023], [47773, 52255, 19828]],
    "global, lanes": [[38756, 51070, 20512], [52226, 51464, 15833], [47292, 54662, 36530]],
}


@pytest.mark.parametrize("raw", [True, False])
def test_golden_values(raw, monkeypatch):
    if not raw:
        monkeypatch.setattr(global_rng, "_checked_gauss_offset", lambda: None)
    assert golden() == GOLDEN


@pytest.mark.parametrize("raw", [True, False])
def test_the_callers_generators_are_untouched_with_spare_normals_too(raw, monkeypatch):
    if raw:
        assert type(global_rng.state_access()) is not global_rng.PublicState
    else:
        monkeypatch.setattr(global_rng, "_checked_gauss_offset", lambda: None)
    pipe = (
        IterableWrapper(range(70)).sharding_filter().flatmap(lambda _: (np.random.randn() for _ in range(3)))
    )
    loader = DataLoader2(pipe.map(lambda x: x + random.gauss(0, 1) + torch.randn(()).item()), seed=0)
    np.random.randn(), random.gauss(0, 1)
    before = global_generators()
    quiet = list(loader)
    assert_same(global_generators(), before, "generators")
    loader.set_epoch(0)
    assert [x for x in loader if draws(None)] == quiet


def test_no_draw_repeats_over_workers_and_epochs():
    pipe = IterableWrapper(range(200)).sharding_filter().map(lambda _: np.random.random()).batch(4)
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(4), seed=0) as loader:
        values = [value for _ in range(3) for batch in loader for value in batch]
    assert len(set(values)) == 600


def test_laps_and_random_stages_differ():
    laps = list(DataLoader2(IterableWrapper(range(20)).shuffle().cycle(2), seed=0))
    assert laps[:20] != laps[20:] and sorted(laps[:20]) == sorted(laps[20:]) == list(range(20))
    pipe = IterableWrapper([()] * 10).random_map(add_draw).random_map(add_draw).cycle(2)
    assert len({value for pair in DataLoader2(pipe, seed=0) for value in pair}) == 40


def add_draw(item, rng):
    return (*item, rng.random())


def test_a_samples_generator_can_be_kept_and_can_spawn():
    kept = list(DataLoader2(IterableWrapper(range(3)).random_map(lambda _, rng: rng), seed=0))
    assert len({child.random() for rng in kept for child in (rng, *rng.spawn(2))}) == 9


def test_first_global_draws_of_neighbouring_samples_are_uniform_and_independent():
    values = np.array(list(DataLoader2(IterableWrapper(range(4000)).sharding_filter().map(draws), seed=0)))
    for left, right in [(values[1:, i], values[:-1, j]) for i in range(3) for j in range(3)] + [values.T[:2]]:
        assert chi_square_is_ordinary(np.histogram2d(left, right, bins=8)[0])
        assert chi_square_is_ordinary(np.bincount(left % 8 * 8 + right % 8))
