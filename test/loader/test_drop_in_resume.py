"""`dataloader2.DataLoader` continues exactly from a state, or refuses it before the first batch."""

import contextlib
import copy
import io
import itertools
import json
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from drop_in_helpers import (
    ORDERS,
    Buckets,
    Numbers,
    Shards,
    global_draws,
    plain,
    seed_everything,
    seeded,
    worker,
)
from torch.utils.data import DistributedSampler, IterableDataset, TensorDataset
from torch.utils.data.datapipes.iter import IterableWrapper as TorchWrapper
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader import sampler as torchdatas

from dataloader2 import DataLoader, DataLoader2
from datapipes.iter import IterableWrapper

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.set_vital"),
]
FIXTURE = Path(__file__).parent / "fixtures" / "drop_in_format_1.json"
END = "end of an epoch"


def train(loader, epochs=3, step=lambda: None):
    """Each batch and each epoch's end, with the state after it."""
    for epoch in range(loader.epoch, epochs):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            yield (plain(batch), step()), loader.state_dict()
        yield END, loader.state_dict()


def samples(seen):
    """What `train` gave, without what was drawn for it."""
    return [each if each == END else each[0][1] for each in seen]


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_resumes(make, resume=None, stride=1, epochs=3):
    """Every checkpoint continues as the run did, in a program whose generators are elsewhere."""
    seed_everything(0)
    loader = make()
    first = loader.state_dict()
    seen, states = zip(*train(loader, epochs))
    assert len(seen) > 2 * epochs
    end = seen.index(END)
    for done, state in enumerate([first, *states]):
        # Before its first epoch, a loader on other workers is another run, as under torch.
        if (done % stride == 1 % stride or done in (end, end + 1)) and (done or resume is None):
            seed_everything(1 + done)
            loader = (resume or make)()
            loader.load_state_dict(stored(state))
            rest, later = zip(*[*train(loader, epochs), (None, None)])
            assert rest[:-1] == seen[done:], done
            if len(later) > 2 and stride == 1:  # a state of a resumed run is as good
                loader = make()
                loader.load_state_dict(later[0])
                assert tuple(each for each, _ in train(loader, epochs)) == seen[done + 1 :], done


def map_style(order, length=12, **arguments):
    def make():
        chosen = ORDERS[order](length)
        size = {} if "batch_sampler" in chosen else {"batch_size": 14 if order == "replacement" else 3}
        return DataLoader(Numbers(length, "drawing"), **chosen, **size, **arguments)

    return make


@pytest.mark.parametrize("order", ORDERS)
def test_it_resumes_at_every_step(order):
    assert_resumes(map_style(order))


@pytest.mark.parametrize(
    ("order", "saved", "resumed"),
    [
        ("shuffle", {"num_workers": 2, "persistent_workers": True}, {}),
        ("shuffle by generator", {"num_workers": 2}, {}),
        ("buckets", {"num_workers": 2}, {}),
        ("counting", {"num_workers": 1}, {}),
        ("in place", {"num_workers": 1, "persistent_workers": True}, {}),
        ("weighted", {}, {"num_workers": 2, "persistent_workers": True}),
    ],
)
def test_it_resumes_on_another_number_of_workers(order, saved, resumed):
    assert_resumes(map_style(order, 24, **saved), map_style(order, 24, **resumed), stride=5 if resumed else 2)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("order", ["shuffle", "shuffle by generator", "weighted", "in place", "buckets"])
def test_a_state_from_between_iter_and_the_first_batch_continues_exactly(order, workers):
    seed_everything(0)
    loader = map_style(order, 24, num_workers=workers)()
    batches, state = iter(loader), loader.state_dict()
    expected = plain([*batches, *loader])
    seed_everything(1)
    resumed = map_style(order, 24)()
    resumed.load_state_dict(state)
    assert plain([*resumed, *resumed]) == expected


def test_global_draws_are_the_same_on_any_number_of_workers_and_differ_by_batch_and_epoch():
    runs = []
    for workers in (1, 2, 3):
        seed_everything(0)
        loader = DataLoader(Numbers(8, "drawing"), 2, num_workers=workers)
        runs.append([part.tolist() for _ in range(2) for batch in loader for part in batch[1:]])
    assert runs[0] == runs[1] == runs[2]
    assert len({draw for part in runs[0] for draw in part}) == 2 * 8 * 3


