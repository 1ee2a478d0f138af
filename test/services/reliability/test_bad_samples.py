"""Exceptions and bad samples, wherever the work runs."""

import errno
import logging
import threading
import traceback

import pytest
from reliability_helpers import (
    SHAPES,
    alone,
    in_process,
    notes,
    on_processes,
    on_threads,
    shared_counts,
    until_error,
)

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import IterableWrapper

everywhere = pytest.mark.parametrize("make", [in_process, on_threads, on_processes])
every_shape = pytest.mark.parametrize("shape", SHAPES)


def raising(make_error, at=3):
    def load(item):
        if item == at:
            raise make_error()
        return item

    return load


@everywhere
@every_shape
def test_an_error_arrives_whole_and_the_loader_goes_on(make, shape):
    cured = shared_counts()

    def broken(item):
        if item == 150 and not cured[0]:
            raise KeyError("label", 150)
        return item

    with make(SHAPES[shape](200, broken)) as loader:
        batches, error = until_error(loader)
        assert batches == list(range(150))
        assert type(error) is KeyError and error.args == ("label", 150)
        assert 'raise KeyError("label", 150)' in "".join(traceback.format_exception(error))
        assert "broken" in notes(error) and " 150 of IterableWrapper" in notes(error)
        state, cured[0] = loader.state_dict(), 1
        assert list(loader) == list(range(200))
        loader.load_state_dict(state)
        assert list(loader) == list(range(150, 200))


@everywhere
@pytest.mark.parametrize("stage", [lambda p: p.map(abs), lambda p: p.flatmap(alone)], ids=["items", "lanes"])
@pytest.mark.parametrize("point", ["sharding_filter", "sharding_round_robin_dispatch"])
def test_an_error_in_the_head_comes_after_the_earlier_items(make, stage, point):
    class Source:
        def __iter__(self):
            yield from range(77)
            raise OSError(5, "disk")

    with make(stage(getattr(IterableWrapper(Source()), point)())) as loader:
        batches, error = until_error(loader)
    assert batches == list(range(77)) and type(error) is OSError and error.errno == 5


