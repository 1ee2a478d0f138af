"""A user's subclass of `Source`: what it is given, and what it gets for its few methods."""

import os
import threading

import pytest
from conformance import SERVICES, check_promises
from source_helpers import serving

from dataloader2 import DataLoader2, ThreadedReadingService
from datapipes import Source
from datapipes.iter import FileLister, TokenSource


class Words(Source):
    extensions = (".txt", ".text")

    def open(self, path):
        with open(path) as file:
            return file.read().split()


class Numbers(Words):
    def read(self, opened, rows):
        assert rows == sorted(set(rows))
        return [[int(opened[row])] for row in rows]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.slow
def test_a_source_keeps_the_promises(data):
    write(data, {"a.txt": "0 1 2", "b.txt": " ", "c.txt": "3 4 5 6"})
    services = {name: SERVICES[name] for name in ("2 threads", "3 processes")}
    epochs = check_promises(lambda: Numbers(data).shuffle().sharding_filter().batch(3), services)
    orders = [[number for batch in batches for (number,) in batch] for batches in epochs]
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]) == list(range(7))


@pytest.mark.parametrize(
    "paths, expected",
    [
        (".", "a b c d"),
        ("sub", "c d"),
        ("*.txt", "a b"),
        ("**/*.txt", "a b d"),
        ("**", "a b c d"),
        ("s*", "c d"),
        ("_*/*.txt", "unfinished"),
        ("_temporary", "unfinished"),
        (".hidden.txt", "hidden"),
        ("{1..2}.txt", "a"),
        (["sub", "b.txt"], "c d b"),
        ("sub/_k=1/d[0].txt", "d"),
    ],
)
def test_which_files_are_read(data, monkeypatch, paths, expected):
    files = {"b.txt": "b", "1.txt": "a", "2.txt": " ", "sub/C.TXT": "c", "sub/_k=1/d[0].txt": "d"}
    others = {"_SUCCESS": "", ".hidden.txt": "hidden", "README.md": "readme"}
    monkeypatch.chdir(write(data, {**files, **others, "_temporary/0.txt": "unfinished", ".git/e.txt": "git"}))
    assert list(Words(paths)) == expected.split()


def test_paths_that_name_no_data_are_refused(data):
    write(data, {"other/a.csv": "a", "empty/_SUCCESS": ""})
    for path, words in [
        (data / "missing", "no data file at"),
        (data / "empty", "no data file at"),
        (data / "*.txt", "no data file at"),
        (data / "other", r"ends in .txt or .text.*pass a pattern"),
    ]:
        with pytest.raises(FileNotFoundError, match=words):
            len(Words(path))
    assert list(Words(data / "other/*")) == ["a"]
    for paths in [], "", None, FileLister(data):
        with pytest.raises((TypeError, ValueError), match="path"):
            Words(paths)
    with pytest.raises(ValueError, match="HTTP cannot list"):
        len(Words("http://127.0.0.1/*.txt"))


def test_a_failing_item_is_named_or_skipped_alone(data):
    write(data, {"a.txt": "0 1", "b.txt": "2 x 3"})
    with pytest.raises(ValueError, match="invalid literal") as caught:
        list(Numbers(data))
    assert caught.value.__notes__ == [f"Raised in the pipeline stage Numbers(), on item 1 of {data}/b.txt."]
    assert list(Numbers(data, on_error="skip")) == [[0], [1], [2], [3]]


def test_an_item_that_is_wanted_twice_is_two_objects(data):
    write(data, {"a.txt": "7"})
    ((one, other),) = DataLoader2(Numbers(data).repeat(2).batch(2))
    assert one == other == [7] and one is not other


def test_a_read_that_gives_too_few_items_is_an_error(data):
    class Forgetful(Words):
        def read(self, opened, rows):
            return opened[:1]

    with pytest.raises(TypeError, match="one item for each of its 2 rows"):
        list(DataLoader2(Forgetful(write(data, {"a.txt": "a b"})).batch(2)))


def test_what_open_returns_serves_one_thread_and_is_closed(data):
    handles = []

    class Handle(list):
        closed = False

        def close(self):
            self.closed = True

    class Tracked(Words):
        def open(self, path):
            handles.append(handle := Handle(super().open(path)))
            handle.thread = threading.get_ident()
            return handle

        def read(self, opened, rows):
            return [opened.thread == threading.get_ident() and not opened.closed] * len(rows)

    source = Tracked(write(data, {"a.txt": "a " * 200}))
    assert list(source) == [True] * 200 and all(handle.closed for handle in handles)
    with DataLoader2(source.sharding_filter(), reading_service=ThreadedReadingService(3)) as loader:
        assert list(loader) == [True] * 200


def test_remote_files_are_fetched_once_and_counted_by_the_sources_arguments(data):
    class Field(Source):
        def __init__(self, paths, line):
            super().__init__(paths)
            self.header = line

        def open(self, path):
            assert os.path.splitext(path)[1] == ".txt"
            with open(path) as file:
                return file.readlines()[self.header].split()

    with serving(write(data, {"a.txt": "a b\nc"})) as server:
        for line, expected in [(0, ["a", "b"]), (1, ["c"]), (0, ["a", "b"])]:
            assert list(Field(server.url + "/a.txt", line)) == expected
        assert server.fetches["a.txt"] == 1


def test_a_stored_count_that_no_longer_holds_is_an_error(data, monkeypatch):
    Words(write(data, {"a.txt": "a b c"})).build_index()
    monkeypatch.setattr(Words, "count", lambda self, opened: 2, raising=False)
    with pytest.raises(RuntimeError, match="has 2 items, and its index says 3"):
        list(Words(data))


def test_a_built_in_source_refuses_methods_that_it_would_ignore():
    with pytest.raises(TypeError, match="would never be called"):
        type("Mine", (TokenSource,), {"read": lambda self, opened, rows: rows})
