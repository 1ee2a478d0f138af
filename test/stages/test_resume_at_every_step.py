"""Every stage resumes at every step, and reads little to do so."""

import random

import pytest
from shaping_helpers import Calls, Planned, numbers, stream

from datapipes.iter import IterableWrapper, IterDataPipe, SampleMultiplexer, mix
from datapipes.testing import assert_resumes, same


async def negate(number):
    return -number


def noisy(item):
    return item, random.random()


def documents(pipe):
    return pipe.map(lambda n: list(range(n, n + n * 5 % 9)))


def letters():
    return IterableWrapper("abcd").shuffle()


class Copy(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


def joined(branches, join):
    return join(*branches)


def records(count):
    return numbers(1).flatmap(lambda _: range(count))


PIPES = {
    "repeat": lambda: stream(4).repeat(3),
    "add_index": lambda: stream(5).map(lambda n: {"n": n}).add_index(),
    "map_batches": lambda: stream(9).map_batches(lambda batch: map(noisy, batch[1:]), 4),
    "shuffled_flatmap": lambda: stream(6).shuffled_flatmap(lambda n: map(noisy, range(n)), buffer_size=4),
    "threadpool_map": lambda: stream(7).map(noisy).threadpool_map(str, scheduled_tasks=3, max_workers=2),
    "async": lambda: stream(5).async_map_batches(negate, 2),
    "async batches": lambda: stream(5).async_map_batches(negate, 2, flatten=False),
    "in_batch_shuffle": lambda: stream(14).batch(4).in_batch_shuffle(),
    "bucketbatch": lambda: stream(23).bucketbatch(2, True, 2, 2, sorted),
    "max_token_bucketize": lambda: documents(stream(20)).max_token_bucketize(12, buffer_size=4),
    "groupby": lambda: stream(20).shuffle(buffer_size=4).groupby(lambda n: n // 3, group_size=3),
    "mux": lambda: stream(6).mux(letters()),
    "mux_longest": lambda: stream(2).mux_longest(letters(), stream(6)),
    "zip_longest": lambda: stream(6).zip_longest(letters()),
    "zip_with_iter": lambda: stream(12).zip_with_iter(
        stream(12).shuffle(buffer_size=3), int, merge_fn=lambda a, b: noisy(a - b)
    ),
    "mix first": lambda: mix({stream(9): 2, letters(): 1}, "first"),
    "mix all": lambda: mix({stream(9): 1, letters(): 2}, "all"),
    "mix never": lambda: mix({stream(3): 1, letters(): 2}, "never").header(20),
    "SampleMultiplexer": lambda: SampleMultiplexer({stream(5): 1, letters(): 2}, seed=3),
    "pack": lambda: documents(stream(12)).pack(5),
    "pack padded": lambda: documents(stream(12)).pack(3, eos_id=-1, pad_id=0).shuffle(buffer_size=4),
    "split indexed": lambda: numbers(20).random_split({"a": 1, "b": 1}, 0, target="b").shuffle(),
    "split stream": lambda: stream(20).random_split({"a": 1, "b": 1}, 0, 20, "b"),
    "cache indexed": lambda: numbers(5).map(noisy).in_memory_cache().shuffle().cycle(2).map(noisy),
    "cache stream": lambda: stream(5).map(noisy).in_memory_cache().cycle(2).shuffle(buffer_size=3),
    "fork": lambda: joined(stream(9).shuffle().map(noisy).fork(3), lambda a, b, c: a.batch(2).zip(b)),
    "fork concat": lambda: joined(stream(5).shuffle().fork(2), lambda a, b: a.concat(b)),
    "fork prefetch": lambda: joined(stream(6).shuffle().fork(2), lambda a, b: a.prefetch(2).zip(b)),
    "fork, rewinding maps": lambda: joined(records(12).fork(2, 2), lambda a, b: a.map(noisy).zip(b.map(str))),
    "fork, users' pipes": lambda: joined(stream(9).shuffle().fork(2, 2), lambda a, b: Copy(a).zip(Copy(b))),
    "fork, groups": lambda: joined(
        stream(12).fork(2, 4), lambda a, b: a.groupby(bool, group_size=2).zip(b.groupby(bool, group_size=2))
    ),
    "fork, one cycled": lambda: joined(stream(7).shuffle().fork(2, 2), lambda a, b: a.cycle().zip(b)),
    "demux": lambda: joined(
        stream(14).demux(2, lambda _: random.random() < 0.3), lambda a, b: a.mux_longest(b)
    ),
    "demux concat": lambda: joined(
        stream(12).demux(2, lambda n: n % 5 == 0, False, 3), lambda a, b: a.concat(b)
    ),
    "demux mix": lambda: joined(
        stream(8).demux(2, lambda n: n % 2), lambda a, b: mix({a: 3, b: 1}, "never")
    ).header(16),
    "round_robin": lambda: joined(
        stream(11).round_robin_demux(2), lambda a, b: a.shuffle(buffer_size=3).mux(b)
    ),
    "unzip": lambda: joined(stream(6).map(noisy).unzip(2), lambda a, b: b.zip(a)),
}


@pytest.mark.filterwarnings("ignore:Branch 1 of fork")
@pytest.mark.parametrize("name", PIPES)
def test_resumes_at_every_step(name):
    assert len(assert_resumes(PIPES[name])) > 2


@pytest.mark.parametrize(
    ("build", "bound"),
    [
        (lambda pipe: documents(pipe).pack(16), 12),
        (lambda pipe: mix({pipe: 3, letters(): 1}, "never").header(3500), 1),
        (lambda pipe: pipe.bucketbatch(4, batch_num=5), 40),
        (lambda pipe: pipe.max_token_bucketize(50, lambda n: n % 9, buffer_size=20), 1100),
        (lambda pipe: pipe.groupby(lambda n: n // 4, group_size=4), 8),
        (lambda pipe: pipe.zip_with_iter(numbers(3000), int), 1),
        (lambda pipe: pipe.shuffled_flatmap(lambda n: [n], buffer_size=10), 20),
        (lambda pipe: pipe.in_memory_cache(), 1),
        (lambda pipe: pipe.random_split({"a": 9, "b": 1}, 0, 3000, "a"), 5),
        (lambda pipe: joined(pipe.fork(2), lambda a, b: a.zip(b)), 1),
    ],
)
def test_a_late_resume_reads_little(build, bound):
    calls = Calls()
    pipe = build(stream(3000).map(calls))
    whole, first = Planned(pipe).read(), Planned(pipe)
    step = len(first.read(count=len(whole) * 9 // 10))
    calls.seen.clear()
    assert same(Planned(pipe).read(first.position, 1), whole[step : step + 1])
    assert len(calls.seen) <= bound


@pytest.mark.filterwarnings("ignore:Branch 1 of fork")
@pytest.mark.parametrize(
    "join",
    [
        lambda a, b: a.map(noisy).zip(b.map(str)),
        lambda a, b: Copy(a).zip(Copy(b)),
        lambda a, b: Copy(a).zip(b),
        lambda a, b: a.zip(Copy(b)),
        lambda a, b: a.cycle().zip(b),
    ],
)
def test_refilling_a_branch_is_no_overflow(join):
    planned = Planned(join(*records(400).shuffle(buffer_size=7).fork(2, buffer_size=2)))
    whole = planned.read()
    assert planned.read(count=250) + planned.read(planned.position) == whole and len(whole) == 400
