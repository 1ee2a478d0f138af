"""The rows of a `random_split` part, however they are found, against the rule that defines them."""

from itertools import islice

import numpy as np
import pytest

from datapipes._random.permutation import Permutation
from datapipes._random.seeds import derive
from datapipes._stages.order import split_rows
from datapipes._stages.order.split_rows import SplitRows
from datapipes.iter import IterableWrapper


def by_the_rule(total, key, places, rows=None):
    found = Permutation(total, key)(np.arange(rows or total))
    return np.flatnonzero((found >= places.start) & (found < places.stop))


@pytest.mark.parametrize("total", [1, 300, 4097, 100_003])
@pytest.mark.parametrize("span", [(0, 1), (0, 0.8), (0.1, 0.9), (0.3, 0.5), (0.99, 1)])
@pytest.mark.parametrize("listed_up_to", [-1, 10**6])
def test_any_way_of_asking_gives_the_same_rows(monkeypatch, total, span, listed_up_to):
    monkeypatch.setattr(split_rows, "_LISTED_UP_TO", listed_up_to)
    places = range(int(span[0] * total), int(span[1] * total))
    expected = by_the_rule(total, 7, places)
    numbers = np.arange(len(expected))
    for order in (numbers, np.random.default_rng(0).permutation(numbers)):
        rows = SplitRows(total, 7, places)
        blocks = [block for block in np.array_split(order, 40) if len(block)]
        assert all(np.array_equal(rows(block), expected[block]) for block in blocks)


@pytest.mark.parametrize("length", [5000, 10**9 + 7, 2**63 - 1])
def test_the_inverse_undoes_the_permutation(length):
    permutation, positions = Permutation(length, 5), np.r_[0:2000, length - np.arange(1, 2000)]
    assert np.array_equal(permutation.inverse(permutation(positions)), positions)


def test_a_part_of_a_billion_rows_starts_without_looking_at_the_rest():
    train, _ = IterableWrapper(range(10**9)).random_split({"train": 8, "valid": 2}, seed=0)
    expected = by_the_rule(10**9, derive(0), range(8 * 10**8), rows=200)
    assert list(islice(train, 100)) == expected[:100].tolist()


def test_many_parts_are_each_worked_out_once(monkeypatch):
    inverse, sizes = Permutation.inverse, []
    monkeypatch.setattr(Permutation, "inverse", lambda self, x: sizes.append(len(x)) or inverse(self, x))
    first, *others = IterableWrapper(range(30_000)).random_split(dict.fromkeys(range(7), 1), seed=0)
    assert sorted(first.concat(*others).shuffle()) == list(range(30_000)) and sum(sizes) == 30_000
