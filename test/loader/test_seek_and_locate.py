"""`seek` and `locate` against a loop that reads every step."""

from itertools import islice

import pytest
from token_helpers import corpus, rows_of

from dataloader2 import DataLoader2, InProcessReadingService, MultiProcessingReadingService
from datapipes.iter import IterableWrapper, TokenSource, blend


class Counting:
    def __init__(self, size):
        self.size, self.loads = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loads += 1
        return index


INDEXED = {
    "batches": lambda data: data.shuffle().sharding_filter().batch(4),
    "no batch": lambda data: data.shuffle().header(9),
    "drop_last": lambda data: data.shuffle().map(int).batch(4, drop_last=True),
    "batches first": lambda data: data.shuffle().batch(4).shuffle().sharding_filter(),
    "tail": lambda data: data.shuffle().sharding_filter().batch(3).header(7).map(list).prefetch(2),
    "laps": lambda data: data.shuffle().cycle(2).sharding_filter().batch(7),
}
REPLAYED = {
    "filter": lambda data: data.shuffle().sharding_filter().filter(lambda n: n % 3).batch(3),
    "lanes": lambda data: data.sharding_filter(lanes=2).flatmap(lambda n: [n, -n]).batch(8),
    "window": lambda data: data.shuffle(buffer_size=5).batch(4),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*runs in the training process")


def make(name, data=None, service=None):
    pipe = (INDEXED | REPLAYED)[name](IterableWrapper(data or Counting(30)))
    return DataLoader2(pipe, reading_service=service, seed=2)


@pytest.mark.parametrize(
    ("name", "workers"),
    [(name, 0) for name in INDEXED | REPLAYED]
    + [
        pytest.param(name, 2, marks=pytest.mark.slow if name in ("batches", "lanes") else pytest.mark.full)
        for name in INDEXED | REPLAYED
    ],
)
def test_seek_goes_to_any_step_forwards_and_backwards(name, workers):
    reference = make(name)
    _, wanted, following = list(reference), list(reference), list(reference)
    with make(name, service=MultiProcessingReadingService(workers, "fork")) as loader:
        loader.set_epoch(1)
        for step in (3, 5, 1, 0, len(wanted) - 1, 2):
            loader.seek(step)
            assert (loader.step, loader.epoch) == (step, 1)
            resumed = make(name)
            resumed.load_state_dict(loader.state_dict())
            assert next(iter(loader)) == wanted[step]
            assert list(resumed) == wanted[step:]
        with pytest.raises(IndexError, match=f"has {len(wanted)} batches"):
            loader.seek(len(wanted) + 1)
        assert (loader.step, loader.epoch) == (3, 1)
        loader.seek(len(wanted))
        assert (list(loader), list(loader)) == ([], following)


@pytest.mark.parametrize("name", ["batches", "lanes"])
def test_a_running_loop_goes_on_from_the_new_step(name):
    wanted, loader, got = list(make(name)), make(name), []
    for batch in loader:
        got.append(batch)
        if len(got) in (2, 3):
            loader.seek({2: 6, 3: 4}[len(got)])
        with pytest.raises(IndexError):
            loader.seek(99)
    assert got == [*wanted[:2], wanted[6], *wanted[4:]]


@pytest.mark.parametrize("name", INDEXED)
def test_an_indexed_pipeline_loads_nothing(name):
    wanted, loader = list(make(name)), make(name, data := Counting(30))
    located = [[location.index for (location,) in loader.locate(step)] for step in range(len(wanted))]
    assert located == [batch if isinstance(batch, list) else [batch] for batch in wanted]
    loader.seek(5)
    assert data.loads == 0
    with pytest.raises(IndexError):
        loader.locate(len(wanted))


@pytest.mark.parametrize(("name", "why"), [("filter", "may drop"), ("lanes", "lanes"), ("window", "shuffle")])
def test_locate_says_why_it_cannot(name, why):
    with pytest.raises(TypeError, match=why):
        make(name).locate(1)


def test_locate_names_files_and_documents_without_disturbing_the_loop(tmp_path):
    corpus(tmp_path, "web", 1, 80)
    corpus(tmp_path, "code", 1000, 20)
    rows = blend({name: rows_of(tmp_path, name) for name in ("web", "code")}, {"web": 1, "code": 1})
    loader = DataLoader2(rows.sharding_filter().batch(4).collate(), seed=0)
    loader.seek(10**9)
    for step, batch in enumerate(islice(loader, 6), 10**9):
        for row, ids, locations in zip(
            batch["input_ids"], batch["document_ids"], loader.locate(step), strict=True
        ):
            assert len(locations) == ids.max()
            for number, (source, file, index) in enumerate(locations, 1):
                document = next(islice(TokenSource(file), index, None))
                assert set(row[ids == number].tolist()) <= {int(document[0]), 0}
                assert f"/{source}/" in file


def test_zipped_samples_have_an_origin_for_each_side():
    pipe = IterableWrapper("abc").zip(IterableWrapper(range(5)).header(3)).batch(2)
    (sample,) = DataLoader2(pipe).locate(1)
    assert sample == [("IterableWrapper(str)", None, 2), ("IterableWrapper(range)", None, 2)]


def test_steps_count_on_from_a_change_of_batch_size():
    def loader(size):
        return DataLoader2(IterableWrapper(range(100)).sharding_filter().batch(size), seed=0)

    list(islice(small := loader(2), 5))
    (large := loader(10)).load_state_dict(small.state_dict())
    for step in (7, 5):
        large.seek(step)
        assert next(iter(large))[0] == large.locate(step)[0][0].index == 10 * (step - 4)
    with pytest.raises(ValueError, match="another global batch size"):
        large.locate(4)


def test_going_back_keeps_the_epochs_lanes():
    def loader(workers):
        pipe = IterableWrapper(range(12)).sharding_filter().flatmap(lambda n: [n, n]).batch(4)
        return DataLoader2(pipe, reading_service=MultiProcessingReadingService(workers, "fork"), seed=0)

    with loader(2) as two, loader(0) as none:
        wanted = list(islice(two, 4))
        none.load_state_dict(two.state_dict())
        none.seek(1)
        assert list(islice(none, 3)) == wanted[1:]


def test_a_service_that_changes_each_pass_is_followed():
    def service():
        return InProcessReadingService(
            reset_fn=lambda pipe, info, seeds: pipe.filter(lambda batch: batch[0] % 2)
        )

    wanted, loader = list(make("batches", service=service())), make("batches", service=service())
    with pytest.raises(RuntimeError, match="Take a batch"):
        loader.locate(1)
    loader.seek(2)
    assert list(loader) == wanted[2:] != []
