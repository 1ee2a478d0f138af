"""What the workers of `dataloader2.DataLoader` add to torch's, and what they keep."""

import gc
import itertools
import multiprocessing
import os
import signal
import threading
import time

import psutil
import pytest
import torch
from drop_in_helpers import Numbers, Shards, plain, seed_everything, worker
from torch.utils.data import IterableDataset

from dataloader2 import DataLoader

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def workers_now():
    return [each for each in multiprocessing.active_children() if each.name.startswith("dataloader2")]


@pytest.mark.parametrize("dataset", [Numbers, Shards])
def test_a_killed_worker_is_replaced_and_the_data_is_the_same(dataset):
    def run(kill):
        seed_everything(0)
        others = workers_now()
        loader, seen = (
            DataLoader(dataset(60, "drawing"), 2, num_workers=2, persistent_workers=True, prefetch_factor=2),
            [],
        )
        for _ in range(2):
            for batch in loader:
                seen.append(plain(batch))
                if kill and loader.step == 5:
                    os.kill(next(each for each in workers_now() if each not in others).pid, signal.SIGKILL)
        return seen, loader.stats().restarts

    with pytest.warns(RuntimeWarning, match="was killed by SIGKILL"):
        assert run(kill=True) == (run(kill=False)[0], 2)


def test_each_epoch_sees_the_dataset_as_it_is_unless_the_workers_persist():
    for persistent, expected in [(False, [1, 2]), (True, [1, 1])]:
        data, seen = [1], []
        loader = DataLoader(data, num_workers=1, persistent_workers=persistent)
        for _ in range(2):
            seen += [batch.item() for batch in loader]
            data[0] += 1
        assert seen == expected


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_end_with_their_iterator_or_loader(persistent):
    others = workers_now()
    loader = DataLoader(range(1000), num_workers=2, persistent_workers=persistent)
    gc.disable()
    try:
        for _ in loader:
            pids = [each.pid for each in workers_now() if each not in others]
            break
        assert [psutil.pid_exists(pid) for pid in pids] == [persistent] * 2
        assert loader.step == 1
        del loader
        assert not any(map(psutil.pid_exists, pids))
    finally:
        gc.enable()


class Gated(Numbers):
    """Sample 0 comes only once the gate is open."""

    def __init__(self, length):
        super().__init__(length)
        self.gate = multiprocessing.Event()

    def __getitem__(self, index):
        assert index or self.gate.wait(60)
        return index


class GatedShards(IterableDataset):
    def __init__(self, length):
        self.data = Gated(length)
        self.gate = self.data.gate

    def __iter__(self):
        return map(self.data.__getitem__, range(worker()[0], len(self.data), 2))


@pytest.mark.parametrize("dataset", [Gated, GatedShards])
def test_out_of_order_a_slow_batch_holds_up_no_other_and_a_resume_gives_the_rest(dataset):
    loader, resumed = (DataLoader(dataset(20), None, num_workers=2, in_order=False) for _ in range(2))
    batches = iter(loader)
    early = list(itertools.islice(batches, 6))
    resumed.load_state_dict(loader.state_dict())
    loader.dataset.gate.set(), resumed.dataset.gate.set()
    assert 0 not in early
    assert sorted(early + list(batches)) == sorted(early + list(resumed)) == list(range(20))


class Asleep(Numbers):
    def __init__(self, flag):
        super().__init__(6)
        self.flag = flag

    def __getitem__(self, index):
        if index == 3 and self.flag.exists():
            time.sleep(60)
        return index


def test_a_time_out_is_torchs_error_and_the_loop_can_go_on(tmp_path):
    (flag := tmp_path / "flag").touch()
    batches, seen = iter(DataLoader(Asleep(flag), None, num_workers=1, timeout=1, prefetch_factor=1)), []
    with pytest.raises(RuntimeError, match=r"(?s)DataLoader timed out after 1 seconds.*batch 3.*__getitem__"):
        seen.extend(batches)
    flag.unlink()
    assert seen + list(batches) == list(range(6))


class Watched:
    def __init__(self):
        self.read = 0

    def __iter__(self):
        for self.read in range(1, 41):
            yield self.read


@pytest.mark.parametrize("factor", [None, 3])
def test_a_sampler_that_computes_as_it_goes_is_read_when_torch_reads_it(factor):
    def run(cls):
        loader = cls(range(50), 2, sampler=Watched(), num_workers=2, prefetch_factor=factor)
        return [loader.sampler.read for _ in loader]

    assert run(DataLoader) == run(torch.utils.data.DataLoader)


def test_spawned_workers_take_a_lambda_and_give_the_same_batches():
    def run(context):
        torch.manual_seed(0)
        loader = DataLoader(
            Numbers(6, "drawing"),
            2,
            True,
            num_workers=1,
            multiprocessing_context=context,
            collate_fn=lambda samples: samples,
        )
        return list(loader)

    assert run("spawn") == run("fork")


def test_errors_keep_their_type_and_name_the_sample():
    with pytest.raises(ZeroDivisionError) as caught:
        list(DataLoader(Numbers(9, "failing"), 2, num_workers=1))
    assert caught.value.__notes__ == ["Raised by Numbers[3]."]
    assert "drop_in_helpers.py" in str(caught.value.__cause__)
    with pytest.raises(KeyError):
        next(iter(DataLoader(range(3), num_workers=1, worker_init_fn={}.__getitem__)))
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(DataLoader(range(3), collate_fn=lambda samples: next(iter(()))))


def test_batches_that_are_kept_stay_as_they_were():
    images = torch.arange(40.0).view(40, 1).expand(40, 30_000)
    for workers in (0, 2):
        kept = list(DataLoader(list(images), 2, num_workers=workers))
        assert torch.equal(torch.cat(kept), images)


@pytest.mark.parametrize("workers", [0, 1])
def test_stats_count_samples_and_batches(workers):
    loader = DataLoader(Numbers(10), 4, num_workers=workers)
    list(loader), list(loader)
    stats = loader.stats()
    assert [(row.name, row.items_out) for row in stats.stages] == [("Numbers", 20), ("default_collate", 6)]
    assert "6 batches" in str(stats)


class Pinnable:
    def __init__(self, samples):
        self.samples, self.pinned_by = samples, None

    def pin_memory(self):
        self.pinned_by, self.threads = threading.current_thread(), torch.get_num_threads()
        return self


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Numbers, Shards])
def test_with_an_accelerator_batches_are_pinned_and_beside_the_loop_if_there_are_workers(
    monkeypatch, dataset, workers
):
    devices = []
    fakes = {
        "is_available": lambda: True,
        "current_accelerator": lambda: torch.device("cuda"),
        "current_device_index": lambda: 3,
        "set_device_index": devices.append,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.accelerator, name, fake)
    batches = list(DataLoader(dataset(40), 2, num_workers=workers, collate_fn=Pinnable, pin_memory=True))
    assert {sample for batch in batches for sample in batch.samples} == set(range(40))
    (thread,) = {batch.pinned_by for batch in batches}
    assert thread is not None
    assert not workers or {batch.threads for batch in batches} == {1}
    assert (thread is threading.current_thread(), devices) == (not workers, [3] * bool(workers))


def test_the_benchmark_runs_and_checks_the_samples(capsys):
    from benchmarks import drop_in

    threads = torch.get_num_threads()
    try:
        drop_in.main(["--quick", "--rounds", "1", "--only", "tensors", "start"])
    finally:
        torch.set_num_threads(threads)
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[2:]] == ["tensors", "start"]
