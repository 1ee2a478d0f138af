"""The core stages in plain loops, under torch's DataLoader, and as bases of users' own."""

import collections
import inspect
import pickle

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from torch.utils.data import DataLoader, default_collate
from torch.utils.data.datapipes import iter as torch_pipes

import datapipes
from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes import functional_datapipe
from datapipes.iter import IterableWrapper, IterDataPipe, Mapper
from datapipes.testing import assert_resumes, same

Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    ("item", "arguments", "expected"),
    [
        ((1, 2), {"input_col": 1}, (1, -2)),
        ([1, 2], {"input_col": 0, "output_col": -1}, [1, 2, -1]),
        ((1, 2, 3), {"input_col": [0, 2]}, (-4, 2)),
        ({"a": 1, "b": 2}, {"input_col": ["a", "b"], "output_col": "c"}, {"a": 1, "b": 2, "c": -3}),
    ],
)
def test_map_columns(item, arguments, expected):
    before = repr(item)
    assert list(IterableWrapper([item], deepcopy=False).map(lambda *v: -sum(v), **arguments)) == [expected]
    assert repr(item) == before


BIG = 20_000
SAMPLES = [
    lambda i: (i, float(i), i % 2 == 0, str(i), b"x"),
    lambda i: {"a": [torch.full((BIG,), i), np.full((2, BIG), i, np.float32)], "b": Point(i, np.int16(i))},
    lambda i: collections.OrderedDict(a=torch.tensor(i), b=np.array(i)),
    lambda i: torch.ones(BIG, dtype=[torch.float32, torch.float64][i % 2]),
    lambda i: np.ones(BIG, [np.int8, np.float64][i % 2]),
    lambda i: torch.arange(2 * BIG).reshape(2, -1).t().bfloat16() + i,
    lambda i: [2.5, 1][i % 2],
    lambda i: (torch.zeros(0, 3), np.zeros((2, 0))),
]


@pytest.mark.parametrize("make", SAMPLES)
@pytest.mark.parametrize("workers", [0, 1])
def test_collate_gives_what_torch_gives(make, workers):
    pipe = IterableWrapper(range(4)).map(make).batch(4).collate()
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(workers)) as loader:
        (got,) = loader
    wanted = default_collate([make(i) for i in range(4)])
    assert same(got, wanted) and type(got) is type(wanted)


@pytest.mark.parametrize(
    "batch", [[(1, 2), (1,)], [torch.ones(BIG), torch.ones(BIG + 1)], [np.ones(2), np.ones(3)], [None, None]]
)
def test_collate_refuses_what_torch_refuses(batch):
    with pytest.raises((RuntimeError, TypeError)) as wanted:
        default_collate(batch)
    with pytest.raises(wanted.type) as got:
        list(DataLoader2(IterableWrapper([batch]).collate()))
    assert str(got.value) == str(wanted.value)


@pytest.mark.parametrize("odd_one", [{"id": 1, "price": None}, {"id": 1}])
def test_collate_names_the_field_that_it_refuses(odd_one):
    with pytest.raises((TypeError, KeyError)) as caught:
        list(DataLoader2(IterableWrapper([{"id": 0, "price": 1.5}, odd_one]).batch(2).collate()))
    assert "field 'price'" in " ".join(caught.value.__notes__)


def test_lengths():
    pipe = IterableWrapper(range(10))
    for sized in (pipe.batch(3), pipe.batch(3, True), pipe.zip("abc"), pipe.concat(pipe).cycle(2).header(33)):
        assert len(sized) == len(list(sized))
    for unsized in (pipe.filter(bool), pipe.cycle(), pipe.batch(2).unbatch(), IterableWrapper(iter([]))):
        with pytest.raises(TypeError, match="len"):
            len(unsized)


def test_two_iterators_can_be_live():
    pipe = IterableWrapper(range(5)).map(str)
    assert list(zip(pipe, pipe)) == list(pipe.zip(pipe)) == [(str(n), str(n)) for n in range(5)]


def test_a_container_is_safe_from_later_stages():
    rows = [{"tags": [], "x": torch.zeros(1)}]
    list(IterableWrapper(rows).map(lambda row: (row["tags"].append(1), row["x"].add_(1))))
    assert same(rows, [{"tags": [], "x": torch.zeros(1)}])


def test_a_one_shot_iterator_is_read_once():
    loader = DataLoader2(IterableWrapper(n for n in range(3)).sharding_filter())
    assert list(loader) == [0, 1, 2]
    with pytest.raises(RuntimeError, match="one-shot"):
        list(loader)


def test_getitems_is_given_whole_batches():
    class Table(torch.utils.data.Dataset):
        def __len__(self):
            return 5

        def __getitems__(self, indices):
            return [(index, len(indices)) for index in indices]

    batches = list(DataLoader2(IterableWrapper(Table()).shuffle().sharding_filter().batch(3)))
    assert [[size for _, size in batch] for batch in batches] == [[3, 3, 3], [2, 2]]


def test_an_empty_cycle_ends():
    assert (
        list(IterableWrapper([1]).filter(lambda _: False).cycle()) == list(IterableWrapper([]).cycle()) == []
    )


