"""What a worker makes is what the caller gets, and is the caller's to keep."""

import collections
import dataclasses
import os
import pickle
import socket
import warnings

import numpy as np
import pytest
import torch

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import IterableWrapper
from datapipes.map import SequenceWrapper
from reading_service._transport import long_lists, segments
from reading_service._transport.long_lists import PackedList


@pytest.fixture(params=["anonymous", "named"])
def memory(request, monkeypatch):
    """Both kinds of shared memory, neither of which may leave a name behind."""
    if request.param == "named":
        monkeypatch.setattr(segments, "has_anonymous_memory", lambda: False)
    token = f"{os.getpid():x}x"
    numbers = iter(range(1000))
    monkeypatch.setattr("secrets.token_hex", lambda _: f"{token}{next(numbers)}")
    yield
    if os.path.isdir("/dev/shm"):
        assert [name for name in os.listdir("/dev/shm") if token in name] == []


def loader_of(pipe, workers=2):
    return DataLoader2(pipe, reading_service=MultiProcessingReadingService(workers, "fork", timeout=20))


def made_by(make, count):
    return IterableWrapper(range(count)).sharding_filter().map(make)


def spelt(value):
    """Types, shapes and exact contents, in a form that `==` compares."""
    if isinstance(value, torch.Tensor):
        plain = value.detach().to_dense() if not value.is_quantized else value.dequantize()
        data = torch.empty(plain.shape, dtype=plain.dtype).copy_(plain).reshape(-1).view(torch.uint8)
        details = value.dtype, value.shape, value.layout, value.requires_grad, vars(value)
        return type(value), details, data.numpy().tobytes()
    if isinstance(value, np.ndarray):
        data = value.tobytes() if value.dtype.kind in "biufcmMSU" and value.dtype.char not in "gG" else None
        return type(value), value.dtype, value.shape, data or repr(value.tolist())
    if isinstance(value, dict):
        return type(value), [(key, spelt(part)) for key, part in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), [spelt(part) for part in value]
    return (type(value), spelt(vars(value))) if dataclasses.is_dataclass(value) else (type(value), value)


def views(base):
    cube = base.reshape(-1, 4, 6)
    return [
        cube,
        cube[::2, 1:, ::3],
        cube.swapaxes(0, 2),
        cube.swapaxes(0, 1)[1:],
        cube[1, 2, 3, ...],
        cube[:0],
    ]


def tensors():
    names = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64"
    for name in f"{names} complex32 complex64 complex128 float8_e4m3fn float8_e5m2".split():
        for size in (48, 48_000):
            yield views((torch.arange(size) % 97).float().to(getattr(torch, name)))
    tagged, grid = torch.ones(3), torch.arange(24_000.0).reshape(2, 3, 40, 100)
    tagged.label = "kept"
    yield [tagged, grid.contiguous(memory_format=torch.channels_last), grid[0, 0, 0].expand(50, 100)]
    yield [torch.tensor([1 + 2j]).conj(), torch.tensor([1 + 2j]).conj().imag, torch.eye(3).to_sparse()]
    yield [torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2)), grid.unfold(3, 10, 5)]


