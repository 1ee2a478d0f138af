"""What accelerators and Windows need, checked without them: with "meta", fake tensors and spies."""

import contextlib
import multiprocessing
import threading
from multiprocessing import connection
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from torch._subclasses import FakeTensorMode

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
    ThreadedReadingService,
)
from dataloader2.random import dist_share_seed
from dataloader2.training import gather_outputs, reduce_outputs
from dataloader2.training._replicas import Replicas
from datapipes._random import cuda_rng
from datapipes.iter import IterableWrapper
from datapipes.utils import pin_memory_fn
from reading_service._transport import waiting


@pytest.mark.slow
def test_ranks_vote_under_another_default_device():
    def job(rank):
        rows = torch.arange(16.0).reshape(8, 2)
        torch.set_default_device("meta")
        pipe = IterableWrapper(list(rows)).sharding_filter().filter(lambda row: True).batch(2).collate()
        service = SequentialReadingService(
            DistributedReadingService(), MultiProcessingReadingService(1, "fork")
        )
        with DataLoader2(pipe, reading_service=service) as loader:
            firsts = [batch[:, 0].tolist() for batch in loader]
        mean = reduce_outputs(gather_outputs(rows[rank, 1]), weights=[3, 1])
        return (
            firsts,
            list(IterableWrapper(range(2 + rank)).fullsync(20)),
            dist_share_seed(rank + 4),
            mean.item(),
        )

    assert run_ranks(job, 2) == [([[0, 4], [8, 12]], [0, 1], 4, 1.5), ([[2, 6], [10, 14]], [0, 1], 4, 1.5)]


@pytest.fixture
def nccl(monkeypatch):
    """A stand-in for two NCCL ranks that say the same. Lists the device that each collective used."""
    used, current = [], [torch.device("cuda", 0)]

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    def all_gather_object(values, value, group):
        used.append(current[-1])
        values[:] = [value, value]

    for name, function in {
        "is_initialized": lambda: True,
        "get_rank": lambda group=None: 0,
        "get_global_rank": lambda group, rank: rank,
        "get_world_size": lambda group=None: 2,
        "get_backend_config": lambda group: "cuda:nccl",
        "all_gather_object": all_gather_object,
        "broadcast_object_list": lambda *args: used.append(current[-1]),
    }.items():
        monkeypatch.setattr(dist, name, function)
    monkeypatch.setattr(torch.cuda, "device", device)
    return used


def test_gather_outputs_gives_nccl_only_tensors_on_this_ranks_gpu(nccl):
    gpu = torch.device("cuda", 1)
    with FakeTensorMode(), mock.patch("dataloader2.training._outputs._Gather.apply") as gather:
        gather.side_effect = lambda group, lengths, *tensors: tensors
        whole = gather_outputs({"count": torch.ones(1), "scores": torch.ones(3, 2, device=gpu)})
    assert [tensor.device for tensor in gather.call_args.args[2:]] == [gpu, gpu] and nccl == [gpu]
    assert (whole["count"].device.type, whole["scores"].device) == ("cpu", gpu)


def test_objects_are_sent_from_this_ranks_gpu(nccl):
    gpu = torch.device("cuda", 1)
    model = mock.Mock(torch.nn.parallel.DistributedDataParallel, process_group=None)
    model.modules.return_value = [model]
    assert Replicas(model, gpu).gather("a") == ["a", "a"]
    bound = SimpleNamespace(bound_device_id=gpu)
    assert dist_share_seed(3, bound) == 3 and gather_outputs({"a": "b"}, bound) == {"a": "b"}
    assert nccl == [gpu] * 3


def test_an_optional_argument_of_pin_memory_is_left_alone(monkeypatch):
    class Graph:  # as in PyTorch Geometric, where the arguments are the attributes to pin
        def pin_memory(self, *names):
            return names

    class Optional:
        def pin_memory(self, copy=False):
            return copy

    class Required:
        def pin_memory(self, device):
            return device

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert pin_memory_fn([Graph(), Optional(), Required()], 1) == [(), False, 1]


