"""Joins of shares, and the laps of `cycle`."""

import pytest
from conformance import SERVICES, check_promises
from shaping_helpers import in_two_lanes, read

from dataloader2 import DataLoader2
from datapipes.iter import IterableWrapper, IterDataPipe


@pytest.mark.parametrize("join", ["zip", "zip_longest"])
def test_rows_that_are_sharded_by_row_group_are_not_paired_with_other_shares(tmp_path, join):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def rows(size):
        parquet.write_table(arrow.table({"x": range(8)}), path := tmp_path / f"{size}", row_group_size=size)
        return IterableWrapper([path]).read_parquet()

    for other in (rows(3).sharding_filter(lanes=2), in_two_lanes(8)):
        with pytest.raises(ValueError, match="Parquet row groups"):
            read(getattr(rows(2).sharding_filter(lanes=2), join)(other))
    pairs = [({"x": x}, {"x": x}) for x in range(8)]
    assert read(getattr(rows(2), join)(rows(3)).sharding_filter(lanes=2)) == [pairs]
    (forked,) = read(getattr(IterDataPipe, join)(*rows(2).sharding_filter(lanes=2).fork(2)))
    assert sorted(forked, key=lambda pair: pair[0]["x"]) == pairs


def test_a_cycled_branch_matches_its_sibling_on_the_first_lap():
    left, right = IterableWrapper(range(20)).shuffle().fork(2)
    pairs = list(DataLoader2(left.zip(right.cycle()), seed=0))
    assert sorted(pairs) == [(n, n) for n in range(20)] != pairs


def test_nested_laps_all_differ():
    items = list(DataLoader2(IterableWrapper(range(20)).shuffle().cycle(3).cycle(3), seed=0))
    assert len({tuple(items[start : start + 20]) for start in range(0, 180, 20)}) == 9


@pytest.mark.filterwarnings("ignore:This pipeline has no sharding point")
@pytest.mark.parametrize("join", ["zip", "zip_longest"])
@pytest.mark.parametrize("shard", [lambda pipe: pipe, lambda pipe: pipe.sharding_filter(lanes=2)])
def test_a_skipped_sample_takes_its_partners_along(join, shard):
    def pairs():
        numbers = shard(IterableWrapper("01x34y6")).map(int, on_error="skip")
        return getattr(numbers, join)(shard(IterableWrapper(range(7))))

    wanted = [(n, n) for n in (0, 1, 3, 4, 6)]
    assert list(pairs()) == sorted(check_promises(pairs, {"threads": SERVICES["2 threads"]})[0]) == wanted
    with DataLoader2(pairs()) as loader:
        assert (len(list(loader)), loader.stats().skipped, loader.stats().dropped) == (5, 2, 2)


def test_inputs_that_lose_the_same_samples_in_other_ways_still_match():
    numbers = IterableWrapper("01x34").map(int, on_error="skip")
    wanted = [(n, n) for n in (0, 1, 3, 4)]
    assert list(numbers.zip(numbers)) == list(numbers.zip(numbers.batch(2).unbatch())) == wanted
    assert list(numbers.filter(bool).zip([1, 3, 4])) == wanted[1:]
