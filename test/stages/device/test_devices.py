"""pin_memory() and to_device(). The tests at the end need CUDA, and skip without it."""

import dataclasses
import random
import threading
from collections import OrderedDict, UserDict, namedtuple
from itertools import islice
from types import MappingProxyType

import pytest
import torch
from conformance import WITHOUT_THREADS, assert_same, check_promises

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes._samples import pinning
from datapipes._stages.device.transfer import Ahead, DeviceStage, Transfer
from datapipes.iter import IterableWrapper, PinMemory
from datapipes.testing import assert_resumes

pytestmark = pytest.mark.filterwarnings("ignore:.*runs in the training process")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    name: str = "a"


class Overlapped(DeviceStage):
    """Looks ahead as `to_device("cuda")` does, and logs each step with its thread."""

    def __init__(self, datapipe, log=None):
        super().__init__(datapipe)
        self.log = [].append if log is None else log.append

    def _transfer(self):
        def step(name):
            return lambda batch=None: (self.log((name, batch, threading.current_thread())), batch)[1]

        return Transfer(step("start"), step("finish"), Ahead.ANYWHERE, step("settle"))


def items():
    noisy = IterableWrapper(range(14)).shuffle().sharding_filter().map(lambda n: n + random.random())
    return noisy.batch(3).collate()


def lanes():
    rows = IterableWrapper(range(5)).sharding_filter(lanes=2).flatmap(lambda n: [n, n + random.random()])
    return rows.batch(2).collate()


def fed():
    head = IterableWrapper(range(9)).map(lambda n: n + random.random()).sharding_round_robin_dispatch()
    return head.map(lambda n: -n).batch(2).collate()


def with_work_in_the_tail():
    return items().enumerate().map(lambda pair: pair[1] + random.random())


def test_nested_batches_are_moved_and_keep_their_types():
    x = torch.ones(2)
    batch = OrderedDict(
        pair=Pair(x, [x, (x, "text")]), frozen=Frozen(x), user=UserDict(x=x), view=MappingProxyType({"x": x})
    )
    batch["rest"] = rest = [b"raw", None, 3, torch.Size([2]), Frozen]
    (moved,) = IterableWrapper([batch], deepcopy=False).to_device("meta")
    pair = moved["pair"]
    tensors = [pair.x, pair.y[0], pair.y[1][0], moved["frozen"].x, moved["user"]["x"], moved["view"]["x"]]
    assert all(tensor.is_meta for tensor in tensors)
    assert [type(moved), *map(type, moved.values())] == [OrderedDict, Pair, Frozen, UserDict, dict, list]
    assert (pair.y[1][1], moved["frozen"].name, moved["rest"]) == ("text", "a", rest)
    assert batch["pair"].y[0] is batch["frozen"].x is batch["user"]["x"] is x


def test_an_object_with_a_to_method_moves_itself():
    class InPlace:
        def to(self, device):
            self.device = device

    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    ((moved, own),) = IterableWrapper([(packed, InPlace())], deepcopy=False).to_device("meta")
    assert moved.data.is_meta and moved.batch_sizes.is_cpu
    assert own.device == torch.device("meta")


def test_pin_memory_fn_finds_what_can_be_pinned(monkeypatch):
    class Legacy:
        def pin_memory(self, device):
            return f"pinned for {device}"

    class Modern:
        def pin_memory(self):
            return "pinned"

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(pinning, "pinned", lambda tensor: "pinned tensor")
    meta = torch.ones(1, device="meta")
    batch = {"x": Pair(torch.ones(1), "text"), "own": [Legacy(), Modern()], "meta": meta}
    wanted = {"x": Pair("pinned tensor", "text"), "own": ["pinned for 1", "pinned"], "meta": meta}
    assert pinning.pin_memory_fn(batch, 1) == wanted


def test_pin_memory_has_the_old_interface():
    pipe = IterableWrapper([1, 2]).pin_memory(0, lambda item, device: (item, device))
    assert isinstance(pipe, PinMemory) and len(pipe) == 2 and not pipe.is_replicable()
    batches = iter(pipe)
    assert next(batches) == (1, 0)
    pipe.pause()
    pipe.resume()
    assert list(batches) == [(2, 0)]
    pipe.shutdown()


def test_bad_arguments_are_named():
    pipe = IterableWrapper([torch.ones(1)])
    with pytest.raises(ValueError, match="'gpu'"):
        pipe.to_device("gpu")
    with pytest.raises(ValueError, match="'gpu'"):
        pipe.pin_memory("gpu")
    with pytest.raises(TypeError, match="pin_memory_fn"):
        pipe.pin_memory(pin_memory_fn=3)
    with pytest.raises(RuntimeError, match=r"to_device\(cuda:99\) needs a CUDA device"):
        list(pipe.to_device(99))


