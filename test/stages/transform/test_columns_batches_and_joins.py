"""What the column, batch, join and concurrent stages give, and what they refuse."""

import asyncio
import threading

import pytest
from shaping_helpers import Planned, numbers, stream
from torch.utils.data import RandomSampler

from datapipes.iter import IterableWrapper, Sampler
from datapipes.map import SequenceWrapper

W = IterableWrapper
ROW, RECORD = W([(1, 2, 3)]), W([{"a": 1, "b": 2, "c": 3}])
WORDS = W(["1", "11", "1", "1111", "111", "1", "11", "11", "111"])


async def tens(number, units=0):
    await asyncio.sleep(0)
    return 10 * number + units


def mod3(number):
    return number % 3


@pytest.mark.parametrize(
    ("pipe", "expected"),
    [
        (ROW.drop(1), [(1, 3)]),
        (ROW.drop([0, -1]), [(2,)]),
        (RECORD.drop("a"), [{"b": 2, "c": 3}]),
        (ROW.slice(0, 3, 2), [(1, 3)]),
        (ROW.slice([2, 0]), [(1, 3)]),
        (RECORD.slice("a"), [{"a": 1}]),
        (W([(1, (2, 3), [4, [5]], "ab")]).flatten(), [(1, 2, 3, 4, [5], "ab")]),
        (W([[(1,), (2, 3)]]).flatten(0), [[1, (2, 3)]]),
        (W([{"a": {"x": 1}, "b": {"c": 2}}]).flatten("b"), [{"a": {"x": 1}, "c": 2}]),
        (W([[{"a": 1, "b": 2}, {"b": 4, "a": 3}]]).rows2columnar(), [{"a": [1, 3], "b": [2, 4]}]),
        (W([[{"a": 1, "b": 2}]]).rows2columnar(["a"]), [{"a": [1]}]),
        (W([{}, {}]).add_index("n"), [{"n": 0}, {"n": 1}]),
        (W([(1, 2, 3), (4, 5, 6)]).map_batches(lambda b: [b], 2, [0, 2]), [[[1, 3], [4, 6]]]),
        (W([(1, 2), (4, 5)]).map_batches(reversed, 2, 1), [5, 2]),
        (ROW.threadpool_map(str, 1), [(1, "2", 3)]),
        (ROW.async_map_batches(tens, 2, [0, 1]), [(12, 3)]),
        (numbers(3).async_map_batches(tens, 2, flatten=False), [[0, 10], [20]]),
        (W("abcde").mux(stream(2)), ["a", 0, "b", 1]),
        (W("abcde").mux(numbers(2)).shuffle().set_shuffle(False).sharding_filter(), ["a", 0, "b", 1]),
        (numbers(1).mux_longest(W("abc"), W("XY")), [0, "a", "X", "b", "Y", "c"]),
        (numbers(1).zip_longest(W("ab"), fill_value=9), [(0, "a"), (9, "b")]),
        (W("ab").zip_with_iter(W("ba"), str, keep_key=True), [("a", ("a", "a")), ("b", ("b", "b"))]),
        (W("ab").zip_with_map(SequenceWrapper({"a": 1, "b": 2}), str, lambda a, b: a * b), ["a", "bb"]),
        (numbers(3).shuffled_flatmap(lambda n: [n] * 2).set_shuffle(False), [0, 0, 1, 1, 2, 2]),
        (numbers(10).groupby(mod3, buffer_size=4), [[0, 3], [1, 4], [2, 5], [6, 9], [7], [8]]),
        (numbers(5).groupby(mod3, group_size=2, keep_key=True), [(0, [0, 3]), (1, [1, 4]), (2, [2])]),
        (
            WORDS.max_token_bucketize(4, buffer_size=4),
            [["1", "1", "1"], ["11", "11"], ["11"], ["111"], ["111"], ["1111"]],
        ),
        (W([4, 3, 2, 1]).bucketbatch(2, sort_key=sorted).set_shuffle(False), [[1, 2], [3, 4]]),
    ],
)
def test_output_and_length(pipe, expected):
    assert [*iter(pipe)] == expected == Planned(pipe).read()
    try:
        length = len(pipe)
    except TypeError:
        return
    assert length == len(expected)


