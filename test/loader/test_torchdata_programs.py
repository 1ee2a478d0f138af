"""What programs for torchdata 0.9 expect of stages and services."""

import copy
import csv
import io
import pickle
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data import datapipes as torch_pipes

from dataloader2 import (
    DataLoader2,
    InProcessReadingService,
    MultiProcessingReadingService,
    ReadingServiceInterface,
    SequentialReadingService,
    ThreadedReadingService,
    graph,
)
from datapipes._stages import old_behaviour
from datapipes.iter import GDriveReader, IoPathSaver, IterableWrapper
from datapipes.map import SequenceWrapper
from datapipes.testing import assert_resumes
from datapipes.utils import StreamWrapper


@pytest.fixture
def alias(monkeypatch):
    monkeypatch.setattr(old_behaviour, "enabled", True)


def test_a_stream_wrapper_forwards_special_attributes_and_is_copied_as_itself():
    for array in (torch.ones(2, 3), np.ones((2, 3))):
        wrapper = StreamWrapper(array)
        assert np.asarray(wrapper).shape == (2, 3) and wrapper.__len__() == 2
        for twin in (copy.copy(wrapper), copy.deepcopy(wrapper), pickle.loads(pickle.dumps(wrapper))):
            assert type(twin) is StreamWrapper and twin.shape == (2, 3)


def test_google_drive_is_refused_only_at_a_download(tmp_path):
    archive = tmp_path / "archive.txt"
    urls = IterableWrapper(["id"]).on_disk_cache(lambda _: str(archive))
    pipe = GDriveReader(urls, skip_on_error=True).end_caching(same_filepath_fn=True)
    with pytest.raises(NotImplementedError, match=r"read_from_gdrive.*gdown"):
        list(pipe)
    archive.write_text("cached")
    assert list(pipe) == list(DataLoader2(pipe)) == [str(archive)]


def test_a_subclass_of_a_retired_stage_says_the_same():
    class Mine(IoPathSaver):
        pass

    with pytest.raises(NotImplementedError, match=r"IoPathSaver.*save_by_fsspec"):
        Mine([])


@pytest.mark.filterwarnings("ignore:Line .* has only its first cell")
@pytest.mark.parametrize("options", [{}, {"delimiter": ";"}, {"quoting": csv.QUOTE_NONE}])
def test_csv_rows_under_the_alias_are_the_csv_modules(alias, options):
    rng = random.Random(0)
    texts = ["".join(rng.choices('ab ,,;"\n\n', k=rng.randrange(30))) for _ in range(200)]
    for text in ["sep=;\na;b\n", "a,a,\n1,2,3,4\n\n,,\n5\n", *texts]:
        file = IterableWrapper([("a.csv", text.encode())])
        assert list(file.parse_csv(**options)) == list(csv.reader(io.StringIO(text), **options))
        for more in ({}, {"fieldnames": ["x", "y"], "restval": 0}):
            wanted = list(csv.DictReader(io.StringIO(text), **options, **more))
            assert list(file.parse_csv_as_dict(**options, **more)) == wanted


def test_bucketbatch_under_the_alias_keeps_its_batches_sorted(alias):
    source = IterableWrapper([9, 3, 7, 1, 8, 2, 6, 0, 5, 4])
    assert list(source.bucketbatch(3, sort_key=sorted)) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]
    assert list(source.bucketbatch(3, True, sort_key=sorted)) == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert list(source.bucketbatch(2, batch_num=2, sort_key=sorted)) == [
        [1, 3],
        [7, 9],
        [0, 2],
        [6, 8],
        [4, 5],
    ]
    for options in ({"bucket_num": 2, "batch_num": 2}, {"use_in_batch_shuffle": False}):
        pipe = source.bucketbatch(2, sort_key=sorted, **options)
        batches = assert_resumes(lambda pipe=pipe: pipe)
        assert sorted(n for batch in batches for n in batch) == list(range(10))
        loader = DataLoader2(pipe, seed=0)
        assert list(loader) != list(loader)


def test_a_state_does_not_cross_between_the_two_behaviours(monkeypatch):
    def make():
        rows = IterableWrapper([("a.csv", b"1\n2\n3\n")]).parse_csv(skip_empty=False)
        return rows, IterableWrapper(range(9)).bucketbatch(2, sort_key=sorted)

    ours = make()
    monkeypatch.setattr(old_behaviour, "enabled", True)
    for before, after in zip(ours, make()):
        loader = DataLoader2(before)
        next(iter(loader))
        with pytest.raises(ValueError, match=r"torchdata 0\.9"):
            DataLoader2(after).load_state_dict(loader.state_dict())


class Serving(ReadingServiceInterface):
    def __init__(self, at_first=lambda pipe: pipe, each_pass=None):
        self.at_first, self.each_pass = at_first, each_pass

    def initialize(self, datapipe):
        return self.at_first(datapipe)

    def initialize_iteration(self, seed_generator):
        return self.each_pass


class Plain:
    def __init__(self, pipe):
        self.pipe = pipe

    def __iter__(self):
        return iter(self.pipe)