@pytest.mark.parametrize("make", [items, lanes, fed, with_work_in_the_tail])
@pytest.mark.parametrize(
    "add", [Overlapped, pytest.param(lambda pipe: pipe.pin_memory().to_device("cpu"), marks=pytest.mark.full)]
)
def test_the_stages_change_neither_data_nor_states(make, add):
    services = {name: WITHOUT_THREADS[name] for name in ("in process", "1 process")}
    expected = check_promises(lambda: add(make()), services)[0]
    bare, moved = DataLoader2(make(), seed=7), DataLoader2(add(make()), seed=7)
    for wanted, batch, _ in zip(expected, bare, moved, strict=True):
        assert_same(batch, wanted, "without the stage")
        assert bare.state_dict() == moved.state_dict()


def test_looking_ahead_resumes_around_skipped_samples():
    def make():
        return Overlapped(IterableWrapper([1, 0, 2, 0, 4]).map(lambda n: 4 // n, on_error=lambda _: None))

    assert assert_resumes(make) == [4, 2, 1]


def test_the_next_copy_starts_before_a_batch_is_delivered_and_after_the_last_has_ended():
    log = []
    assert next(iter(Overlapped(range(5), log))) == 0
    assert [entry[:2] for entry in log] == [("start", 0), ("settle", None), ("start", 1), ("finish", 0)]


@pytest.mark.parametrize(
    ("make", "workers", "on_a_thread"),
    [
        (items, 1, True),
        (lanes, 1, True),
        (items, 0, False),
        (fed, 1, False),
        (with_work_in_the_tail, 1, False),
    ],
)
def test_a_thread_is_used_only_where_it_runs_no_user_code(make, workers, on_a_thread):
    log, service = [], MultiProcessingReadingService(workers, "fork")
    with DataLoader2(Overlapped(make(), log), reading_service=service) as loader:
        list(loader)
    here = {(name, thread is threading.current_thread()) for name, _, thread in log}
    assert here == {("start", not on_a_thread), ("settle", not on_a_thread), ("finish", True)}


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_comes_after_the_batches_before_it(workers):
    pipe = Overlapped(IterableWrapper([2, 1, 0]).sharding_filter().map(lambda n: 2 // n))
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(workers, "fork")) as loader:
        batches = iter(loader)
        assert list(islice(batches, 2)) == [1, 2]
        with pytest.raises(ZeroDivisionError):
            next(batches)


def large(number):
    return torch.full((1 << 20,), float(number))


@needs_cuda
def test_pinned_batches_survive_the_callers_own_copies():
    copies = []
    for batch in IterableWrapper(range(20)).map(large).pin_memory():
        assert batch.is_pinned()
        torch.cuda._sleep(10_000_000)  # the copy is still to come when the batch is dropped
        copies.append(batch.to("cuda", non_blocking=True))
    assert_same([copy.cpu() for copy in copies], list(map(large, range(20))), "copies")


@needs_cuda
@pytest.mark.parametrize("workers", [0, 2])
def test_device_memory_is_not_reused_under_a_slow_kernel(workers):
    pipe = IterableWrapper(range(20)).sharding_filter().map(large).to_device("cuda")
    means = []
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(workers, "fork")) as loader:
        for batch in loader:
            torch.cuda._sleep(10_000_000)
            means.append(batch.double().mean())
    assert torch.stack(means).tolist() == list(range(20))


@needs_cuda
def test_a_source_may_refill_its_own_pinned_buffer():
    buffer = torch.empty(1 << 24).pin_memory()
    batches = list(IterableWrapper(range(8)).map(buffer.fill_).to_device("cuda"))
    assert [batch.unique().tolist() for batch in batches] == [[number] for number in range(8)]


@needs_cuda
def test_unusual_tensors_reach_the_gpu():
    batch = [torch.ones(1).expand(3, 3), torch.eye(3).to_sparse(), torch.empty(0), torch.ones(2).cuda()]
    (moved,) = IterableWrapper([batch], deepcopy=False).pin_memory().to_device("cuda")
    assert all(tensor.is_cuda for tensor in moved)
    assert_same([t.to_dense().cpu() for t in moved], [t.to_dense().cpu() for t in batch], "moved")


@needs_cuda
def test_the_cuda_path_keeps_the_promises():
    check_promises(lambda: items().pin_memory().to_device("cuda"), WITHOUT_THREADS)
