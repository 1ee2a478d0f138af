"""A pipeline whose stages change between save and load continues exactly, or is refused."""

import functools
import json
import random
from collections import Counter
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from ranks import run_ranks
from saved_states import flat, in_format, loader_of, resume, save

from dataloader2 import DataLoader2, DistributedReadingService, SequentialReadingService
from dataloader2 import MultiProcessingReadingService as Processes
from dataloader2 import ThreadedReadingService as Threads
from datapipes import GroupStage
from datapipes.iter import IterableWrapper, IterDataPipe, mix

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
formats = pytest.mark.parametrize("version", [1, 3])


class Stream:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def same(item):
    return item


def refusal(pipe, state):
    loader = loader_of(pipe)
    with pytest.raises(ValueError) as raised:
        loader.load_state_dict(state)
    return str(raised.value)


# Each takes the stage that may fail.
CRASHING = {
    "collated": lambda load: load(numbers().shuffle().sharding_filter()).batch(10).collate(),
    "mapped batches": lambda load: load(numbers().shuffle().sharding_filter()).batch(10).collate().map(same),
    "counted": lambda load: load(numbers().shuffle().sharding_filter()).batch(10).collate().header(99),
    "unsharded": lambda load: load(numbers().shuffle()).batch(10).collate(),
    "streamed": lambda load: load(IterableWrapper(Stream(range(100))).sharding_filter()).batch(10).collate(),
    "before the shuffle": lambda load: load(numbers()).shuffle().sharding_filter().batch(10),
    "before a lane's shuffle": lambda load: load(numbers().sharding_filter(lanes=2)).shuffle().batch(10),
    "before a buffer": lambda load: load(numbers().sharding_filter(lanes=2)).shuffle(buffer_size=7).batch(10),
}


def numbers():
    return IterableWrapper(range(100))


def failing_on(bad, **options):
    def load(n):
        if n in bad:
            raise OSError(n)
        return n

    return lambda pipe: pipe.map(load, **options)


@formats
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", CRASHING)
def test_a_run_that_died_on_a_bad_sample_resumes_with_on_error(name, workers, version):
    make = CRASHING[name]
    order = flat(save(make(failing_on([])), 0)[2])
    bad = order[73]
    seen = []
    with loader_of(make(failing_on([bad])), workers) as loader:
        with pytest.raises(OSError):
            seen.extend(loader)
        state = in_format(version, loader.state_dict())
    mended = make(failing_on([bad], on_error="skip"))
    with loader_of(mended, workers) as loader:
        loader.load_state_dict(state)
        seen.append(next(iter(loader)))
        state = loader.state_dict()
    with loader_of(mended, 2 - workers) as loader:
        loader.load_state_dict(state)
        seen += loader
        if "lane" in name or "buffer" in name:  # a lane's later batches shift by one sample
            assert sorted(flat(seen)) == sorted(set(order) - {bad})
        else:
            assert flat(seen) == [n for n in order if n != bad]
            assert [len(batch) for batch in seen] == [10] * 9 + [9]
        with loader_of(mended, 2 - workers) as fresh:
            fresh.set_epoch(1)
            assert flat(list(loader)) == flat(list(fresh))


@formats
@pytest.mark.parametrize("name", CRASHING)
def test_on_error_can_be_taken_out_again(name, version):
    make = CRASHING[name]
    _, state, rest = save(make(failing_on([], on_error="skip", retries=1)), 3, workers=2)
    assert flat(resume(make(failing_on([])), in_format(version, state))) == flat(rest)


def test_on_error_leaves_the_global_draws_of_the_epoch_as_they_were():
    def drawn(item):
        return item, random.random()

    def make(**options):
        return numbers().shuffle().sharding_filter().map(drawn, **options).map(drawn).batch(10)

    for first, second in ({}, {"on_error": "skip"}), ({"on_error": "skip"}, {}):
        _, state, rest = save(make(**first), 3)
        assert resume(make(**second), state) == rest


def test_a_filter_that_now_keeps_other_items_is_noticed():
    def make(step):
        return numbers().filter(lambda n: n % step > 0).sharding_filter().batch(4)

    with pytest.raises(RuntimeError, match="Cannot resume"):
        resume(make(3), save(make(2), 3)[1])


def test_a_refusal_says_how_to_go_on_with_the_saved_seed_and_epoch():
    loader = loader_of(numbers().shuffle())
    loader.set_epoch(7)
    next(iter(loader))
    fresh = DataLoader2(IterableWrapper(range(1, 101)).shuffle())
    with pytest.raises(ValueError) as raised:
        fresh.load_state_dict(loader.state_dict())
    exec(str(raised.value).rpartition("without the state: ")[2].rstrip("."), {"loader": fresh})
    assert (fresh.initial_seed, fresh.epoch) == (5, 8)


def test_a_sample_that_was_skipped_does_not_raise_once_on_error_is_gone():
    make = CRASHING["collated"]
    bad = flat(save(make(failing_on([])), 0)[2])[20:22]
    _, state, rest = save(make(failing_on(bad, on_error="skip")), 3)
    assert flat(resume(make(failing_on(bad)), state)) == flat(rest)


