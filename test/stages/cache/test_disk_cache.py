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
    files = (path for path in Path().rglob("*") if path.is_file() and path.suffix not in (".lock", ".input"))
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


def test_the_layout_is_read_without_a_lock():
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


@pytest.mark.full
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


def copied(*items, place=lambda item: "c/" + os.path.basename(item).partition("?")[0], **options):
    def read(item):
        return item, Path(item).read_bytes() if os.path.exists(item) else item.encode()

    pipe = IterableWrapper(items).on_disk_cache(place, **options).map(read).end_caching(same_filepath_fn=True)
    return [Path(path).read_text() for path in pipe]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    "first, second",
    [
        ("http://h/train/a", "http://h/test/a"),
        ("http://h/a?id=1", "http://h/a?id=2"),
        ("http://h/a?id=1&sig=x", "http://h/a?id=2&sig=y"),
        ("train/a", "test/a"),
    ],
)
def test_two_inputs_never_share_an_entry(first, second):
    write("train/a", "1"), write("test/a", "2")
    kept = copied(first)
    with pytest.raises(ValueError, match=r"'c/a' was made from another input.*filepath_fn"):
        copied(second)
    assert copied(first) == kept
    os.unlink("c/a")
    assert copied(second) != kept


def test_an_entry_without_a_note_belongs_to_the_first_input_that_reads_it():
    write("c/a", "old")
    assert copied("http://h/train/a") == ["old"]
    with pytest.raises(ValueError, match="another input"):
        copied("http://h/test/a")
    assert copied("http://mirror/a", hash_dict={"c/a": hashlib.sha256(b"old").hexdigest()}) == ["old"]


def test_a_url_that_is_signed_anew_is_the_same_input():
    first, second = (f"https://h/a?v=1&X-Amz-Date={n}&X-Amz-Signature=secret{n}" for n in (1, 2))
    assert copied(first) == copied(second) == [first]
    assert b"secret" not in Path("c/.datapipes/a.input").read_bytes()


def test_an_entry_follows_its_local_file():
    write("data/a", "one")
    assert copied("data/a") == ["one"]
    write("data/a", "three")
    assert copied("data/a") == ["three"]
    write("c/a", "a hit")
    assert copied(os.path.abspath("data/a")) == ["a hit"]
    os.rename("data", "moved")
    assert copied("data/a") == ["a hit"]
    assert copied("moved/a") == ["three"]


def test_two_archives_do_not_overwrite_each_others_files():
    def unpack(name, files):
        members = IterableWrapper([name]).on_disk_cache(lambda name: f"c/{name}")
        members = members.map(lambda name: (name, tar_bytes(files))).load_from_tar()
        return list(members.end_caching(filepath_fn=lambda path: "c/" + os.path.basename(path)))

    unpack("train", {"LICENSE": b"same", "rows": b"train"})
    assert unpack("valid", {"LICENSE": b"same", "other": b"valid"}) == ["c/LICENSE", "c/other"]
    for _ in range(2):
        with pytest.raises(ValueError, match=r"'test/rows' would replace 'c/rows'"):
            unpack("test", {"LICENSE": b"same", "rows": b"test"})
    assert Path("c/rows").read_bytes() == b"train"


def test_a_copy_is_as_private_as_its_original():
    for name in ("open/a", "open/b", "closed/d"):
        write(name, "x")
    os.chmod("open/b", 0o640), os.chmod("closed", 0o700)
    old = os.umask(0o022)
    try:
        copied("open/a", "open/b", "closed/d", "https://h/e", "https://h/f?sig=1", "s3://bucket/g")
    finally:
        os.umask(old)
    modes = [os.stat(f"c/{name}").st_mode & 0o777 for name in "abdefg"]
    assert modes == [0o644, 0o640, 0o600, 0o644, 0o600, 0o600]
    holder = IterableWrapper(["https://h/a"]).on_disk_cache()
    assert holder.read_from_http(headers={"Authorization": "x"}).end_caching()._section.logs_in()
    assert not holder.read_from_http().end_caching()._section.logs_in()


def test_two_names_are_never_saved_as_one_file():
    files = IterableWrapper([("train/a", "1"), ("test/a", "2")])
    with pytest.raises(ValueError, match=r"'train/a' and 'test/a' would both be saved as 'a'"):
        list(files.save_to_disk(filepath_fn=os.path.basename))
    assert list(files.header(1).cycle(2).save_to_disk(filepath_fn=os.path.basename)) == ["a", "a"]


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
