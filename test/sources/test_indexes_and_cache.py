"""Indexes are built once and never trusted blindly, and the cache survives kills, full disks and rivals."""

import errno
import gzip
import logging
import multiprocessing
import os
import shutil
import signal
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from source_helpers import serving

from datapipes._errors import retry
from datapipes._sources.indexed import open_chunks
from datapipes._store import chunk_cache, progress
from datapipes._store.chunk_cache import ChunkCache, entry_name
from datapipes.iter import JsonlSource, ParquetSource, TarSource, TokenSource

FIXTURE = Path(__file__).parent / "fixtures" / "indexes_v1"
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def scans(monkeypatch):
    """The names of the files that are scanned from now on."""
    names = []
    for source in JsonlSource, ParquetSource, TarSource, TokenSource:

        def scan(self, file, report, real=source._scan):
            names.append(os.path.basename(file.name))
            return real(self, file, report)

        monkeypatch.setattr(source, "_scan", scan)
    return names


def another_machine(cache):
    shutil.rmtree(cache, ignore_errors=True)


def test_an_index_is_built_once_for_each_machine_and_the_data_folder_is_left_alone(data, scans):
    (data / "a.jsonl").write_text("1\n2\n")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: list(JsonlSource(data)), range(4))) == [[1, 2]] * 4
    assert scans == ["a.jsonl"] and os.listdir(data) == ["a.jsonl"]


def test_a_list_that_grows_scans_only_the_new_file(data, scans):
    for name in "ab":
        (data / f"{name}.jsonl").write_text("1".ljust(1 << 20))
        assert set(JsonlSource(data)) == {1}
    assert scans == ["a.jsonl", "b.jsonl"]


def test_an_edit_that_keeps_the_size_and_the_date_is_noticed(data):
    (path := data / "a.jsonl").write_text("1\n2\n")
    before = path.stat()
    assert list(JsonlSource(data)) == [1, 2]
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_text("345\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(JsonlSource(data)) == [345]


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda b: b"",
        lambda b: b[:-8],
        lambda b: b[:-12] + bytes([b[-12] ^ 1]) + b[-11:],
        lambda b: b[:8] + struct.pack("<I", 2) + b[12:],
    ],
    ids=["empty", "cut", "one bit", "later format"],
)
def test_a_damaged_index_is_rebuilt(data, cache, scans, spoil, beside):
    (data / "a.jsonl").write_text("1\n2\n")
    JsonlSource(data).build_index() if beside else len(JsonlSource(data))
    (path,) = (data / ".datapipes" if beside else cache / "indexes").iterdir()
    path.write_bytes(spoil(path.read_bytes()))
    assert list(JsonlSource(data)) == [1, 2] and len(scans) == 2


def test_an_index_that_was_built_ahead_serves_other_machines_until_it_is_stale(data, cache, scans, caplog):
    (data / "a.jsonl.gz").write_bytes(gzip.compress(b"1\n2\n", 0))
    JsonlSource(data).build_index()
    another_machine(cache)
    with serving(data) as server:
        remote = JsonlSource(server.url + "/a.jsonl.gz")
        assert len(JsonlSource(data)) == len(remote) == 2
        assert len(scans) == 1 and not server.fetches["a.jsonl.gz"] and list(remote) == [1, 2]
        with pytest.raises(ValueError, match=r"Call build_index\(\) on the server"):
            remote.build_index()
    (data / "a.jsonl.gz").write_bytes(gzip.compress(b"345\n", 0))
    os.utime(data / "a.jsonl.gz", (9, 9))
    with caplog.at_level(logging.WARNING):
        assert list(JsonlSource(data)) == [345]
    assert "stale or damaged" in caplog.text


