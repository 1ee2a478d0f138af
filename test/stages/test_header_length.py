"""`len()` of a `header` warns when it is only a guess."""

import itertools

import pytest

from dataloader2 import DataLoader2
from datapipes.iter import IterableWrapper, mix

NUMBERS = IterableWrapper(range(10))


@pytest.mark.parametrize("wrap", [lambda pipe: pipe, DataLoader2])
@pytest.mark.parametrize(
    "pipe",
    [NUMBERS.filter(bool), NUMBERS.sharding_filter().filter(bool), NUMBERS.cycle().header(5).filter(bool)],
)
def test_a_guessed_length_warns(wrap, pipe):
    with pytest.warns(UserWarning, match=r"header\(100\) is unknown.*set_length"):
        assert len(wrap(pipe.header(100))) == 100


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrap", [lambda pipe: pipe, DataLoader2])
def test_an_input_that_is_long_enough_does_not(wrap):
    for pipe in (
        NUMBERS,
        NUMBERS.filter(bool).set_length(9),
        NUMBERS.filter(bool).cycle().sharding_filter().batch(2),
        mix({NUMBERS: 1}, stop="never").shuffle(buffer_size=2),
        IterableWrapper(itertools.count()),
    ):
        assert len(wrap(pipe.header(5))) == 5
