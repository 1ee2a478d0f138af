"""Joins of shares, and the laps of `cycle`."""

import pytest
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
