"""What libraries and users do around a loader: subclass it, keep its iterator, and give it odd sources."""

import itertools
import multiprocessing
import queue
import random
import threading
import time
from multiprocessing.context import SpawnContext
from types import SimpleNamespace

import pytest
import torch
from drop_in_helpers import Numbers, plain, seeded, worker
from test_drop_in_resume import Cursor, assert_resumes
from torch.utils.data import IterableDataset, get_worker_info

from dataloader2 import DataLoader
from datapipes.iter import IterableWrapper, JsonlSource

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]
PERSISTENT = {"num_workers": 1, "persistent_workers": True}


class ByEpoch(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(12), 12))


@pytest.mark.parametrize("through_loader", [True, False])
@pytest.mark.parametrize("done", [12, 14])
def test_the_epoch_of_a_stream_on_persistent_workers(through_loader, done):
    def run(loader):
        for epoch in range(loader.epoch, 3):
            (loader if through_loader else loader.dataset).set_epoch(epoch)
            yield from ((sample, loader.state_dict()) for sample in loader)

    seen, states = zip(*run(DataLoader(ByEpoch(), None, **PERSISTENT)))
    # As under torch, a call on the dataset does not reach the worker's copy.
    assert list(seen) == [
        n for e in range(3) for n in random.Random(e * through_loader).sample(range(12), 12)
    ]
    resumed = DataLoader(ByEpoch(), None, **PERSISTENT)
    resumed.load_state_dict(states[done - 1])
    assert tuple(sample for sample, _ in run(resumed)) == seen[done:]


class CountingStage:
    passes = 0

    def run(self, items):
        self.passes += 1
        return random.Random(self.passes).sample(items, len(items))


class Staged(IterableDataset):
    def __init__(self):
        self.parts = {"stages": [SimpleNamespace(inner=CountingStage())]}

    def __iter__(self):
        yield from self.parts["stages"][0].inner.run(range(8))


class StateMadeInIter(IterableDataset):
    def __iter__(self):
        self.cursor = {"at": 0}
        return self

    def __next__(self):
        self.cursor["at"] += 1
        return range(6)[self.cursor["at"] - 1] if self.cursor["at"] <= 6 else next(iter(()))

    def state_dict(self):
        return dict(self.cursor)

    def load_state_dict(self, state):
        self.cursor.update(state)


class ObjectKeys(Cursor):
    def __iter__(self):
        return (SimpleNamespace(number=number) for number in super().__iter__())


class ByObject:
    def __getitem__(self, key):
        return key.number


class NoLength:
    def __iter__(self):
        return iter([[0], [1, 2], [3, 4, 5]])

    def __len__(self):
        raise ValueError("not known beforehand")


ODD_SOURCES = {
    "a stage that counts its passes": lambda: DataLoader(Staged(), 2),
    "a state that iter makes": lambda: DataLoader(StateMadeInIter(), 2),
    "keys that are objects": lambda: DataLoader(ByObject(), 2, sampler=ObjectKeys(9), num_workers=1),
    "a length that raises": lambda: DataLoader(range(6), batch_sampler=NoLength(), num_workers=1),
}


@pytest.mark.parametrize("name", ODD_SOURCES)
def test_odd_sources_resume(name):
    make = ODD_SOURCES[name]
    assert_resumes(make, stride=3 if make().num_workers else 1, epochs=2)


@pytest.mark.parametrize("dataset", [lambda: range(12), ByEpoch])
def test_a_subclass_may_keep_one_iterator_for_several_epochs(dataset):
    class Keeps(DataLoader):
        def __init__(self):
            super().__init__(dataset(), None, **PERSISTENT)
            self.kept = super().__iter__()

        def __iter__(self):
            return itertools.islice(self.kept, 4)

    loader, resumed, seen = Keeps(), Keeps(), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        loader.state_dict()
        seen += loader
    resumed.load_state_dict(loader.state_dict())
    assert resumed.epoch == 1
    assert seen + list(resumed) == list(dataset())


def test_a_wrapper_of_the_iterator_may_forward_torchs_reset():
    class Wrapping(DataLoader):
        def _get_iterator(self):
            inner = super()._get_iterator()
            methods = {
                "__next__": lambda _: next(inner),
                "_reset": lambda _, given: inner._reset(given, False),
            }
            return type("Wrapper", (), methods)()

    loader = Wrapping(range(3), None, **PERSISTENT)
    assert [list(loader), list(loader)] == [[0, 1, 2]] * 2