class KeywordOnly(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


class Formats(Exception):
    def __init__(self, name):
        super().__init__(f"no {name}")


class HoldsALock(Exception):
    def __init__(self):
        self.lock = threading.Lock()

    def __str__(self):
        return f"held {type(self.lock) is not None}"


class NoRepr:
    def __repr__(self):
        raise ValueError

    def __str__(self):
        return "odd"


ERRORS = {
    "keyword-only": lambda: KeywordOnly(code=7),
    "formats its message": lambda: Formats("file"),
    "unpicklable attribute": HoldsALock,
    "argument without repr": lambda: ValueError(NoRepr()),
    "OSError": lambda: FileNotFoundError(2, "gone", "a.jpg"),
    "UnicodeDecodeError": lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
    "SystemExit": lambda: SystemExit(3),
    "GeneratorExit": GeneratorExit,
    "EOFError": EOFError,
}


@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize(("make", "shape"), [(on_processes, "items"), (in_process, "prefetching lanes")])
def test_awkward_exceptions_keep_their_type_and_text(make, shape, kind):
    with make(SHAPES[shape](9, raising(ERRORS[kind]))) as loader:
        batches, error = until_error(loader)
    wanted = ERRORS[kind]()
    assert (batches, type(error), str(error)) == ([0, 1, 2], type(wanted), str(wanted))
    assert vars(wanted).keys() <= vars(error).keys()


def test_a_local_exception_class_can_be_caught():
    class Local(Exception):
        pass

    with on_processes(SHAPES["items"](9, raising(Local))) as loader, pytest.raises(Local):
        list(loader)


@everywhere
@pytest.mark.parametrize("shape", ["items", "dispatched lanes", "prefetching lanes"])
def test_stop_iteration_in_a_function_is_not_the_end(make, shape):
    with make(SHAPES[shape](9, raising(StopIteration))) as loader:
        batches, error = until_error(loader)
    assert batches == [0, 1, 2] and "raised StopIteration" in str(error)


def stop(*_):
    raise StopIteration


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("place", ["__getitem__", "set_epoch", "collate", "on_error", "worker_init_fn"])
def test_stop_iteration_elsewhere_is_not_the_end(place, count):
    methods = {"__len__": lambda self: 4, "__getitem__": lambda self, index: index, place: stop}
    pipe = IterableWrapper(type("Data", (), methods)()).sharding_filter()
    pipe = pipe.map(raising(ValueError, 0), on_error=stop) if place == "on_error" else pipe
    pipe = pipe.batch(2).collate(collate_fn=stop) if place == "collate" else pipe
    hook = stop if place == "worker_init_fn" else None
    service = MultiProcessingReadingService(count, "fork", worker_init_fn=hook)
    with DataLoader2(pipe, reading_service=service) as loader:
        assert "StopIteration" in str(until_error(loader)[1])


def test_an_output_that_cannot_be_sent_says_so_after_the_earlier_ones():
    with on_processes(SHAPES["items"](9, lambda x: threading.Lock() if x == 5 else x)) as loader:
        batches, error = until_error(loader)
    assert batches == list(range(5)) and "cannot send this output" in notes(error)


@everywhere
def test_an_error_names_the_file_and_line(make, tmp_path):
    path = tmp_path / "rows.txt"
    path.write_text("1\n2\nthree\n")
    pipe = IterableWrapper([str(path)]).sharding_filter(lanes=1).open_files().readlines(return_path=False)
    with make(pipe.map(int)) as loader:
        batches, error = until_error(loader)
    assert batches == [1, 2] and f"line 3 of {path}" in notes(error)


def skipping(count, bad, lanes, **options):
    def load(item):
        if bad(item):
            raise ValueError(item)
        return item

    return IterableWrapper(range(count)).sharding_filter(lanes=lanes).map(load, **options)


@everywhere
@pytest.mark.parametrize("lanes", [None, 2])
def test_skips_are_counted_and_resume_stays_exact(make, lanes):
    with make(skipping(60, lambda x: x % 7 == 0, lanes, on_error="skip").batch(4)) as loader:
        batches, states = zip(*[(batch, loader.state_dict()) for batch in loader])
        assert sorted(x for batch in batches for x in batch) == [x for x in range(60) if x % 7]
        assert loader.stats().skipped == 9
        for step, state in enumerate(states, 1):
            loader.load_state_dict(state)
            assert tuple(loader) == batches[step:]


@everywhere
def test_skips_are_logged_sparingly(make, caplog):
    with (
        caplog.at_level(logging.WARNING),
        make(skipping(600, lambda x: x % 2, None, on_error="skip")) as loader,
    ):
        assert len(list(loader)) == 300
    assert len(caplog.records) == 5 and "ValueError: 1 " in caplog.records[0].getMessage()


@everywhere
@pytest.mark.parametrize("lanes", [None, 1])
def test_a_hundred_failures_in_a_row_raise(make, lanes):
    with make(skipping(200, lambda x: 10 <= x < 109, lanes, on_error="skip")) as loader:
        assert len(list(loader)) == 101
    with make(skipping(200, lambda x: 10 <= x < 110, lanes, on_error="skip")) as loader:
        batches, error = until_error(loader)
    assert batches == list(range(10)) and error.args == (109,) and "100 samples in a row" in notes(error)


@everywhere
def test_retries_come_before_the_handler(make):
    tries, handled = shared_counts(4), shared_counts(4)

    def bad(item):
        tries[item] += 1
        return tries[item] <= item

    def handle(error):
        handled[error.args[0]] += 1

    with make(skipping(4, bad, None, on_error=handle, retries=1)) as loader:
        assert list(loader) == [0, 1]
    assert (list(tries), list(handled)) == ([1, 2, 2, 2], [0, 0, 1, 1])


def _raised_from(cause):
    error = OSError("The request failed.")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "load",
    [
        lambda item: item if item % 2 else undefined,  # noqa: F821
        lambda item: item if item % 2 else logging.wrning,
        lambda item: item if item % 2 else __import__("no_such_package"),
        raising(MemoryError),
        raising(lambda: OSError(errno.EMFILE, "Too many open files")),
        raising(lambda: _raised_from(ConnectionRefusedError())),
    ],
)
def test_a_mistake_or_an_outage_is_not_skipped(load):
    _, error = until_error(in_process(IterableWrapper(range(9)).map(load, on_error="skip")))
    assert "skips only bad data" in notes(error)


def test_a_function_as_on_error_may_skip_an_outage():
    assert list(IterableWrapper(range(5)).map(raising(ConnectionError), on_error=id)) == [0, 1, 2, 4]


@everywhere
@pytest.mark.parametrize("lanes", [None, 2])
def test_a_pass_in_which_nothing_succeeds_raises(make, lanes):
    with make(skipping(6, lambda x: True, lanes, on_error="skip")) as loader:
        _, error = until_error(loader)
    assert "failed on everything" in str(error) + notes(error)
    with make(skipping(6, bool, lanes, on_error="skip")) as loader:  # one lane has only bad samples
        assert next(iter(loader)) == 0
        loader.load_state_dict(loader.state_dict())
        assert (list(loader), list(loader)) == ([], [0])


def test_a_plain_pass_in_which_nothing_succeeds_raises():
    with pytest.raises(KeyError, match="img"):
        list(IterableWrapper([{"image": 1}] * 3).map(abs, input_col="img", on_error="skip"))


@everywhere
@pytest.mark.parametrize("lanes", [None, 3])
def test_what_every_worker_reads_of_the_head_is_counted_once(make, lanes):
    head = IterableWrapper(range(50)).map(lambda x: 1 // (x % 10), on_error="skip").batch(2, drop_last=True)
    with make(head.unbatch().sharding_filter(lanes=lanes).map(abs)) as loader:
        assert len(list(loader)) == 44
        assert (loader.stats().skipped, loader.stats().dropped) == (5, 1)
