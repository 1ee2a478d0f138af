"""Saved states: what they survive, what is refused, and what a resume costs."""

import io
import json
import tracemalloc
from itertools import chain, islice
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline

from dataloader2 import DataLoader2, MultiProcessingReadingService, _state
from datapipes.iter import IterableWrapper

FIXTURES = Path(__file__).parent / "fixtures"


def items(size=4, length=30):
    return IterableWrapper(range(length)).shuffle().sharding_filter().batch(size)


def after(pipe, steps, workers=0):
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(workers), seed=5) as loader:
        return list(islice(loader, steps)), loader.state_dict()


def rest(pipe, state, workers=0):
    with DataLoader2.from_state(state, MultiProcessingReadingService(workers), datapipe=pipe) as loader:
        return list(loader)


class Letters:
    def __iter__(self):
        yield from "abcdefghijklmnop"


# Each has a stored state in every fixture, with the outputs that followed it. Add cases; change none.
STORED = {
    "items": items,
    "filter": lambda: (
        IterableWrapper(Letters()).sharding_filter().filter(lambda c: c != "c").batch(3).enumerate()
    ),
    "lanes": lambda: (
        IterableWrapper(range(6))
        .shuffle()
        .cycle(2)
        .sharding_filter(lanes=3)
        .flatmap(range)
        .shuffle(buffer_size=4)
    ),
    "branches": lambda: (
        IterableWrapper(Letters())
        .concat("xyz")
        .zip(range(99))
        .sharding_filter(lanes=2)
        .map(list)
        .batch(2)
        .header(8)
    ),
}


@pytest.mark.parametrize("version", range(1, _state.ENVELOPE.version + 1))
@pytest.mark.parametrize("name", STORED)
def test_states_of_every_format_version_resume(version, name):
    stored = json.loads((FIXTURES / f"states_v{version}.json").read_text())[name]
    assert json.loads(json.dumps(rest(STORED[name](), stored["state"], workers=2))) == stored["rest"]


def test_a_state_has_fixed_keys_and_survives_a_safe_load():
    before, state = after(items(), 2)
    buffer = io.BytesIO()
    torch.save(state, buffer)
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    assert state.keys() == DataLoader2(range(3)).state_dict().keys()
    assert before + rest(items(), loaded) == after(items(), 99)[0]


@pytest.mark.parametrize("stage", [lambda p: p, lambda p: p.filter(lambda n: n % 4 > 0)])
@pytest.mark.parametrize("source", [range(50), Letters()])
def test_the_batch_size_and_workers_may_change_again_and_again(stage, source):
    def make(size):
        numbers = (
            IterableWrapper(source).shuffle().sharding_filter().map(lambda x: ord(x) if type(x) is str else x)
        )
        return stage(numbers).random_map(lambda n, rng: (n, rng.random())).batch(size)

    seen, state = after(make(3), 1)
    for size, workers in ((2, 2), (5, 0), (1, 1)):
        with DataLoader2.from_state(
            state, MultiProcessingReadingService(workers), datapipe=make(size)
        ) as loader:
            seen += islice(loader, 1)
            state = loader.state_dict()
    assert list(chain(*seen, *rest(make(7), state, 3))) == list(chain(*after(make(3), 99)[0]))


def test_lanes_keep_their_number_to_the_end_of_the_epoch():
    def make():
        return IterableWrapper(range(12)).sharding_filter().flatmap(lambda n: [n, n]).batch(3)

    before, state = after(make(), 2, workers=3)
    with DataLoader2.from_state(state, MultiProcessingReadingService(2), datapipe=make()) as loader:
        assert "L = 3" in loader.explain()
        assert before + list(loader) == after(make(), 99, workers=3)[0]
        assert list(loader) == after(make(), 99, workers=2)[0]


def test_a_load_after_iter_takes_effect_and_ends_a_begun_iterator():
    _, state = after(items(), 2)
    loader = DataLoader2(items())
    begun, waiting = iter(loader), iter(loader)
    next(begun)
    loader.load_state_dict(state)
    loader.seed(5), loader.set_epoch(0)
    with pytest.raises(RuntimeError, match="load_state_dict"):
        next(begun)
    assert list(waiting) == after(items(), 99)[0][2:]


def test_adding_prefetch_changes_neither_the_data_nor_the_state():
    pipe = IterableWrapper(range(30)).prefetch().shuffle().sharding_filter().batch(4).prefetch(3)
    assert after(pipe, 3) == after(items(), 3)