@formats
@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize("stage", [lambda pipe: pipe.to_device("cpu"), lambda pipe: pipe.prefetch()])
def test_a_stage_that_leaves_the_data_alone_may_come_and_go_before_a_last_map(stage, lanes, version):
    def make(between):
        return between(numbers().shuffle().sharding_filter(lanes=lanes).map(same).batch(10).collate()).map(
            same
        )

    for first, second in (same, stage), (stage, same):
        _, state, rest = save(make(first), 3)
        assert flat(resume(make(second), in_format(version, state), workers=2)) == flat(rest)


@pytest.mark.slow
def test_on_error_is_added_on_two_ranks():
    def train(rank):
        def loader(bad, **options):
            pipe = CRASHING["mapped batches"](failing_on(bad, **options))
            return loader_of(pipe, DistributedReadingService(20, uneven="keep" if options else "drop"))

        whole, first = flat(list(loader([]))), loader([])
        seen = [batch for _, batch in zip(range(2), first)]
        second = loader([whole[33]], on_error="skip")
        second.load_state_dict(first.state_dict())
        return flat(seen + list(second)) == whole[:33] + whole[34:]

    assert run_ranks(train, 2) == [True, True]


def mixture(weights, then):
    sources = [IterableWrapper([[n] * 5 for n in range(first, first + 50)]) for first in (0, 100)]
    return then(mix(dict(zip((each.sharding_filter() for each in sources), weights))))


