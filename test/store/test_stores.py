"""Outages, redirects, connections and privacy, and sources on a local stand-in for S3."""

import errno
import fcntl
import gzip
import logging
import socket

import fsspec
import numpy as np
import pytest
from file_server import Answer, file_server
from storage_files import contents

from datapipes._errors.errors import ChangedDataError
from datapipes._store import outages
from datapipes.iter import IterableWrapper, JsonlSource, TokenSource

LINES = Answer(b"1\n2\n", {"ETag": '"1"'})


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DATAPIPES_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return tmp_path / "cache"


@pytest.fixture
def server(monkeypatch):
    with file_server(monkeypatch) as server:
        yield server


@pytest.fixture
def clock(server, monkeypatch):
    """Time passes only in the pauses between tries."""
    now = [0.0]
    monkeypatch.setattr("datapipes._errors.retry.FIRST_PAUSE", 0.25)
    monkeypatch.setattr(outages, "PATIENCE", 60)
    fake = type("Time", (), {"monotonic": lambda: now[0], "sleep": lambda s: now.append(now.pop() + s)})
    monkeypatch.setattr(outages, "time", fake)
    return now


@pytest.mark.parametrize("seconds", [50, 70])
def test_an_outage_is_outlasted_for_a_minute_and_never_skipped(server, clock, caplog, seconds):
    server.answer = lambda request: (
        Answer(status=503) if len(server.seen) > 1 and clock[0] < seconds else LINES
    )
    pipe = IterableWrapper([server.url] * 2).map(str).read_from_http(on_error="skip")
    with caplog.at_level(logging.WARNING):
        if seconds < 60:
            assert len(list(pipe)) == 2
        else:
            with pytest.raises(OSError, match="503"):
                list(pipe)
            assert 60 < clock[0] < 65
    assert caplog.text.count("Trying for up to 60 s") == 1


def test_a_source_obeys_retry_after(server, clock):
    server.play(Answer(headers={"Retry-After": "20"}, status=429), Answer(bytes(8), {"ETag": '"1"'}))
    assert len(TokenSource(server.url + ".npy", "uint8", 4)) == 2 and 20 < clock[0] < 21


def test_a_host_that_never_answered_and_a_refusal_fail_within_seconds(server, clock):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match="refused"):
            len(JsonlSource(f"http://127.0.0.1:{closed.getsockname()[1]}/a.jsonl"))
    server.play(Answer(status=400))
    with pytest.raises(OSError, match="400"):
        len(JsonlSource(server.url))
    assert clock[0] < 3 and len(server.seen) == 1


SECRETS = {"headers": {"X-Api-Key": "dummy"}, "cookies": {"id": "dummy"}}
READERS = {
    "http": lambda url: contents(IterableWrapper([url]).read_from_http(auth=("ann", "dummy"), **SECRETS)),
    "fsspec": lambda url: contents(IterableWrapper([url]).open_files_by_fsspec("rb", **SECRETS)),
    "fsspec's client": lambda url: contents(
        IterableWrapper([url]).open_files_by_fsspec("rb", client_kwargs={"headers": SECRETS["headers"]})
    ),
    "source": lambda url: list(JsonlSource(url, storage_options=SECRETS)),
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_what_users_send_stays_with_its_origin(server, monkeypatch, read):
    with file_server(monkeypatch) as other:
        other.play(LINES)
        server.answer = lambda request: Answer(
            headers={"Location": other.url if request["target"] == "/moved" else "/moved"}, status=302
        )
        assert read(server.url)
        assert all(request["X-Api-Key"] == "dummy" for request in server.seen)
        assert other.seen and not any(
            {"X-Api-Key", "Cookie", "Authorization"} & set(seen) for seen in other.seen
        )


def test_options_that_choose_another_file_have_their_own_entries(server):
    server.answer = lambda request: Answer(request["target"][-1].encode() * 4, {"ETag": '"1"'})
    sources = [
        TokenSource(server.url + ".npy", "uint8", 4, storage_options={"params": {"n": n}}) for n in "ab"
    ]
    assert [bytes(next(iter(source)).tolist()) for source in sources] == [b"aaaa", b"bbbb"]


def test_the_cache_is_private_in_a_shared_folder_and_needs_no_locks(tmp_path, cache, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    (cache / "chunks").mkdir(0o755, parents=True)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"1\n"))
    assert list(JsonlSource(tmp_path / "a.jsonl.gz")) == [1]
    assert list((cache / "chunks").iterdir()) and not any(
        path.stat().st_mode & 0o77 for path in cache.rglob("*")
    )


@pytest.mark.parametrize("more", [{}, {"requester_pays": True}], ids=["signed", "by s3fs"])
def test_a_source_on_s3(s3, more, request):
    files, folder = fsspec.filesystem("s3", **s3), f"store/{len(more)} z"
    files.pipe_file(folder, b"")  # some tools mark a folder so
    for number in range(3):
        files.pipe_file(f"{folder}/part {number}.jsonl", b"%d\n" % number * 2)
    options = {"storage_options": s3 | more}
    JsonlSource(f"s3://{folder}", **options).build_index()
    assert len(files.ls(f"{folder}/.datapipes", refresh=True)) == 3
    for path in folder, f"{folder}/", f"{folder}/*.jsonl":
        assert list(JsonlSource(f"s3://{path}", **options)) == [0, 0, 1, 1, 2, 2]
    with pytest.raises(FileNotFoundError):
        len(JsonlSource(f"s3://{folder}/absent.jsonl", **options))

    files.pipe_file(key := f"store/{len(more)}.bin", bytes(8))
    source = TokenSource(f"s3://{key}", "uint8", 4, **options)
    assert len(source) == 2
    files.pipe_file(key, b"changed!")
    with pytest.raises(ChangedDataError, match=f"s3://{key} has changed"):
        list(source)


def test_a_large_object_is_streamed_in_parts(s3):
    data = np.random.default_rng(0).bytes(5 << 20)
    fsspec.filesystem("s3", **s3).pipe({"store/large": data, "store/small": b"x", "store/empty": b""})
    urls = IterableWrapper([f"s3://store/{name}" for name in ("large", "small", "empty")])
    assert [found for _, found in contents(urls.load_files_by_s3(storage_options=s3))] == [data, b"x", b""]