def test_the_iterator_gives_the_state_as_in_torchdata():
    batches, resumed = iter(DataLoader(range(5), None)), DataLoader(range(5), None)
    next(batches)
    resumed.load_state_dict(batches.state_dict())
    assert list(resumed) == [1, 2, 3, 4]


class Threads(SpawnContext):
    Queue = type("Inbox", (queue.Queue,), dict.fromkeys(["close", "cancel_join_thread"], lambda self: None))
    Process = type("Worker", (threading.Thread,), {"pid": property(id)})


def test_a_context_of_threads_gives_the_batches_of_workers():
    def lengthen(_):
        get_worker_info().dataset.length = 20

    def run(kind, context):
        arguments = {"worker_init_fn": lengthen, "multiprocessing_context": context, "generator": seeded(0)}
        return plain(list(kind(Numbers(9), 2, sampler=range(5, 15), num_workers=2, **arguments)))

    with pytest.warns(UserWarning, match="are threads"):
        assert run(DataLoader, Threads()) == run(torch.utils.data.DataLoader, "fork")
    assert worker()[0] == -1


@pytest.fixture
def numbers(tmp_path):
    (path := tmp_path / "numbers.jsonl").write_text("".join(f"{n}\n" for n in range(20)))
    return str(path)


def test_an_indexed_source_is_a_map_style_dataset(numbers):
    def run(kind, dataset):
        return plain(list(kind(dataset, 3, True, num_workers=2, generator=seeded(0))))

    assert run(DataLoader, JsonlSource(numbers)) == run(torch.utils.data.DataLoader, range(20))
    assert_resumes(lambda: DataLoader(JsonlSource(numbers), 6, True), epochs=2)


def test_a_generator_that_a_source_holds_is_seeded_like_a_datasets(numbers):
    class Noisy(JsonlSource):
        rng = random.Random(0)

        def __getitems__(self, indices):
            return [self.rng.random() for _ in indices]

    assert len(set(torch.cat(list(DataLoader(Noisy(numbers), 5, num_workers=2))).tolist())) == 20


@pytest.mark.parametrize("stage", ["shuffle", "enumerate", "sharding_round_robin_dispatch"])
def test_a_pipe_that_each_worker_would_give_whole_is_refused(numbers, stage):
    for source in (JsonlSource(numbers), IterableWrapper(range(20))):
        pipe = getattr(source, stage)()
        assert len(list(DataLoader(pipe, None, num_workers=1))) == 20
        with pytest.raises(ValueError, match="Add sharding_filter"):
            iter(DataLoader(pipe, None, num_workers=2))


def test_a_stream_that_each_worker_gives_whole_raises_once_it_passes_its_length():
    class Sized(ByEpoch):
        def __len__(self):
            return 12

    class ByWorker(Sized):
        def __iter__(self):
            return iter(range(worker()[0], 24, 2))

    with pytest.raises(ValueError, match="its own share"):
        list(DataLoader(Sized(), 2, num_workers=2))
    assert len(list(DataLoader(ByWorker(), 2, num_workers=2))) == 12


def test_the_workers_of_a_slow_loop_are_as_far_ahead_as_torchs():
    level = multiprocessing.Value("i", 0)

    class Curriculum(Numbers):
        def __getitem__(self, index):
            return level.value

    seen = []
    for level.value, batch in enumerate(DataLoader(Curriculum(30), None, num_workers=2)):
        seen.append(level.value - batch)
        time.sleep(0.01)
    assert max(seen) <= 2 * 2 + 1


def test_a_shuffle_whose_order_is_made_on_another_device(monkeypatch):
    class Elsewhere(torch.Tensor):
        def numpy(self, *, force=False):
            assert force
            return self.as_subclass(torch.Tensor).numpy()

    wanted = plain(list(torch.utils.data.DataLoader(range(6), 3, True, generator=seeded(0))))
    randperm = torch.randperm
    monkeypatch.setattr(torch, "randperm", lambda *args, **kw: randperm(*args, **kw).as_subclass(Elsewhere))
    assert plain(list(DataLoader(range(6), 3, True, generator=seeded(0)))) == wanted