@pytest.mark.parametrize("restores_first", [True, False])
@pytest.mark.parametrize(
    "make", [map_style("shuffle"), map_style("buckets", 18), lambda: DataLoader(Shards(9, "drawing"), 2)]
)
def test_a_loop_that_draws_too_and_restores_its_generators_continues_exactly(make, restores_first):
    seed_everything(0)
    run = [
        (*step, random.getstate(), np.random.get_state(), torch.get_rng_state())
        for step in train(make(), 2, global_draws)
    ]
    for done, (_, state, pythons, numpys, torchs) in enumerate(run, 1):
        seed_everything(done)
        loader = make()
        if not restores_first:
            loader.load_state_dict(state)
        random.setstate(pythons), np.random.set_state(numpys), torch.set_rng_state(torchs)
        if restores_first:
            loader.load_state_dict(state)
        assert [seen for seen, _ in train(loader, 2, global_draws)] == [step[0] for step in run[done:]]


def test_saving_and_resuming_leave_the_loops_generators_alone():
    loader = map_style("buckets")()
    state = next(train(loader))[1]
    seed_everything(5)
    expected = global_draws()
    seed_everything(5)
    loader.state_dict()
    loader.load_state_dict(state)
    assert len(list(loader)) == 5
    assert global_draws() == expected


class Counted(Numbers):
    loads = 0

    def __getitem__(self, index):
        self.loads += 1
        return index


def test_a_resume_loads_no_skipped_sample_and_says_its_step():
    loader = DataLoader(Counted(100), 10, True)
    list(itertools.islice(loader, 7))
    resumed = DataLoader(Counted(100), 10, True)
    resumed.load_state_dict(loader.state_dict())
    iter(resumed)  # as trainers do, to see that they can
    assert (resumed.epoch, resumed.step, len(resumed)) == (0, 7, 10)
    assert [resumed.step for _ in resumed] == [8, 9, 10]
    assert (resumed.dataset.loads, resumed.epoch, resumed.step) == (30, 1, 0)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"batch_size": None}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=str,
)
def test_an_iterable_dataset_resumes(arguments):
    stride = 4 if "num_workers" in arguments else 1
    assert_resumes(
        lambda: DataLoader(Shards(9, "drawing"), **{"batch_size": 2, **arguments}), stride=stride, epochs=2
    )


@pytest.mark.parametrize("wrapper", [IterableWrapper, TorchWrapper])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_pipe_as_the_dataset_resumes(wrapper, workers):
    def make():
        return DataLoader(wrapper(range(8)).shuffle().sharding_filter(), 2, num_workers=workers)

    assert_resumes(make, stride=9 if workers else 1, epochs=2)


def test_an_iterable_dataset_ends_its_epoch_on_the_workers_that_began_it():
    loader = DataLoader(Shards(20, "worker"), 2, num_workers=2)
    seen, states = zip(*train(loader, 1))
    resumed = DataLoader(Shards(20, "worker"), 2, num_workers=1)
    resumed.load_state_dict(states[2])
    with pytest.warns(UserWarning, match="ends with num_workers=2, as it began"):
        assert tuple(each for each, _ in train(resumed, 1)) == seen[3:]
    assert {count for batch in resumed for count in batch[2].tolist()} == {1}
    with pytest.raises(ValueError, match="each worker has its own place"):
        DataLoader(Shards(20), 2).load_state_dict(states[2])


class Cursor:
    """Keeps its state where only its own methods find it, and counts what it reads."""

    reads = 0

    def __init__(self, length):
        box = {"at": 0, "lap": 0}
        self.length, self.box = length, lambda: box

    def state_dict(self):
        return dict(self.box())

    def load_state_dict(self, state):
        self.box().update(state)

    def __iter__(self):
        box, (index, count, _) = self.box(), worker()
        mine = random.Random(box["lap"]).sample(range(self.length), self.length)[max(index, 0) :: count or 1]
        while box["at"] < len(mine):
            box["at"] += 1
            type(self).reads += 1
            yield mine[box["at"] - 1]
        box.update(at=0, lap=box["lap"] + 1)


class CursorDataset(Cursor, IterableDataset):
    pass


class NoisyCursorDataset(CursorDataset):
    def __iter__(self):
        return (number + random.random() for number in super().__iter__())


class StatefulIterators(IterableDataset):
    def __iter__(self):
        return Countdown()