@pytest.fixture
def four_gpus(monkeypatch):
    """A stand-in whose current device belongs to the thread, as CUDA's does. The test's own is 3."""
    here = threading.local()
    for name, function in {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "current_device": lambda: getattr(here, "index", 0),
        "set_device": lambda index: setattr(here, "index", index),
        "device": contextlib.nullcontext,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    torch.cuda.set_device(3)


def current_device(*_):
    return torch.cuda.current_device()


@pytest.mark.parametrize(
    ("use", "workers"),
    [
        (lambda pipe: pipe.map(current_device), 2),
        (lambda pipe: pipe.map(current_device).prefetch(2), 0),
        (lambda pipe: pipe.threadpool_map(current_device), 2),
        (lambda pipe: pipe.pin_memory(pin_memory_fn=lambda batch, device: device).prefetch(2).prefetch(2), 0),
    ],
)
def test_the_loaders_threads_use_the_callers_device(four_gpus, use, workers):
    service = ThreadedReadingService(workers) if workers else None
    with DataLoader2(use(IterableWrapper(range(2)).sharding_filter()), reading_service=service) as loader:
        assert list(loader) == [3, 3]


def test_the_pinning_thread_takes_one_core(four_gpus):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        pipe = IterableWrapper(range(2)).sharding_filter()
        pipe = pipe.pin_memory(pin_memory_fn=lambda *_: torch.get_num_threads())
        with DataLoader2(pipe, reading_service=ThreadedReadingService(1)) as loader:
            assert (list(loader), torch.get_num_threads()) == ([1, 1], 2)
    finally:
        torch.set_num_threads(before)


def start_cuda():
    """What torch does when CUDA is first used, with CPU generators in place of two devices'."""
    if not torch.cuda.default_generators:
        torch.cuda.default_generators = torch.Generator(), torch.Generator()
        torch.cuda.device_count = lambda: 2
        queued = [*torch.cuda._queued_calls, *filter(None, torch.cuda._lazy_seed_tracker.get_calls())]
        for call, _ in queued:
            if call.__module__ != "torch.cuda":  # those ask the driver
                call()


def cuda_draw(item=None):
    start_cuda()
    return torch.rand((), generator=torch.cuda.default_generators[1]).item()


@pytest.mark.parametrize("lanes", [None, 4])
def test_workers_seed_the_cuda_generators(lanes):
    def draws(workers):
        pipe = IterableWrapper(range(8)).sharding_filter(lanes=lanes)
        if lanes:  # the lanes of one worker take turns, each in the middle of its draws
            pipe = pipe.flatmap(lambda _: (cuda_draw() for _ in range(3)))
        pipe = pipe.map(lambda item: (item, cuda_draw()))
        with DataLoader2(pipe, None, MultiProcessingReadingService(workers, "fork"), seed=0) as loader:
            return [*loader, *loader]

    torch.manual_seed(0)  # as scripts do; torch keeps it for when CUDA starts
    alone = draws(1)
    assert alone == draws(2) and len({draw for _, draw in alone}) == len(alone)


@pytest.mark.parametrize(
    "service", [None, ThreadedReadingService(2), MultiProcessingReadingService(1, "fork")]
)
def test_the_training_process_keeps_its_cuda_generators(service, monkeypatch):
    generator = mock.Mock()
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    queued = len(torch.cuda._queued_calls), list(torch.cuda._lazy_seed_tracker.get_calls())
    pipe = IterableWrapper(range(4)).sharding_filter().map(lambda _: torch.cuda.is_initialized())
    with DataLoader2(pipe, reading_service=service) as loader:
        assert not any(loader)
    assert (len(torch.cuda._queued_calls), torch.cuda._lazy_seed_tracker.get_calls()) == queued
    assert not generator.mock_calls and not cuda_rng.GENERATORS


def test_more_handles_than_one_wait_on_windows_takes(monkeypatch):
    def limited(objects, timeout):
        assert len(objects) < 63
        return connection.wait(objects, timeout)

    monkeypatch.setattr(waiting, "sys", SimpleNamespace(platform="win32", version_info=(3, 12)))
    monkeypatch.setattr(waiting, "connection", SimpleNamespace(wait=limited))
    readers, writers = map(list, zip(*(multiprocessing.Pipe(duplex=False) for _ in range(130))))
    assert waiting.wait_for_any(readers, 0.01) == []
    threading.Timer(0.02, writers[-1].send_bytes, [b""]).start()
    assert waiting.wait_for_any(readers, None) == readers[-1:]
    writers[0].send_bytes(b"")
    assert waiting.wait_for_any(readers, 0) == [readers[0], readers[-1]]
