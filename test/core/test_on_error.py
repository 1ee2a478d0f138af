"""`on_error` skips bad data and nothing else, and counts what it skips."""

import errno

import numpy as np
import pytest
from conformance import SERVICES

from dataloader2 import DataLoader2
from datapipes.iter import IterableWrapper, blend

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = ["x" if n % 5 == 2 else str(n) for n in range(30)]
GOOD = [n for n in range(30) if n % 5 != 2]


def parse(pipe):
    return pipe.map(int, on_error="skip")


SHAPES = {
    "body": lambda texts: parse(texts.shuffle().sharding_filter()),
    "head": lambda texts: parse(texts).shuffle().sharding_filter(),
    "head of lanes": lambda texts: parse(texts).sharding_filter(lanes=3),
    "lanes": lambda texts: parse(texts.sharding_filter(lanes=3)).shuffle(buffer_size=4),
    "batches": lambda texts: parse(texts.sharding_filter()).batch(4).unbatch(),
    "batches in the head": lambda texts: parse(texts).batch(4).sharding_filter().unbatch(),
    "after a filter": lambda texts: parse(texts.filter(bool)).sharding_filter(),
    "flatmap": lambda texts: texts.flatmap(lambda text: [int(text)], on_error="skip").sharding_filter(),
    "dispatched": lambda texts: parse(texts).sharding_round_robin_dispatch(),
    "tail": lambda texts: parse(texts.sharding_filter().header(99)),
    "each": lambda texts: texts.batch(4).sharding_filter().map(int, each=True, on_error="skip").unbatch(),
    "blend": lambda texts: parse(blend({"a": texts}, {"a": 1}, 30).sharding_filter()),
    "fork": lambda texts: parse(texts).fork(2)[0].sharding_filter(),
}


@pytest.mark.parametrize(
    "service", ["in process", "2 threads", pytest.param("3 processes", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_bad_sample_is_counted_once(shape, service):
    with DataLoader2(SHAPES[shape](IterableWrapper(TEXTS)), reading_service=SERVICES[service]()) as loader:
        assert (sorted(loader), loader.stats().skipped) == (GOOD, 6)


@pytest.mark.parametrize("service", ["in process", "2 threads"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_pass_in_which_nothing_succeeds_raises(shape, service):
    loader = DataLoader2(SHAPES[shape](IterableWrapper(["x"] * 30)), reading_service=SERVICES[service]())
    with loader, pytest.raises((ValueError, RuntimeError)) as caught:
        list(loader)
    assert "failed on everything" in " ".join([str(caught.value), *getattr(caught.value, "__notes__", ())])


def raising(error):
    def fail():
        raise error

    return fail


def wrapped():
    try:
        raise ConnectionResetError
    except OSError as error:
        raise ValueError("The download failed.") from error


@pytest.mark.parametrize(
    ("fail", "kind"),
    [
        (raising(NameError("numbr")), NameError),
        (raising(ImportError("codec")), ImportError),
        (lambda: np.arrange, AttributeError),
        (raising(MemoryError()), MemoryError),
        (raising(OSError(errno.EMFILE, "Too many open files")), OSError),
        (wrapped, ValueError),
    ],
)
def test_mistakes_and_outages_are_not_skipped(fail, kind):
    with pytest.raises(kind) as caught:
        list(IterableWrapper(range(5)).map(lambda n: fail() if n == 3 else n, on_error="skip"))
    assert "skips only bad data" in " ".join(caught.value.__notes__)


def test_a_function_may_skip_an_outage():
    errors = []
    assert list(IterableWrapper(range(3)).map(lambda n: n or wrapped(), on_error=errors.append)) == [1, 2]
    assert len(errors) == 1


def test_a_stop_iteration_does_not_end_the_lines_early(tmp_path):
    (tmp_path / "lines").write_text("a\nb\nc\n")
    lines = IterableWrapper([tmp_path / "lines"]).open_files().readlines(return_path=False)
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(DataLoader2(lines.map(lambda line: next(iter(line.strip("b")))).batch(3)))
