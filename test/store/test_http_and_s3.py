"""HTTP and fsspec, against servers that these tests start on loopback."""

import pickle
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import requests
from file_server import impatient
from storage_files import FILES, contents, story, zip_bytes

from datapipes.iter import FSSpecFileLister, IterableWrapper
from datapipes.testing import assert_resumes

BODY = random.Random(0).randbytes(600_000)


class Handler(BaseHTTPRequestHandler):
    """Each request takes the next fault of the server's script; the last one repeats."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        script = self.server.script
        fault = script.pop(0) if len(script) > 1 else script[0]
        self.server.seen.append(dict(self.headers))
        self.close_connection = True
        if fault.get("silent"):
            self.server.over.wait()
            return
        body = fault.get("body", BODY)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if fault.get("ranges", True) else 0
        self.send_response(fault.get("status", 206 if start else 200))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        if etag := fault.get("etag", '"1"'):
            self.send_header("ETag", etag)
        sent = body[start:][: fault.get("cut")]
        if fault.get("chunked"):
            self.send_header("Transfer-Encoding", "chunked")
            sent = b"%x\r\n%s\r\n%s" % (len(sent), sent, b"" if "cut" in fault else b"0\r\n\r\n")
        else:
            self.send_header("Content-Length", str(len(body) - start))
        self.end_headers()
        self.wfile.write(sent)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def direct_and_quick(monkeypatch):
    impatient(monkeypatch)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 256)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.seen, server.over = [{}], [], threading.Event()
        server.handle_error = lambda *_: None  # clients hang up on purpose
        server.url = f"http://127.0.0.1:{server.server_port}/file"
        server.pipe = IterableWrapper([server.url])
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.over.set()
        server.shutdown()


@pytest.mark.parametrize(
    "script",
    [
        [{"status": 503}, {"status": 429}, {}],
        [{"cut": 100_000}],  # more breaks than retries, but each time with progress
        [{"cut": 300_000, "ranges": False}, {"cut": 10, "ranges": False}, {"ranges": False}],
        [{"cut": 300_000, "chunked": True}, {"chunked": True}],
        [{"cut": 300_000}, {"status": 500}, {}],
        [{"silent": True}, {}],
    ],
)
def test_a_download_survives(server, script):
    server.script = list(script)
    assert contents(server.pipe.read_from_http(timeout=0.5)) == [(server.url, BODY)]
    assert len(server.seen) >= max(2, len(script))


def test_it_continues_with_the_users_headers(server):
    server.script = [{"cut": 300_000}, {}]
    assert contents(server.pipe.read_from_remote(headers={"X-Token": "t"})) == [(server.url, BODY)]
    assert [(seen["X-Token"], seen.get("Range")) for seen in server.seen] == [
        ("t", None),
        ("t", "bytes=300000-"),
    ]


@pytest.mark.parametrize(
    "script, words",
    [
        ([{"cut": 1000}, {"cut": 0}], "cut short at byte 1,000"),
        ([{"cut": 1000}, {"etag": '"2"'}], "changed"),
        ([{"cut": 1000}, {"body": BODY + b"!"}], "changed"),
        ([{"cut": 300_000, "chunked": True, "etag": "", "ranges": False}], "cut short at byte 300,000"),
        ([{"status": 503}], "503"),
    ],
)
def test_a_lost_download_names_the_url(server, script, words):
    server.script = list(script)
    with pytest.raises(OSError) as caught:
        contents(server.pipe.read_from_http(retries=1))
    assert words in story(caught) and server.url in story(caught)


def test_a_missing_file_is_not_retried_and_can_be_skipped(server):
    server.script = [{"status": 404}]
    with pytest.raises(requests.HTTPError, match="404"):
        list(server.pipe.read_from_http())
    assert len(server.seen) == 1
    server.script = [{"status": 404}, {}]
    twice = IterableWrapper([server.url] * 2).map(str)
    assert contents(twice.read_from_http(skip_on_error=True)) == [(server.url, BODY)]


def test_waiting_downloads_give_up_their_connections(server):
    found = list(IterableWrapper([server.url] * 20).map(str).read_from_http())
    assert sum(stream.raw._response is not None for _, stream in found) == 16
    assert pickle.loads(pickle.dumps(found[0][1])).read() == BODY
    assert contents(found) == [(server.url, BODY)] * 20


@pytest.mark.parametrize("body", [b"small", BODY], ids=["small", "large"])
def test_waiting_downloads_that_cannot_be_continued_stay_readable(server, body):
    server.script = [{"body": body, "chunked": True, "etag": ""}]
    found = list(IterableWrapper([server.url] * 20).read_from_http())
    assert contents(found) == [(server.url, body)] * 20


def test_download_unpack_and_cache(server, tmp_path):
    server.script = [{"body": zip_bytes(FILES), "cut": 100}]

    def make():
        members = server.pipe.on_disk_cache(lambda url: tmp_path / "all").read_from_http().load_from_zip()
        return members.end_caching(filepath_fn=lambda path: path.replace(server.url, str(tmp_path)))

    assert [Path(path).read_bytes() for path in make()] == list(FILES.values())
    server.seen.clear()
    assert len(assert_resumes(make)) == 3
    assert not server.seen


def test_refusals_come_before_any_request(monkeypatch):
    monkeypatch.setattr(requests.Session, "send", lambda *_, **__: pytest.fail("A request was made."))
    with pytest.raises(ValueError, match="gdown"):
        list(IterableWrapper(["https://drive.google.com/uc?id=1"]).read_from_remote())
    with pytest.raises(TypeError, match="header="):
        IterableWrapper([]).read_from_http(header={})


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_fsspec_on_local_files(tmp_path, scheme):
    urls = [f"{scheme}{tmp_path}/{name}" for name in ("a.txt", "b.TXT", "c.bin")]
    assert list(IterableWrapper([(url, "é") for url in urls[::-1]]).save_by_fsspec()) == urls[::-1]
    listed = FSSpecFileLister(f"{scheme}{tmp_path}", "*.txt")
    assert assert_resumes(lambda: listed) == urls[:2]
    assert contents(listed.open_files_by_fsspec()) == [(url, "é") for url in urls[:2]]
    assert list(FSSpecFileLister(urls[0])) == urls[:1]
    with pytest.raises(FileNotFoundError, match=r"\*\.csv"):
        list(FSSpecFileLister(tmp_path, "*.csv"))


def test_fsspec_inside_an_archive(tmp_path):
    (tmp_path / "a.zip").write_bytes(zip_bytes(FILES))
    listed = FSSpecFileLister(f"zip://dir::file://{tmp_path}/a.zip")
    assert [data for _, data in contents(listed.open_files_by_fsspec("rb"))] == [FILES["dir/b.bin"]]


@pytest.mark.parametrize("method", ["ls", "_open"])
def test_fsspec_retries(method, monkeypatch, tmp_path):
    from fsspec.implementations.local import LocalFileSystem

    real, calls = getattr(LocalFileSystem, method), []

    def flaky(*arguments, **options):
        calls.append(1)
        if len(calls) % 2:
            raise ConnectionError("flaky")
        return real(*arguments, **options)

    monkeypatch.setattr(LocalFileSystem, method, flaky)
    list(IterableWrapper([(tmp_path / "a", iter([b"x", b"y"]))], False).save_by_fsspec("wb", retries=1))
    found = FSSpecFileLister(tmp_path, retries=1).open_files_by_fsspec("rb", retries=1)
    assert contents(found) == [(f"{tmp_path}/a", b"xy")]
