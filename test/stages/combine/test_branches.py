"""Branches share one pass, in plain loops, under a loader and on threads."""

import pickle

import pytest
from shaping_helpers import Calls, Planned, numbers, stream
from torch.utils.data import DataLoader

from datapipes.iter import IterableWrapper


def aligned(pairs, count):
    pairs = list(pairs)
    return all(a == b for a, b in pairs) and sorted(a for a, _ in pairs) == list(range(count))


def test_plain_loops_share_each_pass():
    calls = Calls()
    a, b = numbers(30).shuffle().map(calls).fork(2)
    first, second = list(zip(a, b)), list(zip(b, a))
    assert aligned(first, 30) and aligned(second, 30) and first != second
    assert list(a) == list(b)
    assert len(calls.seen) == 90


def test_a_pass_outlives_the_loop_that_began_it():
    a, b = numbers(30).shuffle().prefetch(2).fork(2)
    start, whole = list(a.header(3)), list(b)
    assert whole[:3] == start and len(whole) == 30


def test_a_peek_never_misaligns():
    a, b = numbers(30).shuffle().fork(2)
    for pairs in (lambda: zip(a, b), lambda: b.zip(a)):
        next(iter(a))
        assert aligned(pairs(), 30)
    next(iter(a))
    with pytest.raises(RuntimeError, match="Start branch 0 first"):
        list(zip(b, a))


@pytest.mark.parametrize("read", [list, lambda pipe: Planned(pipe).read()])
def test_prefetch_on_both_sides(read):
    calls = Calls()
    a, b = stream(1500).shuffle().map(calls).prefetch(4).fork(2, 50)
    assert aligned(read(a.prefetch(8).zip(b.prefetch(8))), 1500)
    assert len(calls.seen) == 1500


@pytest.mark.parametrize("read", [list, lambda pipe: Planned(pipe).read()])
@pytest.mark.parametrize(
    "join", [lambda a, b: a.concat(b), lambda a, b: a.batch(20).prefetch(2).zip(b.prefetch(2))]
)
def test_an_overflow_names_the_lagging_branch(read, join):
    with pytest.raises(BufferError, match=r"Branch 1 of fork\(\).*buffer_size=5"):
        read(join(*numbers(99).fork(2, 5)))


def test_the_buffer_holds_exactly_its_size():
    for size in (5, -1):
        assert [list(branch) for branch in numbers(5).fork(2, size)] == [list(range(5))] * 2
    with pytest.raises(BufferError):
        list(numbers(6).fork(2, 5)[0])


def test_a_loader_buffers_nothing_for_an_absent_branch():
    even, _ = numbers(99).demux(2, lambda n: n % 2, buffer_size=1)
    assert Planned(even).read() == list(range(0, 99, 2))


def test_every_branch_meets_a_failure():
    a, b = numbers(5).map(lambda n: n // (n != 2)).fork(2)
    for branch in (a, b):
        with pytest.raises(ZeroDivisionError):
            list(branch)


def test_copies():
    a, b = IterableWrapper([[[0]]]).fork(2, copy="deep")
    assert list(a.map(lambda row: row[0].append(1)).zip(b)) == [(None, [[0]])]
    with pytest.raises(ValueError, match="shallow"):
        a.fork(2, copy=True)


def test_demux_answers():
    def classify(number):
        return None if number > 2 else number % 2

    assert [list(branch) for branch in numbers(5).demux(2, classify, drop_none=True)] == [[0, 2], [1]]
    with pytest.raises(ValueError, match="drop_none=True"):
        list(numbers(5).demux(2, classify)[0])
    with pytest.raises(ValueError, match="0 to 1, got 2"):
        list(numbers(5).demux(2, int)[0])


def test_lengths_and_skipped_columns():
    assert [len(branch) for branch in numbers(5).round_robin_demux(2)] == [3, 2]
    columns = IterableWrapper([(1, 2, 3)]).unzip(3, columns_to_skip=[1])
    assert [(len(column), list(column)) for column in columns] == [(1, [1]), (1, [3])]
    with pytest.raises(ValueError, match="columns_to_skip"):
        numbers(1).unzip(1, columns_to_skip=[0])


def test_an_open_pass_is_not_pickled():
    a, b = numbers(4).fork(2)
    next(iter(a))
    assert aligned(pickle.loads(pickle.dumps(b.zip(a))), 4)


def test_under_torchs_loader():
    a, b = numbers(12).shuffle().sharding_filter().fork(2)
    next(iter(a))
    assert aligned(DataLoader(b.zip(a), batch_size=None, num_workers=2), 12)