class Boxes(torch.Tensor):
    """Like torchvision's: it has attributes, and operations give plain tensors."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


class Counted(Boxes):
    def __setstate__(self, state):
        self.trips = state["trips"] + 1


def boxes(plain, kind=Boxes, **attributes):
    tensor = plain.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def subclasses():
    class Local(Boxes):
        pass

    for dtype in torch.uint8, torch.float32, torch.bfloat16:
        for size in (48, 48_000):
            yield [boxes(view, canvas=(size, 7)) for view in views((torch.arange(size) % 97).to(dtype))]
    yield [boxes(torch.ones(2, requires_grad=True)), boxes(torch.tensor([1 + 2j]).conj())]
    yield [boxes(torch.ones(3)), boxes(torch.ones(9000), Local, name="local")]


def arrays():
    for code in [*"?bBhHiIlLefdgFDO", ">i4", "<M8[s]", "<m8[ms]", "S3", "U3", [("a", "i1"), ("b", "f8")]]:
        for size in (48, 4800):
            base = (np.arange(size) % 97).astype(code)
            yield [*views(base), base[::-1], np.broadcast_to(base[:6], (5, 6)), base[5]]
    yield [np.ma.array([1, 2], mask=[0, 1]), np.frombuffer(b"abc", np.uint8), np.zeros(2, "U0")]


@pytest.mark.parametrize("cases", [tensors, subclasses, arrays])
@pytest.mark.parametrize("to_workers_too", [False, True])
def test_every_dtype_and_layout_arrives_unchanged(memory, cases, to_workers_too):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        values = list(cases())
        pipe = made_by(values.__getitem__, len(values))
        if to_workers_too:
            pipe = IterableWrapper(iter(values)).sharding_round_robin_dispatch().map(list)
        with loader_of(pipe) as loader:
            for got, wanted in zip(list(loader), values, strict=True):
                for ours, theirs in zip(got, wanted, strict=True):
                    assert spelt(ours) == spelt(theirs)


def test_a_tensor_subclass_travels_without_the_rest_of_its_storage():
    grid = torch.arange(90_000.0).view(9, -1)
    with loader_of(made_by(lambda row: boxes(grid[row], scores=grid[row, :2]), 9)) as loader:
        for row, got in zip(grid, loader, strict=True):
            assert type(got) is Boxes and got.equal(row) and got.scores.equal(row[:2])
            assert got.untyped_storage().nbytes() == row.nbytes


def test_a_tensor_subclass_may_unpickle_itself():
    with loader_of(made_by(lambda trips: boxes(torch.ones(2), Counted, trips=trips), 3)) as loader:
        assert [(type(got), got.trips) for got in loader] == [(Counted, trips) for trips in (1, 2, 3)]


def test_any_nesting_arrives_as_the_same_classes(memory):
    Pair = collections.namedtuple("Pair", "left right")

    @dataclasses.dataclass
    class Box:
        inside: object

    def make(item):
        big = torch.full((9000,), item)
        deep = Box({"a": (Pair(big, [np.arange(item), None]), collections.deque([big + 1]))})
        return collections.OrderedDict(deep=deep, text="x" * (item * 3000), blob=bytes([item]) * 70_000)

    with loader_of(made_by(make, 12)) as loader:
        assert spelt(list(loader)) == spelt([make(item) for item in range(12)])


@pytest.mark.parametrize("wrap", [torch.from_numpy, np.asarray])
def test_sizes_may_change_from_batch_to_batch(memory, wrap):
    sizes = [0, 1, 3_000_000, 7, 20_000, 1_100_000, 0, 5, 900_000, 3_000_001, 2, 600_000] * 2

    def make(item):
        return {"x": wrap(np.full(sizes[item // 2], item, np.int16)), "y": item}

    with loader_of(made_by(make, 2 * len(sizes)).batch(2).collate()) as loader:
        for step, (batch, size) in enumerate(zip(loader, sizes, strict=True)):
            assert batch["x"].shape == (2, size) and (batch["x"] == batch["y"][:, None].short()).all()
            assert batch["y"].tolist() == [2 * step, 2 * step + 1]
            assert batch["x"].untyped_storage().nbytes() == 4 * size


@pytest.mark.parametrize("lanes", [None, 3])
def test_kept_batches_and_views_never_change(memory, lanes):
    pipe = IterableWrapper(range(480)).sharding_filter(lanes=lanes).map(lambda x: torch.full((8000,), x))
    kept = []
    with loader_of(pipe.batch(2).collate()) as loader:
        for _ in range(2):
            for step, batch in enumerate(loader):
                value = int(batch[1, 0])
                if step % 3 == 0:
                    kept.append((batch[1, 100:] if step % 2 else batch.numpy()[1], value))
                elif step % 3 == 1:
                    batch.fill_(-1)
    assert len(kept) == 160 and all((part == value).all() for part, value in kept)
    assert [value for _, value in kept[:80]] == [value for _, value in kept[80:]]


def test_a_saved_batch_holds_only_its_own_bytes():
    with loader_of(made_by(lambda x: (torch.ones(9000), torch.ones(20_000)), 4).batch(2).collate()) as loader:
        small, _ = next(iter(loader))
    assert len(pickle.dumps(small)) < small.nbytes + 1000


def test_unread_slots_and_those_of_dead_workers_are_removed(memory):
    def make(item):
        if item == 3:
            os._exit(1)
        return torch.full((50_000,), item)

    with loader_of(made_by(make, 99)) as loader, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert int(next(iter(loader))[0]) == 0


def test_a_default_socket_timeout_does_no_harm():
    socket.setdefaulttimeout(0.01)
    try:
        with loader_of(made_by(lambda x: torch.full((600_000,), x), 30)) as loader:
            assert [int(batch[-1]) for batch in list(loader)] == list(range(30))
            assert loader.stats().restarts == 0
    finally:
        socket.setdefaulttimeout(None)


@pytest.mark.parametrize(
    "source", [IterableWrapper, lambda rows: SequenceWrapper(rows).map(list).to_iter_datapipe()]
)
def test_a_long_list_gives_the_same_batches_when_packed(memory, monkeypatch, source):
    packed, pack = [], PackedList.of
    monkeypatch.setattr(PackedList, "of", lambda *args: packed.append(pack(*args)) or packed[-1])
    monkeypatch.setattr(long_lists, "PACKED_FROM", 1000)
    rows = [(f"{number}.jpg", [number]) for number in range(1003)]
    pipe = source(rows).shuffle().sharding_filter().batch(50)
    with loader_of(pipe) as loader:
        assert list(loader) == list(DataLoader2(pipe, seed=loader.initial_seed))
    assert len(packed) == 1 and list(packed[0]) == rows
