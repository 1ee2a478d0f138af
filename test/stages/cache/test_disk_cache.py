import hashlib
import io
import multiprocessing
import os
import signal
from pathlib import Path

import filelock
import pytest
from storage_files import tar_bytes

from datapipes.iter import IterableWrapper
from datapipes.testing import assert_resumes

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tree():
    files = (path for path in Path().rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path): path.read_bytes() for path in files}


def cached(names, fetch=str.encode, timeout=30, **options):
    pipe = IterableWrapper(names).on_disk_cache(lambda name: f"c/{name}", **options)
    return pipe.map(lambda name: (name, fetch(name))).end_caching(same_filepath_fn=True, timeout=timeout)


def unpacked(archive, **options):
    pipe = IterableWrapper(["a.tar"]).on_disk_cache(lambda name: "c/a")
    members = pipe.map(lambda name: (name, archive())).load_from_tar(**options)
    return members.end_caching(filepath_fn=lambda path: path.replace("a.tar", "c/a"))


def never(*_):
    raise AssertionError("The cached section ran.")


def test_order_is_kept_and_hits_skip_the_section():
    calls = []
    list(cached("bd"))
    assert list(cached("abcd", lambda name: calls.append(name) or b"")) == ["c/a", "c/b", "c/c", "c/d"]
    assert calls == ["a", "c"]


LAYOUT = {
    "c/one": b"one",
    "c/a/z": b"1",
    "c/a/sub/y": b"2",
    "c/.datapipes/a.json": b'{"format": 1, "files": ["a/z", "a/sub/y"]}\n',
}


def test_the_layout_is_written():
    list(cached(["one"]))
    list(unpacked(lambda: tar_bytes({"z": b"1", "sub/y": b"2"})))
    assert tree() == LAYOUT


def test_the_layout_is_read_without_writing():
    list(IterableWrapper(list(LAYOUT.items())).save_to_disk("wb"))
    assert list(cached(["one"], never)) == ["c/one"]
    assert assert_resumes(lambda: unpacked(never)) == ["c/a/z", "c/a/sub/y"]
    assert not list(Path().rglob("*.lock"))
    Path("c/.datapipes/a.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match="format 2"):
        list(unpacked(never))


def test_incomplete_entries_are_made_again():
    whole = tar_bytes({"x": b"1", "y": b"2"})
    with pytest.raises(OSError, match="cut short"):
        list(unpacked(lambda: whole[:1024]))
    assert tree()["c/.datapipes/a.json"] == b'{"format": 1, "files": null}\n'
    assert list(unpacked(lambda: whole[:1024], on_error="skip")) == ["c/a/x"]
    for damage in (lambda: None, Path("c/a/y").unlink, lambda: Path("c/.datapipes/a.json").write_text("{")):
        damage()
        assert list(unpacked(lambda: whole)) == ["c/a/x", "c/a/y"]
        assert tree()["c/a/y"] == b"2"


def test_a_killed_writer_leaves_no_lock_and_no_partial_file():
    def dying(name):
        yield bytes(100_000)
        os.kill(os.getpid(), signal.SIGKILL)

    (writer := FORK.Process(target=lambda: list(cached("a", dying)))).start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL
    assert [Path(name).suffix for name in tree()] == [".part"]
    assert list(cached("a", timeout=0)) == ["c/a"]
    assert tree() == {"c/a": b"a"}


def test_many_processes_make_each_entry_once():
    names, ready = [f"{n:02}" for n in range(30)], FORK.Barrier(4)

    def fetch(name):
        with open("log", "a") as log:
            log.write(name + "\n")
        return name.encode()

    def work():
        ready.wait()
        assert [Path(path).read_text() for path in cached(names, fetch)] == names

    workers = [FORK.Process(target=work) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert sorted(Path("log").read_text().split()) == names


@pytest.mark.slow
def test_five_thousand_entries():
    names = list(map(str, range(5000)))
    assert list(cached(names)) == list(cached(names, never)) == [f"c/{name}" for name in names]


def test_waiting_ends_at_the_timeout_even_in_a_nested_cache():
    outer = IterableWrapper(["a"]).on_disk_cache(lambda name: "outer")
    inner = outer.on_disk_cache(lambda name: "inner").map(lambda name: ("inner", b"x")).end_caching()
    pipe = inner.open_files("b").end_caching(same_filepath_fn=True)
    pipe.set_timeout(0.05)
    os.mkdir(".datapipes")
    with filelock.FileLock(".datapipes/inner.lock"), pytest.raises(TimeoutError, match=r"'inner'.*0.05"):
        list(pipe)
    assert list(pipe) == ["outer"]
    assert tree() == {"inner": b"x", "outer": b"x"}


def test_hashes_and_extra_checks():
    hashes = {"c/a": hashlib.sha256(b"a").hexdigest().upper()}
    with pytest.raises(RuntimeError, match="'c/a'"):
        list(cached("a", lambda name: b"wrong", hash_dict=hashes))
    assert tree() == {}
    for options in ({"hash_dict": hashes}, {"extra_check_fn": lambda path: os.path.getsize(path) == 1}):
        Path("c/a").write_bytes(b"stale")
        list(cached("a", **options))
        assert tree() == {"c/a": b"a"}
        assert list(cached("a", never, **options)) == ["c/a"]
    with pytest.raises(ValueError, match="no entry for 'c/b'"):
        list(cached("b", hash_dict=hashes))


def test_mistakes_are_named():
    holder = IterableWrapper("a").on_disk_cache()
    with pytest.raises(RuntimeError, match="end_caching"):
        list(holder)
    with pytest.raises(RuntimeError, match="on_disk_cache"):
        cached("a").end_caching()
    for inside in (holder.sharding_filter(), holder.enumerate(), holder.zip(IterableWrapper("b"))):
        with pytest.raises(ValueError, match="cannot be between"):
            inside.end_caching()
    with pytest.raises(ValueError, match="both be cached"):
        list(holder.flatmap(lambda name: [(name, b"1"), (name, b"2")]).end_caching())


@pytest.mark.parametrize("saver", ["save_to_disk", "save_by_fsspec"])
def test_savers_write_all_or_nothing(saver):
    def save(data, mode):
        return list(getattr(IterableWrapper([("new/a", data)], deepcopy=False), saver)(mode))

    def failing():
        yield b"half"
        raise OSError("gone")

    assert save(io.BytesIO(b"old"), "wb") == ["new/a"]
    with pytest.raises(OSError, match="gone"):
        save(failing(), "wb")
    with pytest.raises(TypeError, match="mode='wb'"):
        save(b"bytes", "w")
    with pytest.raises(UnicodeEncodeError):
        save("\ud800", "w")
    assert tree() == {"new/a": b"old"}
    save("é", "w")
    assert tree() == {"new/a": "é".encode()}