def test_foreign_states_are_refused_and_change_nothing():
    _, state = after(items(), 2)
    _, lane_state = after(items().unbatch().batch(2), 2)
    messages = []
    for pipe, wrong in (
        (items(length=31), state),
        (items().unbatch().batch(3), lane_state),
        (items(), {**state, "format_version": _state.ENVELOPE.version + 1}),
        (items(), {**state, "position": state["position"].replace("8", "9")}),
        (items(), {**state, "randomness_state": DataLoader2(items()).state_dict()["randomness_state"]}),
        (items(), {"serialized_datapipe": b"pickle"}),
    ):
        loader = DataLoader2(pipe, seed=1)
        before = loader.state_dict()
        with pytest.raises(ValueError) as raised:
            loader.load_state_dict(wrong)
        assert loader.state_dict() == before
        messages.append(str(raised.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
The state belongs to another pipeline, so its position would mean other samples: IterableWrapper(range) had 30 items, and now has 31. Restore the pipeline, or start the next epoch without the state: loader.seed(5); loader.set_epoch(1).
saved: IterableWrapper(30) -> shuffle() -> sharding_filter() -> batch()
now:   IterableWrapper(31) -> shuffle() -> sharding_filter() -> batch()
The state was saved with the batch sizes [4, 2], which are now [4, 3]. Inside an epoch only an item pipeline can change them, and only after its sharding point. Restore them, or start the next epoch without the state: loader.seed(5); loader.set_epoch(1).
The state has format version 4, and this release reads up to 3. Upgrade dataloader2.
The loader state is damaged: its 'position' does not match its checksum. Load an earlier checkpoint.
The loader state is damaged: its keys come from different states. Load an earlier checkpoint.
This state was saved by torchdata. It is a pickle and holds no position, so it is not loaded. Build the pipeline again and call loader.set_epoch(epoch).""",
    )


@pytest.mark.parametrize("changed", ["abcdXfgh", "ab"])
def test_a_source_that_does_not_repeat_itself_is_caught(changed):
    _, state = after(IterableWrapper(iter("abcdefgh")), 6)
    with pytest.raises(RuntimeError, match="Cannot resume"):
        rest(IterableWrapper(iter(changed)), state)


def test_a_resume_deep_in_20_million_samples_loads_only_what_follows():
    loaded = []
    pipe = IterableWrapper(range(20_000_000)).shuffle().sharding_filter().map(loaded.append).batch(64)
    early = _state.decode(after(pipe, 1)[1])
    encoder = _state.Encoder(early.record, early.seed, early.epoch, early.progress)
    state = encoder.encode([{"items": [18_000_000, 18_000_000, None]}], 18_000_000 // 64, None)
    loaded.clear()
    tracemalloc.start()
    next(iter(DataLoader2.from_state(state, None, datapipe=pipe)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(loaded) == 64 and peak < 2**20


def test_a_resume_behind_a_buffer_reads_about_one_file_and_the_buffer_per_lane():
    opened, mapped = [], []

    def lines(file):
        opened.append(file)
        return range(100 * file, 100 * file + 100)

    pipe = IterableWrapper(range(100)).shuffle().sharding_filter(lanes=2).flatmap(lines)
    pipe = pipe.map(lambda n: mapped.append(n) or n).shuffle(buffer_size=80).batch(10)
    before, state = after(pipe, 900)
    opened.clear(), mapped.clear()
    resumed = iter(DataLoader2.from_state(state, None, datapipe=pipe))
    first = list(islice(resumed, 2))
    assert len(opened) <= 2 * 3 and len(mapped) <= 2 * (80 + 64)
    assert sorted(chain(*before, *first, *resumed)) == list(range(10_000))


def test_a_skip_that_does_not_happen_again_shifts_no_neighbour():
    flaky = {3}

    def load(n):
        if n in flaky:
            raise OSError(n)
        return n

    pipe = IterableWrapper(range(20)).sharding_filter().map(load, on_error="skip").shuffle(buffer_size=10)
    before, state = after(pipe, 5)
    flaky.clear()
    assert sorted(n for n in before + rest(pipe, state) if n != 3) == [n for n in range(20) if n != 3]


def test_a_large_buffer_is_never_copied_or_stored():
    class Sample:
        def __reduce_ex__(self, protocol):
            copies.append(self)
            return Sample, ()

    copies = []
    pipe = IterableWrapper(range(30_000)).map(lambda _: Sample()).shuffle(buffer_size=20_000).batch(100)
    _, state = after(pipe, 150)
    assert not copies and len(json.dumps(state)) < 600


if __name__ == "__main__":  # records the fixture of the format that is written, if there is none
    states = {name: after(make(), 3, workers=2)[1] for name, make in STORED.items()}
    cases = {name: {"state": state, "rest": rest(STORED[name](), state)} for name, state in states.items()}
    with (FIXTURES / f"states_v{_state.ENVELOPE.version}.json").open("x") as file:
        print(json.dumps(cases), file=file)