def torchs(pipe, workers=0):
    context = "fork" if workers else None
    return DataLoader(pipe, batch_size=None, num_workers=workers, multiprocessing_context=context)


@pytest.mark.parametrize(
    "service",
    [
        lambda: Serving(Plain),
        lambda: Serving(torchs),
        lambda: Serving(lambda pipe: torchs(pipe, 2)),
        lambda: Serving(each_pass=Plain),
        lambda: SequentialReadingService(Serving(Plain), Serving(lambda pipe: pipe.map(abs))),
        lambda: SequentialReadingService(Serving(each_pass=torchs), Serving(each_pass=lambda p: p.map(abs))),
        lambda: SequentialReadingService(Serving(torchs), ThreadedReadingService(2)),
    ],
)
def test_a_service_may_return_any_iterable(service):
    pipe = IterableWrapper(range(8)).shuffle().sharding_filter()
    with DataLoader2(pipe, reading_service=service(), seed=0) as loader:
        first, second = list(loader), list(loader)
        loader.set_epoch(1)
        list(islice(loader, 3))
        state = loader.state_dict()
    assert sorted(first) == sorted(second) == list(range(8)) and first != second
    with DataLoader2.from_state(state, service(), datapipe=pipe) as loader:
        assert list(loader) == second[3:]


def test_a_service_that_returns_nothing_is_named():
    with pytest.raises(TypeError, match=r"Serving\.initialize returned None"):
        list(DataLoader2([1], reading_service=Serving(lambda pipe: None)))
    with pytest.raises(TypeError, match=r"Serving\.initialize_iteration returned None"):
        list(DataLoader2([1], reading_service=Serving(each_pass=lambda pipe: None)))


def test_a_filled_cache_has_a_length():
    pipe = IterableWrapper(range(6)).filter(bool).map(lambda n: 1 // (n - 1), on_error=lambda _: None)
    cached = pipe.in_memory_cache()
    next(iter(cached))
    with pytest.raises(TypeError, match="set_length"):
        len(cached)
    assert len(list(cached)) == len(cached) == 4
    with pytest.raises(TypeError):
        len(DataLoader2(cached))


def test_shuffled_flatmap_has_a_length_where_counting_leaves_no_trace():
    lists = IterableWrapper([[1, 2], [], [3]])
    before = torch.get_rng_state()
    assert len(lists.shuffled_flatmap()) == len(lists.shuffle().sharding_filter().shuffled_flatmap()) == 3
    assert len(IterableWrapper(range(7)).batch(3, drop_last=True).shuffled_flatmap()) == 6
    assert len(lists.zip(lists).shuffled_flatmap(input_col=1)) == 3
    assert torch.equal(before, torch.get_rng_state())
    calls = []
    for source in (
        lists.map(lambda row: calls.append(row) or row),
        IterableWrapper(iter([[1, 2], [3]])),
        lists.shuffle().header(3),
    ):
        with pytest.raises(TypeError, match="set_length"):
            len(source.shuffled_flatmap())
        assert sorted(source.shuffled_flatmap()) == [1, 2, 3]
    assert len(calls) == 3
    with pytest.raises(TypeError):
        len(lists.cycle().shuffled_flatmap())


def test_branches_have_their_old_attributes():
    source = IterableWrapper([(0, 1)])
    for first, second in (source.fork(2), source.demux(2, min), source.unzip(2), source.round_robin_demux(2)):
        assert first.main_datapipe is second.main_datapipe and first.main_datapipe.main_datapipe is source
        assert (first.instance_id, second.instance_id) == (0, 1)
    rows = SequenceWrapper([(0, 1)])
    assert [(column.main_datapipe, column.instance_id) for column in rows.unzip(2)] == [(rows, 0), (rows, 1)]


def seeding(pipe, info, seeds=None):
    for stage in graph.list_dps(graph.traverse_dps(pipe)):
        if hasattr(type(stage), "set_seed"):
            stage.set_seed(5)
    return pipe


@pytest.mark.parametrize(
    "service",
    [
        lambda hook: MultiProcessingReadingService(2, "fork", worker_reset_fn=hook),
        lambda hook: MultiProcessingReadingService(1, "fork", worker_init_fn=hook),
        lambda hook: MultiProcessingReadingService(0, worker_reset_fn=hook),
        lambda hook: InProcessReadingService(init_fn=hook),
    ],
)
@pytest.mark.parametrize("shuffler", [IterableWrapper.shuffle, torch_pipes.iter.Shuffler])
def test_the_loader_overrules_a_hook_that_seeds_a_shuffle(service, shuffler):
    def read(hook):
        pipe = shuffler(IterableWrapper(range(8))).sharding_filter()
        with DataLoader2(pipe, None, service(hook), seed=0) as loader:
            return list(loader)

    assert sorted(got := read(seeding)) == list(range(8))
    assert got == read(lambda pipe, *_: pipe)


def test_a_hook_that_adds_a_second_sharding_point_loses_nothing():
    service = MultiProcessingReadingService(2, "fork", worker_init_fn=lambda pipe, _: pipe.sharding_filter())
    with DataLoader2(IterableWrapper(range(9)).sharding_filter(), None, service) as loader:
        assert sorted(loader) == list(range(9))