class Countdown(Cursor):
    def __init__(self):
        super().__init__(7)

    def __iter__(self):
        return self

    def __next__(self):
        self.box()["at"] += 1
        if self.box()["at"] > self.length:
            raise StopIteration
        return self.box()["at"], worker()[0]


class Tally(Cursor):
    """A map-style dataset whose samples depend on how many its copy has given."""

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.box()["at"] += 1
        return index, self.box()["at"]


WORKERS = {"num_workers": 2, "persistent_workers": True}
PROTOCOL = {
    "sampler": lambda: DataLoader(range(9), 2, sampler=Cursor(9)),
    "sampler, whole batches": lambda: DataLoader(range(8), 2, sampler=Cursor(8)),
    "sampler, workers": lambda: DataLoader(range(13), 2, sampler=Cursor(13), num_workers=1),
    "torchdata's random sampler": lambda: DataLoader(range(9), 2, sampler=torchdatas.RandomSampler(range(9))),
    "torchdata's batch sampler": lambda: DataLoader(
        range(9), batch_sampler=torchdatas.BatchSampler(torchdatas.RandomSampler(range(9)), 2, False)
    ),
    "torchdata's distributed sampler": lambda: DataLoader(
        range(17), 2, sampler=torchdatas.StatefulDistributedSampler(range(17), 2, 1)
    ),
    "iterable": lambda: DataLoader(CursorDataset(9), 2),
    "iterable that draws": lambda: DataLoader(NoisyCursorDataset(9), 2),
    "iterable, workers": lambda: DataLoader(NoisyCursorDataset(13), 2, snapshot_every_n_steps=2, **WORKERS),
    "iterator": lambda: DataLoader(StatefulIterators(), 2),
    "map-style": lambda: DataLoader(Tally(9), 2, True),
    "map-style, workers": lambda: DataLoader(Tally(9), 2, True, **WORKERS),
}


@pytest.mark.parametrize("name", PROTOCOL)
def test_samplers_and_datasets_with_a_state_dict_resume(name):
    assert_resumes(PROTOCOL[name], stride=5 if "workers" in name else 1, epochs=2 if "workers" in name else 3)


@pytest.mark.parametrize(
    "arguments",
    [lambda: {"dataset": CursorDataset(10)}, lambda: {"dataset": range(10), "sampler": Cursor(10)}],
)
def test_they_are_asked_and_not_replayed_as_under_torchdata(arguments):
    results = []
    for cls in (DataLoader, StatefulDataLoader):
        with contextlib.ExitStack() as stack:
            if not hasattr(torch, "set_vital"):  # torchdata 0.11 calls it
                stack.enter_context(pytest.MonkeyPatch.context()).setattr(torch, "set_vital", print, False)
            loader, resumed = cls(batch_size=2, **arguments()), cls(batch_size=2, **arguments())
        batches = iter(loader)
        next(batches), next(batches)
        resumed.load_state_dict(loader.state_dict())
        Cursor.reads = CursorDataset.reads = 0
        results.append((plain(list(resumed)), Cursor.reads + CursorDataset.reads))
    assert results[0] == results[1]
    assert results[0][1] == 6


def test_a_hugging_face_stream_resumes_and_its_later_epochs_are_whole():
    import datasets

    stream = datasets.Dataset.from_dict({"n": range(8)})
    assert_resumes(lambda: DataLoader(stream.to_iterable_dataset(2), 2), stride=3, epochs=2)


def test_a_state_dict_that_is_not_plain_data_stops_only_the_saving():
    dataset = Tally(4)
    dataset.box()["lock"] = object()
    loader = DataLoader(dataset, 2)
    assert len(list(loader)) == 2
    with pytest.raises(TypeError, match=r"Tally.state_dict\(\) must return numbers"):
        loader.state_dict()


