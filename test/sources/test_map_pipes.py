"""Map-style pipes."""

import pickle

import pytest
import torch
from shaping_helpers import Calls, Planned, numbers

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import IterableWrapper
from datapipes.map import MapDataPipe, Mapper, SequenceWrapper
from datapipes.testing import assert_resumes

S = SequenceWrapper


class Table(MapDataPipe):
    def __init__(self):
        self.queries = []

    def __len__(self):
        return 10

    def __getitem__(self, index):
        raise AssertionError("asked for one row")

    def __getitems__(self, indices):
        self.queries.append(indices)
        return indices


@pytest.mark.parametrize(
    ("pipe", "expected"),
    [
        (S(range(3)).map(str), ["0", "1", "2"]),
        (S(range(5)).batch(2), [[0, 1], [2, 3], [4]]),
        (S(range(5)).batch(2, drop_last=True), [[0, 1], [2, 3]]),
        (S(range(2)).concat(S(""), S("ab")), [0, 1, "a", "b"]),
        (S(range(2)).zip(S("abc")), [(0, "a"), (1, "b")]),
        (S([(1, 2, 3)]).unzip(3, [0])[1], [3]),
        (S("ab").in_memory_cache(), ["a", "b"]),
    ],
)
def test_items_length_and_bounds(pipe, expected):
    assert list(pipe) == expected == pipe.__getitems__(range(len(pipe)))
    assert pipe[-1] == expected[-1]
    with pytest.raises(IndexError):
        pipe[len(expected)]


def test_getitems_reaches_the_source_in_one_call():
    table = Table()
    pipe = S("ab").concat(table.map(str).in_memory_cache()).zip(S(range(12))).batch(2)
    assert pipe.__getitems__([3, 0]) == [[("4", 6), ("5", 7)], [("a", 0), ("b", 1)]]
    assert pipe.__getitems__([3, 1])[1] == [("0", 2), ("1", 3)]
    assert table.queries == [[4, 5], [0, 1]]


def test_a_subclass_keeps_its_own_getitem():
    class Loud(Mapper):
        def __getitem__(self, index):
            return super().__getitem__(index).upper()

    assert list(Loud("ab")) == ["A", "B"]


def test_shuffle_is_indexed():
    assert sorted(assert_resumes(lambda: S(range(9)).shuffle())) == list(range(9))
    calls = Calls()
    share = Planned(S(range(30)).map(calls).shuffle().sharding_filter()).read(lane=1, lanes=3)
    assert calls.seen == share and len(share) == 10


@pytest.mark.parametrize(
    "pipe",
    [S([[0]]), S([0]).map(lambda n: [n]).in_memory_cache(), IterableWrapper([(0, [0])]).to_map_datapipe()],
)
def test_a_caller_cannot_change_what_is_kept(pipe):
    pipe[0].append(1)
    assert pipe[0] == [0]


def test_to_map_datapipe_loads_once_and_draws_nothing():
    calls, state = Calls(), torch.get_rng_state()
    table = numbers(5).shuffle().sharding_filter().map(calls).to_map_datapipe(lambda n: (str(n), n))
    assert not calls.seen
    assert (table["3"], len(table), len(calls.seen)) == (3, 5, 5)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(IndexError, match="indices="):
        list(table)


def test_to_map_datapipe_checks_its_pairs():
    table = IterableWrapper([("a", 1), ("a", 2)]).to_map_datapipe()
    with pytest.warns(UserWarning, match="'a'"):
        assert pickle.loads(pickle.dumps(table))["a"] == 2
    with pytest.raises(TypeError, match="key_value_fn"):
        IterableWrapper(["ab"]).to_map_datapipe()["a"]


def test_an_iterable_input_is_refused():
    with pytest.raises(TypeError, match="to_map_datapipe"):
        S("ab").zip(numbers(2))


def test_a_cache_outlasts_the_workers_of_an_epoch(tmp_path):
    def load(index):
        with open(tmp_path / "loads", "a") as log:
            log.write(str(index))
        return index

    pipe = SequenceWrapper(range(8)).map(load).in_memory_cache().shuffle().sharding_filter().batch(2)
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(2, "fork", timeout=30)) as loader:
        assert [sorted(n for batch in loader for n in batch) for _ in range(3)] == [list(range(8))] * 3
    assert sorted((tmp_path / "loads").read_text()) == list("01234567")