def test_indexes_of_format_1_are_still_read(tmp_path, scans, caplog):
    folder = shutil.copytree(FIXTURE, tmp_path / "stored")
    for path in folder.glob("a.*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))  # as when the indexes were built; git keeps no dates
    assert list(JsonlSource(folder / "a.jsonl")) == [{"n": 1}, {"n": 2}]
    assert list(ParquetSource(folder / "a.parquet")) == [{"n": 1}, {"n": 2}, {"n": 3}]
    assert [list(sample.values())[1:] for sample in TarSource(folder / "a.tgz")] == [[b"x", b"1"], [b"yz"]]
    assert [tokens.tolist() for tokens in TokenSource(folder / "a.bin")] == [[1, 2, 3], [4]]
    # The first Parquet indexes have no schema, so that comes from the footer.
    assert set(scans) <= {"a.parquet"} and "stale" not in caplog.text


def test_slow_indexing_shows_a_progress_bar(data, capsys, monkeypatch):
    (data / "a.jsonl").write_text("1\n" * 500)
    assert len(JsonlSource(data)) == 500 and capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert len(JsonlSource(data, skip_lines=1)) == 499
    assert "Indexing: 100%" in capsys.readouterr().err


def test_more_files_than_descriptors(data, monkeypatch):
    monkeypatch.setattr(open_chunks, "_most_open", lambda: 4)
    for number in range(40):
        (data / f"{number:02}.jsonl").write_text(f"{2 * number}\n{2 * number + 1}")
    process, seen = psutil.Process(), []
    before = process.num_fds()
    for number in JsonlSource(data).shuffle():
        seen.append(number)
        assert process.num_fds() <= before + 5
    assert sorted(seen) == list(range(80))


def test_a_server_that_fails_for_a_while_loses_nothing(data, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_PAUSE", 0)
    (data / "a.jsonl").write_text("1\n2\n")
    with serving(data) as server:
        source = JsonlSource(server.url + "/a.jsonl?sig=hunter2", on_error="skip")
        server.failures = 3
        assert list(source) == [1, 2]
        another_machine(Path(os.environ["DATAPIPES_CACHE_DIR"]))
        server.failures = 100
        with pytest.raises(OSError, match="503") as caught:
            list(source)
    assert "hunter2" not in repr(caught.value)


def test_a_server_that_names_no_version_is_never_served_from_an_earlier_run(data):
    with serving(data, validators=False) as server:
        for text, expected in ("1\n2\n", [1, 2]), ("345\n", [345]):
            (data / "a.jsonl").write_text(text)
            assert list(JsonlSource(server.url + "/a.jsonl")) == expected


def contents(cache, name, size=100):
    return cache.open(entry_name(name), lambda: [name.encode() * size], lambda path: Path(path).read_bytes())


def test_the_chunks_used_longest_ago_are_evicted(cache, monkeypatch):
    monkeypatch.setenv("DATAPIPES_CACHE_SIZE", "0.35 kB")
    (cache / "chunks").mkdir(parents=True)
    (cache / "chunks" / "mine.txt").write_bytes(bytes(999))
    store = ChunkCache()
    for name in "abcad":
        contents(store, name)
    assert [name for name in "abcd" if store.has(entry_name(name))] == ["a", "c", "d"]
    assert contents(store, "e", 999) == b"e" * 999  # larger than the limit, and still served
    assert sorted(os.listdir(cache / "chunks")) == [entry_name("e"), "mine.txt"]
    monkeypatch.setenv("DATAPIPES_CACHE_SIZE", "lots")
    with pytest.raises(ValueError, match="DATAPIPES_CACHE_SIZE must be a size"):
        JsonlSource("a.jsonl")


def test_a_chunk_that_a_power_cut_may_have_spoiled_is_made_again(cache, monkeypatch):
    monkeypatch.setattr(chunk_cache, "_BOOT", "before")
    contents(ChunkCache(), "a")
    (cache / "chunks" / entry_name("a")).write_bytes(bytes(100))
    monkeypatch.setattr(chunk_cache, "_BOOT", "after")
    assert contents(ChunkCache(), "a") == b"a" * 100


def test_a_chunk_is_written_again_if_the_folder_goes_meanwhile(cache):
    deletions = iter(range(3))

    def pieces():
        if next(deletions, None) is not None:
            shutil.rmtree(cache)
        yield b"chunk"

    assert ChunkCache().open(entry_name("one"), pieces, os.path.getsize) == len(b"chunk")


def test_a_killed_writer_leaves_no_entry_and_no_lock(cache, monkeypatch):
    def dying():
        yield bytes(10**5)
        os.kill(os.getpid(), signal.SIGKILL)

    writer = FORK.Process(target=ChunkCache().fill, args=(entry_name("a"), dying))
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL and len(os.listdir(cache / "chunks")) == 1
    os.utime(next((cache / "chunks").iterdir()), (0, 0))
    assert contents(ChunkCache(), "a") == b"a" * 100
    assert os.listdir(cache / "chunks") == [entry_name("a")]


def test_a_full_disk_evicts_or_is_named_and_skips_nothing(data, cache, monkeypatch):
    (data / "a.jsonl.gz").write_bytes(gzip.compress(b"1\n2\n"))
    contents(ChunkCache(), "old")
    full = [True] * 4  # for the index and for the chunk, each before and after evicting

    def fsync(descriptor):
        if full and full.pop():
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(chunk_cache.os, "fsync", fsync)
    monkeypatch.setattr(chunk_cache, "_BOOT", None)  # so that chunks are flushed too
    with pytest.raises(
        OSError, match=r"No space left on device\. Make room there, or set DATAPIPES_CACHE_DIR"
    ):
        list(JsonlSource(data, on_error="skip"))
    assert os.listdir(cache / "chunks") == []
    full[:] = [True]
    assert list(JsonlSource(data)) == [1, 2]


def test_plain_files_need_no_writable_cache(data, monkeypatch):
    def refuse(path, *arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system", path)

    (data / "a.jsonl").write_text("1\n2\n")
    monkeypatch.setattr(os, "makedirs", refuse)
    with pytest.warns(UserWarning, match="Cannot store an index"):
        assert list(JsonlSource(data)) == [1, 2]


def test_the_default_folder_must_be_our_own(tmp_path, monkeypatch):
    monkeypatch.delenv("DATAPIPES_CACHE_DIR")
    monkeypatch.setattr(chunk_cache.tempfile, "tempdir", str(tmp_path))
    assert contents(ChunkCache(), "a") and os.stat(ChunkCache().folder).st_mode & 0o77 == 0
    monkeypatch.setattr(os, "getuid", lambda uid=os.getuid(): uid + 1)  # noqa: B008
    with pytest.raises(PermissionError, match="belongs to another user"):
        contents(ChunkCache(), "a")


@pytest.mark.filterwarnings("ignore:shuffle.. reads from")
def test_jobs_that_evict_each_others_chunks_lose_nothing(data, monkeypatch):
    monkeypatch.setenv("DATAPIPES_CACHE_SIZE", "100")
    for number in range(8):
        (data / f"{number}.jsonl.gz").write_bytes(gzip.compress(b"%d\n" % number * 30))

    def job():
        for _ in range(4):
            assert sorted(JsonlSource(data).shuffle()) == sorted(list(range(8)) * 30)

    jobs = [FORK.Process(target=job) for _ in range(3)]
    for each in jobs:
        each.start()
    for each in jobs:
        each.join()
    assert [each.exitcode for each in jobs] == [0] * 3