def distributed(length, ranks, rank, size=3, **arguments):
    return DataLoader(
        range(length), size, sampler=DistributedSampler(range(length), ranks, rank, **arguments)
    )


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "layouts", [[(2, 3), (2, 3)], [(2, 3), (3, 3)], [(4, 2), (1, 5), (3, 2)], [(1, 4), (5, 1), (5, 1)]]
)
def test_rank_zeros_state_gives_any_ranks_each_remaining_sample_once(layouts, drop_last):
    state, seen = None, []
    for turn, (ranks, size) in enumerate(layouts, 1):
        loaders = [distributed(53, ranks, rank, size, drop_last=drop_last) for rank in range(ranks)]
        for loader in loaders:
            loader.load_state_dict(state) if state else loader.set_epoch(2)
        steps = [
            [batch.tolist() for batch in itertools.islice(each, 2 if turn < len(layouts) else None)]
            for each in loaders
        ]
        assert len(set(map(len, steps))) == 1
        seen += [n for batches in zip(*steps) for row in zip(*batches) for n in row]
        state = loaders[0].state_dict()
    order = torch.randperm(53, generator=seeded(2)).tolist()
    assert seen == (order * 2)[: len(seen)]
    assert 0 <= (53 - len(seen) if drop_last else len(seen) - 53) < ranks


def test_a_later_epoch_that_is_set_after_the_last_batch_is_not_empty():
    loader, resumed, fresh = (distributed(12, 2, 0) for _ in range(3))
    list(itertools.islice(loader, len(loader)))
    resumed.load_state_dict(loader.state_dict())
    resumed.sampler.set_epoch(1), fresh.sampler.set_epoch(1)
    assert plain(list(resumed)) == plain(list(fresh))


def test_set_epoch_leaves_a_loaded_epoch_as_the_saved_run_did():
    make = map_style("in place")
    loader, resumed = make(), make()
    list(loader), next(iter(loader))
    state, expected = loader.state_dict(), plain(list(loader))
    resumed.load_state_dict(state)
    resumed.set_epoch(2)
    assert plain(list(resumed)) == expected


class Unrepeatable(IterableDataset):
    def __iter__(self):
        return iter(random.Random(os.urandom(8)).sample(range(1000), 1000))


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(1000), 4, sampler=Unrepeatable()),
        lambda: DataLoader(range(1000), batch_sampler=Buckets(1000, random.SystemRandom()), num_workers=1),
        lambda: DataLoader(Unrepeatable(), 4),
        lambda: DataLoader(Unrepeatable(), 4, num_workers=2, in_order=False),
    ],
)
def test_an_order_that_does_not_repeat_is_refused_before_the_first_batch(make):
    loader, resumed = make(), make()
    list(itertools.islice(loader, 20))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="does not give what it gave before"):
        next(iter(resumed))
    resumed.set_epoch(resumed.epoch + 1)
    assert len(next(iter(resumed)))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: DataLoader(range(20), 5, True), "batch_size was 4, and is now 5"),
        (lambda: DataLoader(range(21), 4, True), "it had 20 items, and now has 21"),
        (lambda: DataLoader(range(1, 21), 4, True), "other ones or in another order"),
        (lambda: DataLoader(range(20), 4), "was 'RandomSampler', and is now 'SequentialSampler'"),
        (lambda: DataLoader(range(20), 4, True, drop_last=True), "drop_last was False"),
    ],
)
def test_another_loader_refuses_a_state_from_inside_an_epoch_only(other, message):
    inside, *_, between = (state for _, state in train(DataLoader(range(20), 4, True), 1))
    loader = other()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(inside)
    loader.load_state_dict(between)
    assert (loader.epoch, len(list(loader))) == (1, len(loader))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state | {"data_loader": state["data_loader"][:-9]}, "does not match its checksum"),
        (lambda state: state | {"format_version": 3}, "Upgrade dataloader2"),
        (lambda state: {"model": state}, "it has the keys"),
        (lambda state: {"_num_yielded": 3}, "saved by StatefulDataLoader"),
        (lambda state: DataLoader2(range(3)).state_dict(), "saved by DataLoader2"),
    ],
)
def test_a_damaged_or_foreign_state_is_refused(change, message):
    loader = DataLoader(range(20), 4)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(change(loader.state_dict()))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [Numbers, Shards])
def test_a_state_that_is_saved_after_an_error_has_the_failed_batch_to_come(dataset, workers):
    loader, seen = DataLoader(dataset(20, "failing"), num_workers=workers), []
    random.seed(0)
    with pytest.raises(ZeroDivisionError):
        seen.extend(loader)
    loader.load_state_dict(loader.state_dict())
    assert loader.step == len(seen)
    with pytest.raises(ZeroDivisionError):
        next(iter(loader))