def test_bad_arguments_are_refused_at_the_call():
    pipe, messages = IterableWrapper(range(3)), []
    for call in (
        lambda: pipe.batch(0),
        lambda: pipe.batch(2.0),
        lambda: pipe.map(3),
        lambda: pipe.map(str, on_error="ignore"),
        lambda: pipe.map(str, output_col=1),
        lambda: IterableWrapper(5),
    ):
        with pytest.raises((TypeError, ValueError)) as raised:
            call()
        messages.append(str(raised.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
batch_size must be at least 1, got 0.
batch_size must be an integer, got 2.0.
fn must be a function, got 3. Pass it without calling it.
on_error must be 'raise', 'skip' or a function of the error, got 'ignore'.
output_col=1 needs an input_col.
A source must be iterable or a map-style dataset, got 5.""",
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_torchs_loader_shards_and_seeds_our_pipes(workers):
    pipe = IterableWrapper(range(40)).shuffle().sharding_filter().random_map(lambda n, rng: (n, rng.random()))
    loader = DataLoader(pipe, batch_size=None, num_workers=workers, persistent_workers=workers > 0)
    first, second = ([tuple(pair) for pair in loader] for _ in range(2))
    assert sorted(n for n, _ in first) == sorted(n for n, _ in second) == list(range(40))
    assert [n for n, _ in first] != [n for n, _ in second]
    assert len({draw for _, draw in first + second}) == 80


@pytest.mark.parametrize("method", ["fork", pytest.param("forkserver", marks=pytest.mark.full)])
def test_torchs_own_pipes_mix_in(method):
    def make():
        left, right = torch_pipes.IterableWrapper(range(20)).shuffle().sharding_filter().fork(2)
        return datapipes.iter.Zipper(left, right).enumerate()

    with DataLoader2(make(), reading_service=MultiProcessingReadingService(3, method), seed=0) as loader:
        numbers, pairs = zip(*loader)
    assert sorted(pairs) == [(n, n) for n in range(20)] and numbers == tuple(range(20))
    assert len(assert_resumes(make)) == 20


def test_a_users_pipe_is_reset_and_its_buffer_belongs_to_one_lane():
    @functional_datapipe("pairs")
    @functional_datapipe("pairs")
    class Pairs(IterDataPipe):
        def __init__(self, source):
            self.source, self.buffer = source, ["stale"]

        def reset(self):
            self.buffer.clear()

        def __iter__(self):
            for item in self.source:
                self.buffer.append(item)
                yield tuple(self.buffer)

    pipe = IterableWrapper(range(4)).sharding_filter(lanes=2).pairs()
    assert list(DataLoader2(pipe)) == [(0,), (1,), (0, 2), (1, 3)]
    assert list(pipe)[-1] == (0, 1, 2, 3)


def test_overriding_iter_clears_the_kind():
    class Twice(Mapper):
        def __iter__(self):
            for item in super().__iter__():
                yield from (item, item)

    pipe = Twice(IterableWrapper(range(4)).sharding_filter(), str)
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(2)) as loader:
        assert "".join(loader) == "01012323" and "Twice() [replayed]" in loader.explain()
    assert "".join(pipe) == "00112233"


def test_a_pipe_that_is_its_own_iterator():
    class Countdown(IterDataPipe):
        def reset(self):
            self.left = 3

        def __iter__(self):
            return self

        def __next__(self):
            self.left -= 1
            if self.left < 0:
                raise StopIteration
            return self.left

    loader = DataLoader2(Countdown().map(str))
    assert list(loader) == list(loader) == list(Countdown().map(str)) == ["2", "1", "0"]


def test_assert_resumes_catches_a_stage_that_remembers():
    class RunningSum(datapipes.ItemStage):
        total = 0

        def process(self, item):
            self.total += item
            return self.total

    with pytest.raises(AssertionError, match=r"Resumed.* after 1 outputs"):
        assert_resumes(lambda: RunningSum([1, 2, 3]))


def test_pipes_pickle():
    assert list(pickle.loads(pickle.dumps(IterableWrapper([1, 2]).map(str).batch(2)))) == [["1", "2"]]


def test_method_forms_have_the_signatures_of_their_classes():
    def shape(function):
        parameters = list(inspect.signature(function).parameters.values())[1:]
        # A method cannot import a default function before its stage exists, so it may say None for one.
        defaults = [None if inspect.isfunction(p.default) else p.default for p in parameters]
        return [(p.name, p.kind, d) for p, d in zip(parameters, defaults) if p.kind is not p.VAR_POSITIONAL]

    checked = 0
    for name in datapipes.iter.__all__:
        cls = getattr(datapipes.iter, name)
        method = getattr(IterDataPipe, getattr(cls, "__dict__", {}).get("_stage_name", ""), None)
        if method is not None:
            assert shape(method) == shape(cls.__init__)[1:] or shape(method) == shape(cls), name
            checked += 1
    assert checked > 55


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("size", [1, 7, 3000, 5000, 20_000])
def test_whole_batches_can_be_shuffled_and_sharded(size, drop_last):
    batches = IterableWrapper(range(10_001)).batch(size, drop_last)
    loader = DataLoader2(batches.shuffle().sharding_filter(), seed=0)
    wanted = [list(range(first, min(first + size, 10_001))) for first in range(0, 10_001, size)]
    wanted = [batch for batch in wanted if len(batch) == size or not drop_last]
    assert sorted(map(list, loader)) == wanted
