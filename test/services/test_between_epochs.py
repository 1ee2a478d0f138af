"""What a program changes between epochs counts in the next, and what its iterables remember is kept."""

import json
import multiprocessing
import os
import random
import types
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, Subset

from dataloader2 import DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from datapipes.iter import IterableWrapper, IterDataPipe, JsonlSource
from reading_service._transport import long_lists


def here():
    return None


def threads():
    return ThreadedReadingService(2, timeout=60)


def processes(**options):
    return MultiProcessingReadingService(2, "fork", timeout=60, **options)


every_service = pytest.mark.parametrize("service", [here, threads, processes])


class Labels(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.labels, self.transform, self.file = np.zeros(300_000, np.int64), abs, folder / "offset"
        self.file.write_text("0")

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform(index + int(self.labels[index * 1001])) + int(self.file.read_text())


@every_service
def test_every_kind_of_change_reaches_the_workers(service, tmp_path, monkeypatch):
    dataset, options, config = Labels(tmp_path), {"add": 0}, types.ModuleType("config")
    config.scale = 1
    monkeypatch.setenv("SHIFT", "0")
    pipe = IterableWrapper(Subset(dataset, range(8))).sharding_filter()
    pipe = pipe.map(lambda n: config.scale * (n + options["add"]) + int(os.environ["SHIFT"])).batch(4)
    with DataLoader2(pipe, reading_service=service()) as loader:
        seen = [list(loader)]
        for change in (
            lambda: dataset.labels.__setitem__(3003, 5),
            lambda: setattr(dataset, "transform", lambda n: 2 * n),
            lambda: dataset.file.write_text("7"),
            lambda: options.update(add=1),
            lambda: setattr(config, "scale", 3),
            lambda: monkeypatch.setenv("SHIFT", "2"),
        ):
            change()
            seen.append(list(loader))
            assert seen[-2] != seen[-1] == list(pipe)


@pytest.mark.parametrize("row", [str, lambda n: {"label": n}])
def test_an_edit_of_a_packed_list_reaches_the_workers(row, monkeypatch):
    monkeypatch.setattr(long_lists, "PACKED_FROM", 100)
    rows = [row(n) for n in range(1000)]
    pipe = IterableWrapper(rows).sharding_filter().batch(1000)
    with DataLoader2(pipe, reading_service=processes()) as loader:
        assert list(loader) == list(loader) == [rows]
        if row is str:
            rows[501] = "new"
        else:
            rows[501]["label"] = -1
        assert list(loader) == [rows]


def children():
    return {child.pid for child in multiprocessing.active_children() if "dataloader2" in child.name}


def test_which_workers_stay(tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n2\n3\n")
    rows, before = JsonlSource(tmp_path / "a.jsonl").shuffle().sharding_filter(), children()
    for pipe, options, stay in [
        (rows.batch(2).collate(), {}, True),
        (rows.map(abs), {}, False),
        (IterableWrapper([1, 2]).sharding_filter().batch(2), {}, False),
        (rows.map(abs), {"persistent_workers": True}, True),
        (rows.map(abs), {"prefetch_next_epoch": True}, True),
    ]:
        with DataLoader2(pipe, reading_service=processes(**options)) as loader:
            first, second = ((list(loader), children() - before)[1] for _ in range(2))
        assert first == second and len(first) == 2 * stay


@pytest.mark.parametrize("shape", ["indexed", "lanes"])
def test_a_memory_cache_outlives_its_workers(shape):
    loads = multiprocessing.Value("i", 0)

    def load(n):
        with loads.get_lock():
            loads.value += 1
        return [np.full(3, n)]

    numbers = IterableWrapper(range(20))
    if shape == "indexed":
        pipe = numbers.map(load).in_memory_cache().shuffle().sharding_filter().map(np.sum)
    else:
        pipe = numbers.sharding_filter().flatmap(load).in_memory_cache().map(np.sum)
    with DataLoader2(pipe, reading_service=processes()) as loader:
        assert [sorted(loader) for _ in range(3)] == [list(range(0, 60, 3))] * 3
    assert loads.value == 20


class CountsInAMethod:
    passes = 0

    def count(self):
        self.passes += 1

    def __iter__(self):
        self.count()
        yield from random.Random(self.passes).sample(range(12), 12)


class CountsLast:
    def __init__(self):
        self.inner = types.SimpleNamespace(state={"passes": 0})
        self.names = [f"file{n}" for n in range(12)]

    def __iter__(self):
        random.Random(self.inner.state["passes"]).shuffle(self.names)
        yield from self.names
        self.inner.state["passes"] += 1


class HoldsAGenerator(torch.utils.data.Sampler):
    def __init__(self):
        self.rng = np.random.default_rng(3)

    def __iter__(self):
        return iter(self.rng.permutation(12).tolist())


class StartsOver:
    passes = 0

    def __iter__(self):
        self.at, self.passes = 0, self.passes + 1
        return self

    def __next__(self):
        if self.at == 12:
            raise StopIteration
        self.at += 1
        return 100 * self.passes + self.at


class HasAState:
    cursor = "a"

    def __iter__(self):
        self.cursor += "b"
        return (self.cursor + str(n) for n in range(12))

    def state_dict(self):
        return {"cursor": self.cursor}

    def load_state_dict(self, state):
        self.cursor = state["cursor"]


SHAPES = {
    "items": lambda pipe: pipe.sharding_filter().map(str),
    "lanes": lambda pipe: pipe.sharding_filter(lanes=3).map(str),
    "laps": lambda pipe: pipe.cycle(3).sharding_filter().map(str),
}


@pytest.mark.parametrize("source", [CountsInAMethod, CountsLast, HoldsAGenerator, StartsOver, HasAState])
@pytest.mark.parametrize(
    ("shape", "service"), [("items", here), ("laps", here), ("lanes", threads), ("lanes", processes)]
)
def test_an_iterable_gives_the_passes_of_a_plain_loop_and_resumes(source, shape, service):
    def make():
        return DataLoader2(SHAPES[shape](IterableWrapper(source())), reading_service=service())

    plain = source()
    expected = [[str(n) for _ in range(3 if shape == "laps" else 1) for n in plain] for _ in range(3)]
    with make() as loader:
        assert list(loader) == expected[0]
        between, batches, steps = loader.state_dict(), iter(loader), len(expected[1]) - 7
        first = list(islice(batches, steps))
        inside = loader.state_dict()
        assert [first + list(batches), list(loader)] == expected[1:]
    for state, done in (between, 0), (inside, steps):
        with make() as loader:
            loader.load_state_dict(json.loads(json.dumps(state)))
            assert [list(loader), list(loader)] == [expected[1][done:], expected[2]]


def test_a_list_that_is_shuffled_in_place_by_global_draws_resumes_and_seeks():
    class InPlace:
        def __init__(self):
            self.items = list("abcdefgh")

        def __iter__(self):
            random.shuffle(self.items)
            return iter(self.items)

    loader, fresh = DataLoader2(InPlace(), seed=0), DataLoader2(InPlace())
    _, batches = list(loader), iter(loader)
    first = list(islice(batches, 3))
    fresh.load_state_dict(loader.state_dict())
    loader.seek(1)
    assert list(batches) == first[1:] + list(fresh)


def test_an_iterator_that_does_not_start_over_is_refused_in_its_second_pass():
    class GoesOn(StartsOver):
        at = 0

        def __iter__(self):
            return self

    for taken in 3, None:
        loader = DataLoader2(GoesOn())
        list(islice(loader, taken))
        with pytest.raises(RuntimeError, match="one-shot iterator"):
            list(loader)


@pytest.mark.parametrize("service", [here, processes])
def test_a_count_of_passes_in_a_source_that_is_read_as_a_copy_is_refused(service):
    class Pipe(CountsInAMethod, IterDataPipe):
        pass

    class SkipsOne:
        def __init__(self):
            self.skipped = 0

        def __iter__(self):
            self.skipped += 1
            yield from range(12)

    def read(pipe):
        with DataLoader2(pipe, reading_service=service()) as loader:
            return list(loader)

    for pipe in IterableWrapper(CountsInAMethod(), sharded=True), Pipe().sharding_filter(lanes=2):
        with pytest.raises(RuntimeError, match=r"passes counts passes.*set_epoch"):
            read(pipe)
    assert set(read(IterableWrapper(SkipsOne(), sharded=True))) == set(range(12))


def test_any_item_that_a_resume_reads_again_is_checked():
    items = list(range(300))
    loader = DataLoader2(iter(items))
    list(islice(loader, 250))
    items[201], items[280] = items[280], items[201]
    fresh = DataLoader2(iter(items))
    fresh.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="does not repeat"):
        list(fresh)


@every_service
def test_a_sampler_inside_another_follows_the_programs_epoch(service):
    inner = DistributedSampler(range(12), 1, 0)
    batches = BatchSampler(inner, 3, False)
    with DataLoader2(IterableWrapper(batches).sharding_filter(), reading_service=service()) as loader:
        for epoch in 5, 6, 7:
            inner.set_epoch(epoch)
            assert list(loader) == list(batches)


class Told:
    epoch = reads = 0

    def set_epoch(self, epoch):
        self.epoch, self.reads = epoch, 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.reads += 1
        return self.epoch


def test_a_programs_own_set_epoch_is_never_overruled():
    dataset = Told()
    loader, validation = DataLoader2(dataset), DataLoader2(dataset)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert set(loader) == {epoch} == {dataset[0]}
    assert set(validation) == {0} and set(loader) == {3}
    for each in loader, DataLoader2(dataset):
        dataset.set_epoch(9)
        with pytest.raises(RuntimeError, match=r"Told.set_epoch.*loader.set_epoch"):
            list(each)