@pytest.mark.parametrize(
    "twin", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]
)
def test_a_copy_has_the_loaded_state_and_no_workers(twin):
    loader = DataLoader(range(10), 2, True, num_workers=1, persistent_workers=True)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    assert len(list(twin(loader))) == 5
    rest = plain(list(batches))
    loader.load_state_dict(state)
    assert plain(list(twin(loader))) == rest


STORED = {
    "shuffle": map_style("shuffle"),
    "buckets": map_style("buckets", num_workers=1),
    "in place": map_style("in place"),
    "generator": lambda: DataLoader(TensorDataset(torch.arange(12)), 3, True, generator=seeded(3)),
    "distributed": lambda: distributed(20, 2, 1),
    "asked sampler": PROTOCOL["sampler, workers"],
    "replayed lanes": lambda: DataLoader(Shards(9, "drawing"), 2, **WORKERS),
    "asked lanes": PROTOCOL["iterable, workers"],
}


@pytest.mark.parametrize("name", STORED)
def test_states_of_format_1_keep_loading(name):
    case = json.loads(FIXTURE.read_text())[name]
    loader = STORED[name]()
    loader.load_state_dict(case["state"])
    rest, end = json.loads(json.dumps([seen for seen, _ in train(loader)])), case["rest"].index(END)
    assert rest[:end] == case["rest"][:end]
    if isinstance(loader.dataset, Numbers) and not loader.num_workers:  # later epochs count the user's seeds
        rest, case["rest"] = samples(rest), samples(case["rest"])
    assert rest == case["rest"]


@pytest.mark.parametrize("done", [3, 70])
def test_a_stream_and_a_collate_fn_that_draw_from_one_generator(done):
    class Noise(IterableDataset):
        def __iter__(self):
            return (random.random() for _ in range(160))

    def make():
        torch.manual_seed(0)
        return DataLoader(Noise(), 2, num_workers=1, collate_fn=lambda batch: [*batch, random.random()])

    loader = make()
    batches = iter(loader)
    list(itertools.islice(batches, done))
    state, rest = loader.state_dict(), list(batches)
    resumed = make()
    resumed.load_state_dict(state)
    assert list(resumed) == rest and len(rest) == 80 - done


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_has_changed_late_in_its_epoch_is_refused(workers):
    class Lines(IterableDataset):
        def __init__(self, missing=None):
            self.missing = missing

        def __iter__(self):
            return (f"line {n}" for n in range(400) if n != self.missing)

    loader, resumed = (DataLoader(each, 2, num_workers=workers) for each in (Lines(), Lines(150)))
    list(itertools.islice(loader, 100))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="does not give what it gave before"):
        next(iter(resumed))


def test_a_datasets_state_settings_are_compared_in_place_of_its_lists():
    class Losses(Numbers):
        def __init__(self, version):
            super().__init__(8)
            self.version, self.losses = version, [random.random() for _ in range(8)]

        def state_settings(self):
            return {"version": (self.version,)}

    loader, resumed = DataLoader(Losses(1), 4), DataLoader(Losses(1), 4)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in resumed] == [[4, 5, 6, 7]]
    with pytest.raises(ValueError, match=r"state_settings\(\) was \{'version': \[1\]\}"):
        DataLoader(Losses(2), 4).load_state_dict(loader.state_dict())


class Draws:
    """Spent after one pass, unless a state is loaded."""

    def __init__(self):
        self.generator, self.given = seeded(1), 0

    def __iter__(self):
        while self.given < 20:
            self.given += 1
            yield int(torch.randint(9, (), generator=self.generator))

    def state_dict(self):
        return {"given": self.given, "generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.given = state["given"]
        self.generator.set_state(state["generator"])


class SavesTorchsGenerator(Numbers):
    def state_dict(self):
        return {"torch": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["torch"])


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, WORKERS], ids=str)
@pytest.mark.parametrize("iterable", [False, True])
def test_a_loader_that_has_ended_goes_back_to_its_state_as_in_torchdatas_manual(iterable, workers):
    source = {"dataset": SavesTorchsGenerator(9, "drawing"), "sampler": Draws()}
    loader = DataLoader(**{"dataset": CursorDataset(20)} if iterable else source, batch_size=2, **workers)
    batches, states = zip(*((plain(batch), loader.state_dict()) for batch in loader))
    for done in (3, 1):
        loader.load_state_dict(states[done - 1])
        assert tuple(map(plain, loader)) == batches[done:] != ()
