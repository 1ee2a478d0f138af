"""Samples keep their values, whatever the code that made them does with its buffers afterwards."""

import dataclasses
import io
import threading
from collections import OrderedDict, deque, namedtuple

import numpy as np
import pytest
import torch
from conformance import assert_same
from PIL import Image
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset, default_collate

from dataloader2 import DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from datapipes._samples.copying import copy_item
from datapipes.iter import IterableWrapper, IterDataPipe
from datapipes.map import SequenceWrapper

N = 80
SERVICES = {
    "in process": lambda: None,
    "thread": lambda: ThreadedReadingService(1, timeout=30),
    "processes": lambda: MultiProcessingReadingService(2, "fork", timeout=30, persistent_workers=True),
}
MARKS = {"processes": pytest.mark.slow}
everywhere = pytest.mark.parametrize(
    "service", [pytest.param(make, id=name, marks=MARKS.get(name, ())) for name, make in SERVICES.items()]
)
Pair = namedtuple("Pair", "x tag")


@dataclasses.dataclass
class Record:
    x: object


class Scratch(torch.utils.data.Dataset):
    """Sample i is `wrap` of one of its arrays, filled with i."""

    def __init__(self, wrap=lambda array: array, buffers=1):
        self.wrap, self.buffers = wrap, [np.zeros(2) for _ in range(buffers)]

    def __len__(self):
        return N

    def __getitem__(self, index):
        buffer = self.buffers[index % len(self.buffers)]
        buffer[:] = index
        return self.wrap(buffer)


class BatchScratch(Scratch):
    def __getitems__(self, indices):
        self.rows = getattr(self, "rows", np.zeros((64, 2)))
        self.rows[: len(indices)] = np.array(indices)[:, None]
        return list(self.rows[: len(indices)])


class OneDict(Scratch):
    def __getitem__(self, index):
        self.sample = getattr(self, "sample", {})
        self.sample["x"] = index
        return self.sample


class Box:
    def __init__(self, x):
        self.x = x


class OneBox(Scratch):
    box = Box(0)

    def __getitem__(self, index):
        self.box.x = index
        return self.box


def number(sample):
    while not isinstance(sample, int | float | np.number) and getattr(sample, "ndim", 1):
        sample = sample["x"] if isinstance(sample, dict) else getattr(sample, "x", sample)
        sample = sample if isinstance(sample, int | dict) else sample[0]
    return int(sample)


def read(pipe, service, epochs=1):
    with DataLoader2(pipe, reading_service=service(), seed=0) as loader:
        return [item for _ in range(epochs) for item in loader]


DATASETS = {
    "array": Scratch,
    "ring": lambda: Scratch(buffers=3),
    "view": lambda: Scratch(lambda array: array[1:]),
    "tensor": lambda: Scratch(torch.from_numpy),
    "nested": lambda: Scratch(lambda array: {"x": (Pair(array, "a"), 1)}),
    "dataclass": lambda: Scratch(Record),
    "dict": OneDict,
    "object": lambda: Scratch(Box),
    "one object": OneBox,
    "batch buffer": BatchScratch,
    "Subset": lambda: Subset(Scratch(), range(N)),
    "StackDataset": lambda: StackDataset(x=Scratch()),
    "late in a ConcatDataset": lambda: ConcatDataset([range(70), Subset(Scratch(), range(70, N))]),
    "map-style": lambda: SequenceWrapper(Scratch()).map(np.copy),
    "map-style function": lambda: SequenceWrapper(range(N)).map(Scratch().__getitem__).map(np.copy),
}


@everywhere
def test_a_dataset_that_reuses_its_buffer(service):
    for name, make in DATASETS.items():
        source = IterableWrapper(make()).sharding_filter()
        assert [n for batch in read(source.map(number).batch(4), service) for n in batch] == [*range(N)], name
        assert list(map(number, read(source, service))) == list(range(N)), name


@everywhere
def test_reused_buffers_that_are_only_collated(service):
    pipe = IterableWrapper(Scratch()).sharding_filter().batch(4).collate()
    assert torch.cat(read(pipe, service))[:, 0].tolist() == list(range(N))
    assert torch.cat(list(pipe))[:, 0].tolist() == list(range(N))