def test_the_weights_of_a_mix_change_only_where_nothing_is_read_twice():
    before, state, _ = save(mixture([0.8, 0.2], lambda pipe: pipe.map(min).batch(3)), 7)
    rest = resume(mixture([0.2, 0.8], lambda pipe: pipe.map(min).batch(3)), state)
    assert sorted(flat(before + rest)) == [*range(50), *range(100, 150)]
    assert Counter(n // 100 for n in flat(rest)[:30])[1] > 18

    def packed(pipe):
        return pipe.pack(16).map(lambda row: row["input_ids"])

    _, state, rest = save(mixture([0.8, 0.2], packed), 7)
    assert flat(resume(mixture([8, 2], packed), state)) == flat(rest)
    assert_expected_inline(
        refusal(mixture([0.2, 0.8], packed), state),
        """The state cannot be continued exactly: stage 5, mix(all), had weights=[0.8, 0.2], and now has weights=[0.2, 0.8], and pack(16) resumes by reading some of its earlier outputs again. Restore it, or start the next epoch without the state: loader.seed(5); loader.set_epoch(1).""",
    )
    with loader_of(mixture([0.8, 0.2], packed)) as loader:
        list(loader)
        assert resume(mixture([0.2, 0.8], packed), loader.state_dict())


class SortRuns(GroupStage):
    def __init__(self, datapipe, size):
        super().__init__(datapipe)
        self.size = size

    def state_settings(self):
        return {"size": self.size}

    def group(self, feed):
        return sorted(feed.take(self.size))


class Every(IterDataPipe):
    def __init__(self, source, step):
        self.source, self.step = source, step

    def state_settings(self):
        return {"step": self.step}

    def __iter__(self):
        return (item for number, item in enumerate(self.source) if number % self.step == 0)


def test_users_stages_declare_their_settings():
    messages = []
    for stage in SortRuns, Every:
        _, state, rest = save(stage(numbers().shuffle(), 4), 6)
        assert resume(stage(numbers().shuffle(), 4), state) == rest
        messages.append(refusal(stage(numbers().shuffle(), 5), state))
    assert_expected_inline(
        "\n".join(messages),
        """\
The state cannot be continued exactly: stage 3, SortRuns(), had size=4, and now has size=5. Restore it, or start the next epoch without the state: loader.seed(5); loader.set_epoch(1).
The state cannot be continued exactly: stage 3, Every(), had step=4, and now has step=5. Restore it, or start the next epoch without the state: loader.seed(5); loader.set_epoch(1).""",
    )
    with pytest.raises(TypeError, match=r"state_settings\(\) of Every\(\) must return"):
        list(DataLoader2(Every(numbers(), torch.tensor(2))))


def test_other_wiring_and_other_ways_to_read_are_named():
    def zipped(swap):
        left, right = numbers().map(same), numbers().map(same)
        both = left.zip(right).map(sum)
        return both.zip(right if swap else left).map(sum)

    def batches_shuffled(**options):
        return numbers().sharding_filter().map(same, **options).batch(4).shuffle()

    messages = [
        refusal(zipped(True), save(zipped(False), 5)[1]),
        refusal(batches_shuffled(on_error="skip"), save(batches_shuffled(), 5)[1]),
        refusal(numbers().batch(7, True).shuffle(), save(numbers().batch(7).shuffle(), 5)[1]),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
The state cannot be continued exactly: stage 7, zip(), read the stages [6, 2], and now reads [6, 4]. Restore it, or start the next epoch without the state: loader.seed(5); loader.set_epoch(1).
The state cannot be continued exactly: stage 5, shuffle(), was read as a permutation, and would now be read in windows. Restore the stages before it, or start the next epoch without the state: loader.seed(5); loader.set_epoch(1).
The state cannot be continued exactly: stage 2, batch(7, drop_last), had no drop_last, and now has drop_last=True, and the position counts its earlier outputs. Restore it, or start the next epoch without the state: loader.seed(5); loader.set_epoch(1).""",
    )


def test_a_shuffle_that_has_lost_its_index_warns():
    long = IterableWrapper(range(10**6))
    for pipe in long.map(same, on_error="skip"), long.filter(bool).map(same):
        with pytest.warns(UserWarning, match=r"only 10,000 items at a time.*put shuffle\(\) before"):
            first = next(iter(DataLoader2(pipe.shuffle(), seed=0)))
        with pytest.warns(UserWarning, match="only 10,000 items"):
            next(iter(pipe.shuffle()))
        assert first == next(iter(DataLoader2(pipe.shuffle(buffer_size=10_000), seed=0)))


@pytest.mark.filterwarnings("error")
def test_a_shuffle_that_sees_all_its_items_does_not_warn():
    assert len(list(DataLoader2(numbers().filter(bool).shuffle()))) == 99


class Drawn:
    """Counts its passes, and draws an order for each from the global generator."""

    passes = 0

    def __iter__(self):
        Drawn.passes += 1
        return iter(random.sample(range(30), 30))


def cached():
    return IterableWrapper(Drawn()).sharding_filter(lanes=2).in_memory_cache()


@pytest.mark.slow
def test_a_cache_in_lanes_is_the_same_on_threads():
    for first, second in (Threads(2), None), (None, Threads(2)):
        before, state, rest = save(cached(), 5, first)
        assert resume(cached(), state, second) == rest and before + rest == save(cached(), 0)[2]
    with loader_of(cached(), Threads(2)) as loader:
        Drawn.passes = 0
        assert list(loader) == list(loader) and Drawn.passes == 1


def test_a_cache_that_format_1_saved_on_threads():
    pipe = IterableWrapper(Stream(range(12))).sharding_filter(lanes=2).in_memory_cache()
    state = json.loads((Path(__file__).parent / "fixtures/cache_on_threads_v1.json").read_text())
    assert resume(pipe, state) == resume(pipe, state, Threads(2)) == list(range(5, 12))


def test_threads_number_a_filtered_lane_as_processes_do():
    pipe = IterableWrapper(Stream(range(60))).sharding_filter(lanes=2).filter(lambda n: n % 3 > 0)
    pipe = pipe.shuffle(buffer_size=6)
    _, state, rest = save(pipe, 9, Threads(2))
    assert resume(pipe, state) == rest == save(pipe, 9)[2]


def dispatched(source):
    pipe = IterableWrapper(source).shuffle(buffer_size=None if isinstance(source, range) else 5)
    pipe = pipe.sharding_filter().sharding_round_robin_dispatch()
    return pipe.random_map(lambda n, rng: (n, int(rng.integers(1 << 40)))).batch(3)


SOURCES = [range(36), Stream(range(36))]


@pytest.mark.slow
def test_a_dispatched_epoch_moves_to_other_ranks_with_its_draws():
    def service(workers):
        return SequentialReadingService(
            DistributedReadingService(20, uneven="keep"), Processes(workers, "fork")
        )

    def on_two(rank):
        return [
            save(dispatched(source), 2, DistributedReadingService(20, uneven="drop")) for source in SOURCES
        ]

    def on_three(rank, states):
        return [resume(dispatched(source), state, service(rank)) for source, state in zip(SOURCES, states)]

    first, second = run_ranks(on_two, 2)
    later, rests = [], []
    for source, (_, state, rest), (_, _, other) in zip(SOURCES, first, second):
        wanted = sorted(flat(rest + other))
        for version, workers in (1, 0), (3, 2):
            assert sorted(flat(resume(dispatched(source), in_format(version, state), workers))) == wanted
        with loader_of(dispatched(source)) as loader:
            loader.load_state_dict(state)
            rests.append(sorted(set(wanted) - set(next(iter(loader)))))
            later.append(loader.state_dict())
    for wanted, *parts in zip(rests, *run_ranks(on_three, 3, later)):
        assert sorted(flat(parts)) == wanted


@pytest.mark.slow
def test_a_rank_pads_after_a_resume_of_a_generator():
    def noisy():
        return ((n, random.random()) for n in range(7))

    def train(rank):
        found = []
        for lanes, workers in (None, 0), (None, 1), (2, 0):
            make = functools.partial(IterableWrapper.sharding_filter, lanes=lanes)
            service = SequentialReadingService(
                DistributedReadingService(20, uneven="pad"), Processes(workers, "fork")
            )
            _, state, rest = save(make(IterableWrapper(noisy())), 3, service)
            found.append(len(rest) == 1 and resume(make(IterableWrapper(noisy())), state, service) == rest)
        return found

    assert run_ranks(train, 2) == [[True] * 3] * 2
