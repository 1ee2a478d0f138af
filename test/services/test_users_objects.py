"""Datasets and functions that hold files, generators, memory maps or settings, under workers."""

import multiprocessing
import os
import sys
import warnings
import zipfile

import numpy as np
import pytest
import torch

from dataloader2 import DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from datapipes.iter import IterableWrapper
from reading_service._protocol.pickling import dumps_pipeline, thaw

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def processes(count=2, method="fork"):
    return MultiProcessingReadingService(count, method, timeout=60)


def threads():
    return ThreadedReadingService(2, timeout=60)


class Calls(torch.utils.data.Dataset):
    """Sample i is `read(self, i)`."""

    def __init__(self, read, length=8, **attributes):
        vars(self).update(read=read, length=length, **attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(self, index)


class Rows(Calls):
    def __init__(self, file, length=4000):
        self.file, self.length = file, length

    def __getitem__(self, index):
        self.file.seek(8 * index)
        return int(self.file.read(8))


def warnings_of(pipe, service):
    with warnings.catch_warnings(record=True) as caught, DataLoader2(pipe, reading_service=service) as loader:
        warnings.simplefilter("always")
        list(loader), list(loader)
    return [str(each.message) for each in caught if each.category is UserWarning]


@pytest.fixture
def rows(tmp_path):
    (path := tmp_path / "rows").write_bytes(b"".join(b"%8d" % n for n in range(4000)))
    return path


@linux_only
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("buffering", [0, 64])
def test_forked_workers_have_their_own_position_in_an_open_file(rows, buffering):
    with open(rows, "rb", buffering) as file:
        pipe = IterableWrapper(Rows(file)).enumerate().shuffle().sharding_filter().batch(50)
        assert file.read(8) == b"       0"
        with DataLoader2(pipe, reading_service=processes(3)) as loader:
            assert sorted(pair for batch in loader for pair in batch) == [(n, n) for n in range(4000)]
        assert file.read(8) == b"       1"


@linux_only
def test_forked_workers_can_read_an_open_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for n in range(400):
            archive.writestr(str(n), str(n) * 3000)
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        dataset = Calls(lambda _, n: archive.read(str(n)) == b"%d" % n * 3000, 400)
        with DataLoader2(IterableWrapper(dataset).shuffle(), reading_service=processes(3)) as loader:
            assert list(loader) == [True] * 400


def test_memory_maps_travel_as_their_place_in_the_file(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(np.arange(400_000).reshape(-1, 4)))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    for array in (mapped, mapped[::-3, 1:], np.asarray(mapped)[5:], mapped.T):
        data = dumps_pipeline(array, [], spawning=True)
        again = thaw(data)
        assert len(data) < 2000 and type(again) is type(array) and np.array_equal(again, array)
        assert not again.flags.writeable
    changed = np.load(tmp_path / "a.npy", mmap_mode="c")
    changed[500] = -1
    assert np.array_equal(thaw(dumps_pipeline(changed, [], spawning=True)), changed)
    np.save(tmp_path / "b.npy", np.zeros_like(mapped))
    os.replace(tmp_path / "b.npy", tmp_path / "a.npy")
    assert np.array_equal(thaw(dumps_pipeline(mapped, [], spawning=True)), mapped)


@pytest.mark.full
def test_a_spawned_worker_maps_the_file(tmp_path):
    mapped = np.memmap(tmp_path / "a", np.int64, "w+", shape=(6, 2))
    mapped[:, 0] = range(6)
    pipe = IterableWrapper(mapped).sharding_filter().map(lambda row: (int(row[0]), str(mapped.filename)))
    with DataLoader2(pipe, reading_service=processes(1, "spawn")) as loader:
        assert list(loader) == [(n, str(tmp_path / "a")) for n in range(6)]


def test_a_batch_is_private_on_both_sides_of_a_fork():
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def child(first, second):
        second.fill(-1)
        theirs.send(None)
        theirs.recv()
        theirs.send(np.unique(first).tolist())

    pipe = IterableWrapper(range(40)).sharding_filter().map(lambda n: torch.full((30_000,), n))
    with DataLoader2(pipe.batch(1).collate(), reading_service=processes(1)) as loader:
        batches = iter(loader)
        first, second = next(batches), next(batches)
        process = context.Process(target=lambda: child(first.numpy(), second.numpy()))
        process.start()
        assert ours.poll(30) and ours.recv() is None
        assert second.unique().tolist() == [1]
        first.fill_(-2)
        first = second = None
        assert [batch.unique().tolist() for batch in batches] == [[n] for n in range(2, 40)]
        ours.send(None)
        assert ours.poll(30) and ours.recv() == [0]
        process.join()


def test_a_collate_fn_in_the_training_process_gets_a_warning():
    batches = IterableWrapper(range(8)).sharding_filter().filter(bool).batch(2)
    (message,) = warnings_of(batches.collate(sum), processes())
    assert message.startswith("collate(sum) runs in the training process")
    assert not warnings_of(batches.collate(), processes()) + warnings_of(batches.map(sum), processes())


def test_switching_off_the_transform_that_copied_a_scratch_buffer():
    def read(dataset, index):
        dataset.scratch[0] = index
        return dataset.transform(dataset.scratch)

    dataset = Calls(read, 200, scratch=np.zeros(1), transform=np.copy)
    with DataLoader2(IterableWrapper(dataset).batch(4).collate()) as loader:
        for dataset.transform in np.copy, np.asarray:
            assert torch.cat(list(loader)).flatten().tolist() == list(range(200))