class Refills(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from map(Scratch().__getitem__, self.source)


def twice(n, scratch=Scratch()):  # noqa: B008
    yield scratch[2 * n]
    yield scratch[2 * n + 1]


def into_one_batch(batch, out=torch.zeros(1)):  # noqa: B008
    return out.fill_(batch[0])


@everywhere
def test_functions_and_iterables_that_reuse_their_buffers(service):
    numbers = IterableWrapper(range(N)).sharding_filter(lanes=1)
    items = IterableWrapper(range(N)).sharding_filter()
    pipes = {
        "map": items.map(Scratch().__getitem__).map(np.copy).batch(5).unbatch(),
        "random_map": items.random_map(lambda n, rng, scratch=Scratch(): scratch[n]),  # noqa: B008
        "collate_fn": items.batch(1).collate(into_one_batch),
        "flatmap": IterableWrapper(range(N // 2)).sharding_filter(lanes=1).flatmap(twice),
        "generator": IterableWrapper(map(Scratch().__getitem__, range(N))).prefetch(8),
        "own pipe": Refills(numbers),
        "each": items.batch(5).map(Scratch().__getitem__, each=True).unbatch(),
        "map_batches": numbers.map_batches(lambda batch: map(Scratch().__getitem__, batch), 7),
        "threadpool_map": numbers.threadpool_map(Scratch().__getitem__, max_workers=1),
        "shuffled_flatmap": IterableWrapper(range(N // 2)).sharding_filter(lanes=1).shuffled_flatmap(twice),
        "in the head": IterableWrapper(range(N)).map(Scratch().__getitem__).shuffle(buffer_size=9),
        "zip": IterableWrapper(one := Scratch())
        .zip(IterableWrapper(one).shuffle())
        .map(lambda pair: pair[0]),
    }
    for name, pipe in pipes.items():
        assert sorted(map(number, read(pipe, service))) == list(range(N)), name


class Rows:
    def __init__(self):
        self.rows = [{"x": torch.ones(2)} for _ in range(N)]

    def __iter__(self):
        return (row["x"] for row in self.rows)


def lenders():
    tensor, array, rows = torch.ones(N, 2), np.ones((N, 2)), Rows().rows
    return {
        "TensorDataset": IterableWrapper(TensorDataset(torch.ones(N, 2))).map(lambda row: row[0]),
        "tensor": IterableWrapper(range(N)).map(lambda n: tensor[n]),
        "from_numpy": IterableWrapper(range(N)).map(lambda n: torch.from_numpy(array[n])),
        "dicts": IterableWrapper(Subset(rows, range(N))).map(lambda row: row.pop("x")),
        "list": IterableWrapper(rows).map(lambda row: row.pop("x")),
        "look-up": IterableWrapper(range(N)).zip_with_map(rows, int, lambda _, row: row.pop("x")),
        "iterable": IterableWrapper(Rows()),
    }


@everywhere
def test_changing_a_sample_leaves_the_dataset_alone(service):
    for name, pipe in lenders().items():
        with DataLoader2(pipe, reading_service=service()) as loader:
            assert [sum(x.mul_(2).sum() for x in loader) for _ in range(3)] == [4 * N] * 3, name
    for name, pipe in lenders().items():
        if name not in ("tensor", "from_numpy"):  # what one function hands the next is not copied
            assert sum(map(sum, read(pipe.map(lambda x: x.mul_(2)), service, epochs=3))) == 12 * N, name
    with DataLoader2(TensorDataset(torch.ones(4)), reading_service=service()) as loader:
        assert [sum(x.mul_(2) for (x,) in loader) for _ in range(3)] == [8, 8, 8]


def test_deepcopy_false_opts_out():
    array = np.zeros(2)
    pipes = [
        IterableWrapper(Scratch(lambda _: array), deepcopy=False),
        IterableWrapper(range(3)).map(lambda _: array, deepcopy=False),
        IterableWrapper(range(3)).flatmap(lambda _: [array], deepcopy=False),
    ]
    assert all(item is array for pipe in pipes for item in DataLoader2(pipe))


def test_each_branch_of_a_fork_has_its_own_samples():
    left, right = IterableWrapper(range(4)).map(np.atleast_1d).fork(2)
    pairs = left.map(lambda array: np.negative(array, out=array)).zip(right)
    assert [(*one, *other) for one, other in DataLoader2(pairs)] == [(-n, n) for n in range(4)]


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


@pytest.mark.parametrize(
    ("hold", "held"),
    [
        (Box, lambda box: box.x),
        (Frozen, lambda frozen: frozen.x),
        (lambda x: OrderedDict(x=[x]), lambda fields: fields["x"][0]),
        (lambda x: deque([x]), lambda queue: queue[0]),
        (lambda x: np.array([None, Box(x)]), lambda array: array[1].x),
        (lambda x: Box((x, threading.Lock(), io.BytesIO())), lambda box: box.x[0]),
    ],
)
def test_a_copy_reaches_into_any_holder(hold, held):
    pool = torch.zeros(1000, 4)
    sample = hold(pool[3])
    twin = copy_item(sample)
    pool.fill_(1)
    assert type(twin) is type(sample) and held(twin).tolist() == [0] * 4
    assert held(twin).untyped_storage().nbytes() == 16


def test_what_a_class_does_for_pickling_is_no_part_of_a_copy():
    class Light(Box):
        def __getstate__(self):
            return {}

    class Proxy(Box):
        def __getattr__(self, name):
            return getattr(self.x, name)

    row = np.zeros(2)
    twins = [copy_item(Light(row)), copy_item(Proxy(row))]
    row[:] = 1
    assert [twin.x.tolist() for twin in twins] == [[0, 0]] * 2


def test_what_a_copy_keeps():
    frozen, stream, row, image = np.zeros(2), io.BytesIO(), np.zeros(2), Image.new("L", (2, 2))
    frozen.flags.writeable = False
    sample = {"frozen": frozen, "stream": stream, "code": len, "row": row, "same": row, "image": image}
    sample["itself"] = sample
    twin = copy_item(sample)
    image.putpixel((0, 0), 9)
    assert all(twin[key] is sample[key] for key in ("frozen", "stream", "code"))
    assert twin["row"] is twin["same"] is not row and twin["itself"] is twin
    assert twin["image"].getpixel((0, 0)) == 0


def test_a_copy_of_a_pandas_row_is_a_row_of_its_own():
    row = pytest.importorskip("pandas").Series({"a": 1.0, "b": 2.0})
    twin = copy_item(row)
    row["a"] = 5.0
    assert twin.to_dict() == {"a": 1.0, "b": 2.0}


SHAPES = {
    "pair": lambda n: (torch.full((3,), n), n),
    "strings": lambda n: (np.full(2, n), str(n), [b"a", {"name": "b"}]),
    "large and turned": lambda n: {"x": torch.full((3, 70, 80), n / 2).permute(1, 2, 0), "name": str(n)},
    "arrays": lambda n: [np.full((9000,), n), np.float32(n), np.array(n), list(range(n, n + 20))],
    "named": lambda n: (torch.tensor(n > 3), Pair(np.full(2, n), "a")),
    "a later dtype": lambda n: (torch.full((2,), n, dtype=torch.int32 if n % 4 < 3 else torch.int64),),
    "keys in another order": lambda n: dict([("a", torch.tensor(n)), ("b", n)][:: 1 if n % 3 else -1]),
}


@everywhere
def test_samples_that_are_written_straight_into_the_batch_give_torchs_batches(service):
    for name, make in SHAPES.items():
        wanted = [default_collate([make(n) for n in range(10)[start : start + 4]]) for start in (0, 4, 8)]
        pipe = IterableWrapper(range(10)).sharding_filter().map(make).batch(4).collate()
        got = read(pipe, service)
        assert_same(got, wanted, name)
        assert repr(got) == repr(wanted)


@pytest.mark.parametrize("wrap", [dict, OrderedDict, lambda fields: (torch.ones(1), Pair(fields, ""))])
def test_collate_refuses_a_field_that_the_first_sample_lacks(wrap):
    rows = IterableWrapper([{"x": 1}, {"x": 2, "weight": 5}]).map(wrap)
    with pytest.raises(ValueError, match="field 'weight'"):
        list(DataLoader2(rows.batch(2).collate()))


def test_collate_rounds_no_number():
    def collated(values):
        return next(iter(IterableWrapper(values).batch(2).collate())).tolist()

    assert collated([1700000001, 1700000050.5]) == [1700000001, 1700000050.5]
    assert collated([torch.tensor(1), torch.tensor(0.5)]) == [1, 0.5]
    with pytest.raises(ValueError, match="integers and floats"):
        collated([torch.tensor(1700000001), torch.tensor(0.5)])


@pytest.mark.parametrize("arange", [np.arange, torch.arange])
def test_views_of_one_fresh_array_stay_views_of_one_array(arange):
    def windows(n):
        tokens = arange(n, n + 4)
        return tokens[:-1], tokens[1:]

    def mask(pair):
        pair[1][0] = -1
        return pair[0].tolist()

    pipe = IterableWrapper(range(N)).map(windows).map(mask)
    assert list(DataLoader2(pipe)) == [mask(windows(n)) for n in range(N)]


@pytest.mark.parametrize("wrap", [IterableWrapper, SequenceWrapper, lambda data: Subset(data, range(N))])
def test_getitems_may_be_none(wrap):
    class OnTheClass(Scratch):
        __getitems__ = None

    on_the_object = BatchScratch()
    on_the_object.__getitems__ = None
    for dataset in (OnTheClass(), on_the_object):
        assert list(map(number, DataLoader2(wrap(dataset)))) == list(range(N))
