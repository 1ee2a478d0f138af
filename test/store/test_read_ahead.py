"""Remote files give what the same files give on disk, fetched ahead and once, with nothing left behind."""

import gzip
import json
import multiprocessing
import os
import random
import signal
import threading
import time

import numpy as np
import psutil
import pytest
from file_server import impatient
from ranks import run_ranks
from source_helpers import serving, tar_bytes

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    ThreadedReadingService,
)
from datapipes._errors.errors import ChangedDataError
from datapipes._sources.indexed import remote_spans, unpacked
from datapipes._store import http_client, range_stream, read_ahead
from datapipes.iter import IterableWrapper, JsonlSource, TarSource, TokenSource, blend

FILES, EACH, BLOCK = 6, 40, 1 << 14
SIZES = {"fits": "100MB", "small": "250kB"}
SERVICES = {
    "in process": lambda: None,
    "threads": lambda: ThreadedReadingService(2),
    "processes": lambda: MultiProcessingReadingService(2, "fork"),
}


def payload(number):
    return random.Random(number).randbytes(1000).hex().encode()


def _lines(numbers):
    return b"".join(json.dumps([n, payload(n).decode()]).encode() + b"\n" for n in numbers)


# The suffix, a file's bytes, the source, and what makes an item comparable.
FORMATS = {
    "tar": (
        ".tar",
        lambda numbers: tar_bytes([(f"{n}.{e}", payload(n)) for n in numbers for e in "ab"]),
        TarSource,
        lambda sample: (os.path.basename(sample["__key__"]), sample[".a"], sample[".b"]),
    ),
    "jsonl": (".jsonl", _lines, JsonlSource, tuple),
    "gzip": (".jsonl.gz", lambda numbers: gzip.compress(_lines(numbers)), JsonlSource, tuple),
    "tokens": (
        ".bin",
        lambda numbers: b"".join(map(payload, numbers)),
        lambda paths, **options: TokenSource(paths, "uint8", 2000, **options),
        lambda tokens: bytes(tokens.tolist()),
    ),
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    impatient(monkeypatch)
    monkeypatch.setenv("DATAPIPES_CACHE_DIR", str(tmp_path / "cache"))
    for module in remote_spans, unpacked:
        monkeypatch.setattr(module, "BLOCK", BLOCK)
    monkeypatch.setattr(remote_spans, "_REQUEST_BYTES", BLOCK // 4)
    monkeypatch.setattr("datapipes._state.identity._SAMPLED_BYTES", 16)
    (tmp_path / "data").mkdir()
    with serving(tmp_path / "data") as server:
        server.chunks, server.keeps_connections = tmp_path / "cache" / "chunks", True
        yield server
    http_client._session().close()


def written(server, name, indexed=True):
    """The source on disk, and the one behind the server."""
    suffix, contents, source, _ = FORMATS[name]
    for file in range(FILES):
        (server.folder / f"{file}{suffix}").write_bytes(contents(range(file * EACH, (file + 1) * EACH)))
    server.size = sum(path.stat().st_size for path in server.folder.iterdir())
    local = source(server.folder)
    if indexed:
        local.build_index()
    return local, lambda: source(f"{server.url}/{{0..{FILES - 1}}}{suffix}")


def loader(source, name, chunks=None, service="in process"):
    pipe = source.shuffle(chunks=chunks).sharding_filter().map(FORMATS[name][3]).batch(8)
    return DataLoader2(pipe, reading_service=SERVICES[service](), seed=0)


def until(condition):
    while not condition():
        time.sleep(0.01)


def fetching():
    return [thread for thread in threading.enumerate() if thread.name == "datapipes-fetch"]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "name, chunks, service",
    [
        ("tar", None, "processes"),
        ("tar", 2, "in process"),
        ("tokens", None, "threads"),
        ("jsonl", 2, "processes"),
    ],
)
def test_an_epoch_is_that_on_disk_and_fetches_each_byte_about_once(
    server, monkeypatch, name, chunks, service, size
):
    monkeypatch.setenv("DATAPIPES_CACHE_SIZE", SIZES[size])
    local, remote = written(server, name)
    len(source := remote())
    server.sent = 0
    with loader(source, name, chunks, service) as batches:
        assert list(batches) == list(loader(local, name, chunks))
        assert server.sent <= 1.1 * server.size
        if size == "fits":
            list(batches)
            assert server.sent <= 1.15 * server.size
    assert size == "fits" or not os.listdir(server.chunks)


@pytest.mark.parametrize("name", ["tar", "tokens"])
def test_the_first_batch_after_a_resume_fetches_only_its_own_bytes(server, name):
    local, remote = written(server, name)
    first = loader(local, name, 2)
    batches = iter(first)
    for _ in range(20):
        next(batches)
    len(source := remote())
    server.sent, resumed = 0, loader(source, name, 2)
    resumed.load_state_dict(first.state_dict())
    assert next(iter(resumed)) == next(batches)
    assert server.sent <= 1.1 * server.size * 8 / (FILES * EACH)


@pytest.mark.parametrize("name, size", [("tar", "100MB"), ("tar", "1MB"), ("gzip", "100MB")])
def test_what_comes_next_is_fetched_while_the_loop_is_busy(server, monkeypatch, name, size):
    monkeypatch.setenv("DATAPIPES_CACHE_SIZE", size)
    _, remote = written(server, name)
    len(source := remote())
    server.sent = 0
    with loader(source, name, None if size == "1MB" else 1) as batches:
        steps = iter(batches)
        next(steps), next(steps)
        until(lambda: server.sent > 0.25 * server.size)


def test_read_ahead_stays_within_its_bound(server, monkeypatch):
    monkeypatch.setattr(read_ahead, "AHEAD", 1)
    _, remote = written(server, "tar")
    len(source := remote())
    server.sent, items = 0, iter(source)
    for _ in range(33):
        next(items)
    until(lambda: not fetching())
    # It has loaded 64 items. It reads one file at a time, so two are ahead.
    assert 1.9 * server.size / FILES < server.sent < 4 * server.size / FILES


def test_a_loop_that_is_left_leaves_no_thread_or_partial_file(server):
    local, remote = written(server, "tar")
    expected = list(loader(local, "tar", 2))
    with loader(remote(), "tar", 2) as batches:
        steps = iter(batches)
        assert [next(steps) for _ in range(3)] == expected[:3]
        batches.seek(20)
        assert next(steps) == expected[20]
    until(lambda: not fetching())
    assert not [name for name in os.listdir(server.chunks) if name.startswith(".")]


@pytest.mark.parametrize("size", SIZES)
def test_a_killed_worker_and_a_fork_in_mid_pass_change_nothing(server, monkeypatch, size):
    monkeypatch.setenv("DATAPIPES_CACHE_SIZE", SIZES[size])
    local, remote = written(server, "tokens")
    other, seen = iter(remote()), []
    for _ in range(40):  # so this process is fetching when the workers are forked
        next(other)
    before = set(psutil.Process().children())
    with loader(remote(), "tokens", service="processes") as batches:
        for batch in batches:
            seen.append(batch)
            if len(seen) == 3:
                max(set(psutil.Process().children()) - before, key=lambda each: each.pid).send_signal(
                    signal.SIGKILL
                )
    assert seen == list(loader(local, "tokens")) and len(list(other)) == FILES * EACH - 40


@pytest.mark.parametrize("size", SIZES)
def test_a_file_that_changes_on_the_server_is_an_error(server, monkeypatch, size):
    monkeypatch.setenv("DATAPIPES_CACHE_SIZE", SIZES[size])
    _, remote = written(server, "tokens")
    len(source := remote())
    (server.folder / "3.bin").write_bytes(bytes(2000 * EACH))
    seen = []
    with pytest.raises(ChangedDataError, match=r"3\.bin has changed"):
        seen.extend(source.map(FORMATS["tokens"][3]))
    assert seen == list(map(payload, range(len(seen))))


def chaos(seed):
    rng = random.Random(seed)
    return lambda: rng.choices([None, "drop", "stall", "throttle", "fail", "cut"], [60, 8, 1, 8, 8, 15])[0]


@pytest.mark.parametrize(
    "name, size, service",
    [("tar", "fits", "processes"), ("tokens", "small", "in process"), ("gzip", "fits", "threads")],
)
def test_a_server_that_drops_stalls_throttles_and_cuts_changes_nothing(
    server, monkeypatch, name, size, service
):
    monkeypatch.setenv("DATAPIPES_CACHE_SIZE", SIZES[size])
    for timeouts in "_TIMEOUTS", "_FIRST_TIMEOUTS":
        monkeypatch.setattr(f"datapipes._store.http_client.{timeouts}", (10, 0.5))
    local, remote = written(server, name, indexed=False)
    server.fault = chaos(0)
    with loader(remote(), name, 2, service) as batches:
        assert list(batches) == list(loader(local, name, 2))
    assert len(server.faults) >= 3


@pytest.mark.parametrize("service", SERVICES)
def test_streamed_files_are_fetched_side_by_side_and_once(server, service):
    for number in range(100):
        (server.folder / f"{number}.dat").write_bytes(payload(number))
    together = threading.Barrier(4)
    waits = iter(range(4))
    server.fault = lambda: next(waits, None) is not None and together.wait(30) and None
    urls = IterableWrapper([f"{server.url}/{number}.dat" for number in range(100)]).sharding_filter()
    pipe = urls.read_from_http().map(lambda pair: pair[1].read()).batch(1)
    with DataLoader2(pipe, reading_service=SERVICES[service]()) as batches:
        assert list(batches) == [[payload(number)] for number in range(100)]
        assert set(server.fetches.values()) == {1} and not together.broken
        (server.folder / "0.dat").write_bytes(b"new")
        assert next(iter(batches)) == [b"new"]
    assert not os.listdir(server.chunks)


@pytest.mark.parametrize("opener", ["read_from_http", "open_files_by_fsspec"])
def test_a_large_stream_comes_in_parts_of_one_version(server, monkeypatch, opener):
    monkeypatch.setattr(range_stream, "MOST_AHEAD", 1 << 20)
    (path := server.folder / "large").write_bytes(data := random.Random(0).randbytes(6 << 20))
    urls = IterableWrapper([server.url + "/large"])
    pipe = urls.read_from_http() if opener == "read_from_http" else urls.open_files_by_fsspec("rb")
    draw = chaos(1)
    server.fault = lambda: None if (fault := draw()) == "stall" else fault
    [(_, stream)] = pipe
    assert stream.read(5) + stream.read() == data and server.fetches["large"] > 8
    if opener != "read_from_http":
        assert stream.seek(-9, os.SEEK_END) and stream.read() == data[-9:]
    [(_, stream)] = pipe
    path.write_bytes(data[::-1])
    with pytest.raises(OSError, match="changed"):
        stream.read()


def test_a_blend_of_packed_remote_sources_is_that_on_disk(server, monkeypatch):
    monkeypatch.setenv("DATAPIPES_CACHE_SIZE", "200kB")  # for the blocks of some, and not of all
    written(server, "tokens")

    def rows(start):
        sources = {str(n): TokenSource(f"{start}/{n}.bin", "uint8", 700) for n in range(FILES)}
        packed = {name: source.shuffle().pack_indexed(1000) for name, source in sources.items()}
        pipe = blend(packed, dict.fromkeys(packed, 1), length=160).sharding_filter().batch(8).collate()
        return np.concatenate([batch["input_ids"] for batch in DataLoader2(pipe, seed=0)])

    assert np.array_equal(rows(server.url), rows(server.folder))


@pytest.mark.parametrize("sidecar", ["sizes.json", "_stats.json"])
def test_counts_beside_shards_spare_the_scan_and_are_checked(server, sidecar):
    local, remote = written(server, "tar", indexed=False)

    def write_counts(counts):
        if sidecar == "sizes.json":
            (server.folder / sidecar).write_text(
                json.dumps({f"{n}.tar": count for n, count in counts.items()})
            )
        for n, count in counts.items() if sidecar != "sizes.json" else ():
            (server.folder / f"{n}{sidecar}").write_text(json.dumps({"count": 99, "successes": count}))

    write_counts(dict.fromkeys(range(1, FILES), EACH))  # the first shard has none
    assert len(source := remote()) == FILES * EACH and server.sent < 1.2 * server.size / FILES
    assert list(loader(source, "tar", 2, "processes")) == list(loader(local, "tar", 2))
    write_counts({2: EACH + 1})
    with pytest.raises(ChangedDataError, match=rf"2\.tar has {EACH} samples.* says {EACH + 1}"):
        list(TarSource(server.url + "/2.tar"))


def test_a_long_scan_names_the_command_that_avoids_it(server, monkeypatch):
    monkeypatch.setattr("datapipes._sources.indexed.indexing._WARNED_FROM", 1000)
    local, remote = written(server, "tar", indexed=False)
    with pytest.warns(UserWarning, match=r"up to 1 MB.*dataloader2 index"):
        len(source := remote())
    assert list(loader(source, "tar")) == list(loader(local, "tar")) and server.sent < 1.1 * server.size


def test_ranks_on_one_machine_share_the_scan(server, monkeypatch):
    written(server, "tar", indexed=False)
    fork, real = multiprocessing.get_context("fork"), TarSource._scan
    scans, first_is_at_it, both, seen = fork.Value("i", 0), fork.Event(), fork.Barrier(2), []

    def scan(source, file, report):
        with scans.get_lock():
            scans.value += 1
        if not seen:
            seen.append(file)
            first_is_at_it.set()
            both.wait(30)
        return real(source, file, report)

    monkeypatch.setattr(TarSource, "_scan", scan)
    monkeypatch.setattr(
        "datapipes._sources.indexed.indexing.on_threads", lambda function, files, *_: map(function, files)
    )
    source = TarSource(f"{server.url}/{{0..{FILES - 1}}}.tar")
    (other := fork.Process(target=len, args=(source,))).start()
    assert first_is_at_it.wait(30) and len(source) == FILES * EACH
    other.join()
    assert other.exitcode == 0 and scans.value == FILES


def _keys_of_a_rank(rank, url):
    source = TarSource(url).shuffle(chunks=3).sharding_filter()
    pipe = source.map(lambda sample: os.path.basename(sample["__key__"])).batch(8)
    return [key for batch in DataLoader2(pipe, reading_service=DistributedReadingService()) for key in batch]


def test_the_ranks_of_a_machine_together_fetch_each_byte_about_once(server):
    for file in range(FILES):
        members = [(f"{file * EACH + n}.a", bytes(20_000)) for n in range(EACH)]
        (server.folder / f"{file}.tar").write_bytes(tar_bytes(members))
    size = sum(path.stat().st_size for path in server.folder.iterdir())
    TarSource(server.folder).build_index()
    keys = run_ranks(_keys_of_a_rank, 2, f"{server.url}/{{0..{FILES - 1}}}.tar")
    assert sorted(map(int, keys[0] + keys[1])) == list(range(FILES * EACH))
    assert server.sent <= 1.1 * size


def test_a_state_is_refused_if_a_remote_file_has_other_contents_of_the_same_size(server):
    _, remote = written(server, "tokens")
    next(iter(first := loader(remote(), "tokens")))
    (server.folder / "3.bin").write_bytes(bytes(2000 * EACH))
    with pytest.raises(ValueError, match=r"3\.bin' has other contents"):
        (resumed := loader(remote(), "tokens")).load_state_dict(first.state_dict())
        next(iter(resumed))


def test_a_global_shuffle_reads_little_more_from_a_cold_disk_than_it_delivers(tmp_path):
    def bytes_read(batch):
        with open(tmp_path / "a.bin", "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        pipe = TokenSource(tmp_path / "a.bin", "uint16", 2048).shuffle().batch(batch).collate()
        batches = iter(DataLoader2(pipe, seed=0))
        next(batches)
        before = psutil.Process().io_counters().read_bytes
        delivered = sum(2 * next(batches).numel() for _ in range(256 // batch))
        return (psutil.Process().io_counters().read_bytes - before) / delivered

    if not hasattr(os, "posix_fadvise"):
        pytest.skip("This system cannot drop a file from memory.")
    with open(tmp_path / "a.bin", "wb") as file:
        file.write(b"ab" * (16 << 20))
        os.fsync(file.fileno())
    if not (ratios := [bytes_read(4), bytes_read(32)])[0]:
        pytest.skip("This file system does not count what it reads.")
    assert max(ratios) <= 3