@pytest.mark.parametrize(
    ("use", "error", "text"),
    [
        (lambda: W([1]).drop(0), TypeError, "tuples, lists or dicts"),
        (lambda: RECORD.slice(0, 2), TypeError, "list of keys"),
        (lambda: W([{"a": 1, "b": {"a": 2}}]).flatten(), ValueError, "'a'.* twice"),
        (lambda: W([[{"a": 1}, {"a": 2, "b": 3}]]).rows2columnar(), ValueError, "Row 1"),
        (lambda: W([[(1, 2)]]).rows2columnar(["a"]), ValueError, "column_names"),
        (lambda: ROW.add_index(), TypeError, "enumerate"),
        (lambda: ROW.repeat(0), ValueError, "times"),
        (lambda: ROW.map_batches(lambda b: {"x": b}, 2), TypeError, "list of items"),
        (lambda: numbers(4).bucketbatch(2, sort_key=len), ValueError, "key=len"),
        (lambda: WORDS.max_token_bucketize(5, max_len=9), ValueError, "max_len"),
        (lambda: numbers(10).groupby(mod3, buffer_size=4, group_size=3), RuntimeError, "drop_remaining"),
        (lambda: numbers(3).in_batch_shuffle(), TypeError, "after batch"),
        (lambda: W("ab").zip_with_iter(W("a"), str), BufferError, "'b'"),
        (lambda: W("ab").zip_with_iter(W("bba"), str), ValueError, "'b' twice"),
        (lambda: W("z").zip_with_map({"a": 1}, str), KeyError, "'z'"),
        (lambda: W("z").zip_with_map(W("z"), str), TypeError, "to_map_datapipe"),
        (lambda: ROW.async_map_batches(str, 2), TypeError, "async def"),
        (lambda: ROW.threadpool_map(str, typo=1), TypeError, "typo"),
        (lambda: ROW.threadpool_map(lambda _: next(iter(()))), RuntimeError, "StopIteration"),
    ],
)
def test_refusals(use, error, text):
    with pytest.raises(error, match=text):
        list(use())


def test_repeats_are_independent():
    assert list(W([[0]]).repeat(3).map(lambda row: row.append(1) or row)) == [[0, 1]] * 3


def test_sampler_is_seeded_by_the_pass():
    planned = Planned(Sampler(numbers(20), RandomSampler))
    assert planned.read() == planned.read() != planned.read(seed=1)
    assert sorted(planned.read()) == list(range(20))


@pytest.mark.parametrize(
    "pipe",
    [
        numbers(40).batch(10).in_batch_shuffle().unbatch(),
        numbers(40).bucketbatch(3, batch_num=4, bucket_num=2, sort_key=sorted).unbatch(),
        numbers(4).shuffled_flatmap(lambda n: range(10 * n, 10 * n + 10)),
    ],
)
def test_shuffles_follow_the_seed_and_lose_nothing(pipe):
    planned = Planned(pipe)
    assert planned.read() == planned.read() != planned.read(seed=1)
    assert sorted(planned.read()) == list(range(40))


def test_padded_batches_stay_within_the_budget():
    sizes = [1 + n * 7919 % 13 for n in range(2500)]
    sizes[17] = 60
    pipe = W(sizes).max_token_bucketize(64, int, buffer_size=50, include_padding=True)
    batches = list(pipe)
    assert max(len(batch) * max(batch) for batch in batches) <= 64
    assert sorted(size for batch in batches for size in batch) == sorted(sizes)


def test_rounds_of_max_token_bucketize_leave_no_short_batch():
    assert set(map(len, W([1] * 2800).max_token_bucketize(7, int, buffer_size=5))) == {7}


def test_drops_are_counted():
    too_long = Planned(WORDS.max_token_bucketize(3, min_len=2, max_len=3))
    too_long.read()
    short_batch = Planned(numbers(10).bucketbatch(4, drop_last=True))
    small_groups = Planned(numbers(10).groupby(mod3, buffer_size=4, group_size=3, drop_remaining=True))
    assert (len(short_batch.read()), small_groups.read()) == (2, [[7], [8]])
    assert (too_long.dropped, short_batch.dropped, small_groups.dropped) == (4, 2, 8)


def test_zip_with_iter_forgets_references_that_no_item_needs():
    assert list(W("ad").zip_with_iter(W("bcda"), str, buffer_size=2)) == [("a", "a"), ("d", "d")]


def test_threads_overlap():
    together = threading.Barrier(4)
    pipe = numbers(8).threadpool_map(lambda n: (together.wait(10), n)[1], max_workers=4)
    assert list(pipe) == list(range(8))


def test_coroutines_overlap_up_to_the_limit_even_inside_a_running_loop():
    running, peak = set(), []

    async def fetch(number):
        running.add(number)
        peak.append(len(running))
        while max(peak) < 3:
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        running.remove(number)
        return number

    async def main():
        return list(numbers(20).async_map_batches(fetch, 10, max_concurrency=3))

    assert asyncio.run(main()) == list(range(20))
    assert max(peak) == 3


@pytest.mark.parametrize("upstream", [True, False])
def test_items_before_a_failure_are_delivered(upstream):
    def fail(number):
        return number // (number != 3)

    pipe = numbers(9).map(fail).threadpool_map(int) if upstream else numbers(9).threadpool_map(fail)
    items = iter(pipe)
    assert [next(items) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(ZeroDivisionError) as caught:
        next(items)
    assert "map(fail), on index 3" in caught.value.__notes__[0]


def test_an_abandoned_pass_ends_its_threads():
    before = set(threading.enumerate())
    items = iter(numbers(999).threadpool_map(int, max_workers=2).async_map_batches(tens, 4))
    next(items)
    started = set(threading.enumerate()) - before
    del items
    for thread in started:
        thread.join(10)
    assert started and not any(thread.is_alive() for thread in started)
