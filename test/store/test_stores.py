"""Outages, redirects and privacy, and sources on local servers for S3 and the Hugging Face Hub."""

import errno
import fcntl
import gzip
import hashlib
import json
import logging
import os
import shutil
import socket
import subprocess
import time
import zipfile
from contextlib import suppress

import fsspec
import numpy as np
import pytest
import requests
from file_server import Answer, file_server
from storage_files import contents

from datapipes._errors.errors import ChangedDataError
from datapipes._store import object_stores, outages
from datapipes._store.fsspec_store import FileSystem
from datapipes.iter import IterableWrapper, JsonlSource, TokenSource

LINES = Answer(b"1\n2\n", {"ETag": '"1"'})


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DATAPIPES_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """A client that falls back on its public address fails before it connects."""

    def look_up(host, *arguments, real=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(f"A client has tried to reach {host}.")
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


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


def test_a_damaged_local_archive_is_no_outage(tmp_path, clock):
    with zipfile.ZipFile(tmp_path / "good.zip", "w") as archive:
        archive.writestr("a", "text")
    (tmp_path / "bad.zip").write_bytes(b"no archive")
    urls = IterableWrapper([f"zip://a::file://{tmp_path}/{name}.zip" for name in ("good", "bad")])
    assert [text for _, text in contents(urls.open_files_by_fsspec(on_error="skip"))] == ["text"]
    assert clock[0] == 0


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


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    """A real server, which unlike moto checks signatures."""
    if (program := shutil.which("minio")) is None:
        pytest.skip("There is no `minio` on the PATH. conda-forge has it as minio-server.")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = {"key": "dummy", "secret": "dummy-secret", "endpoint_url": f"http://{address}"}
    folder = tmp_path_factory.mktemp("minio")
    settings = {"MINIO_ROOT_USER": "dummy", "MINIO_ROOT_PASSWORD": "dummy-secret", "HOME": str(folder)}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = [program, "server", "--quiet", "--address", address, folder / "data"]
    with subprocess.Popen(command, env={"PATH": os.defpath, **settings}) as process:
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("no_proxy", "127.0.0.1")
                while process.poll() is None:
                    with suppress(OSError):
                        if requests.get(f"http://{address}/minio/health/cluster", timeout=5).ok:
                            break
                    time.sleep(0.05)
                fsspec.filesystem("s3", **options).mkdir("store")
                yield options
        finally:
            process.kill()


@pytest.fixture(params=["s3", "minio"], ids=["moto", "minio"])
def any_s3(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("more", [{}, {"requester_pays": True}], ids=["signed", "by s3fs"])
def test_a_source_on_s3(any_s3, more, monkeypatch):
    s3 = any_s3
    by_s3fs = FileSystem.pieces
    if not more:
        monkeypatch.setattr(FileSystem, "pieces", lambda *_: pytest.fail("Our own request was refused."))
    files, folder = fsspec.filesystem("s3", **s3), f"store/{len(more)} z"
    if s3["secret"] == "dummy":  # some tools mark a folder so, and MinIO then hides what is in it
        files.pipe_file(folder, b"")
    for number in range(3):
        files.pipe_file(f"{folder}/pärt+{number} %20.jsonl", b"%d\n" % number * 2)
    options = {"storage_options": s3 | more}
    JsonlSource(f"s3://{folder}", **options).build_index()
    assert len(files.ls(f"{folder}/.datapipes", refresh=True)) == 3
    for path in folder, f"{folder}/", f"{folder}/*.jsonl":
        assert list(JsonlSource(f"s3://{path}", **options)) == [0, 0, 1, 1, 2, 2]
    for absent in f"s3://{folder}/absent.jsonl", "s3://no-bucket/data":
        with pytest.raises(FileNotFoundError, match=absent):
            len(JsonlSource(absent, **options))

    files.pipe_file(key := f"store/{len(more)}.bin", bytes(8))
    source = TokenSource(f"s3://{key}", "uint8", 4, **options)
    assert len(source) == 2
    files.pipe_file(key, b"changed!")
    monkeypatch.setattr(FileSystem, "pieces", by_s3fs)
    with pytest.raises(ChangedDataError, match=f"s3://{key} has changed"):
        list(source)


def test_a_large_object_is_streamed_in_parts(any_s3):
    s3 = any_s3
    data = np.random.default_rng(0).bytes(5 << 20)
    fsspec.filesystem("s3", **s3).pipe({"store/large": data, "store/small": b"x", "store/empty": b""})
    urls = IterableWrapper([f"s3://store/{name}" for name in ("large", "small", "empty")])
    assert [found for _, found in contents(urls.load_files_by_s3(storage_options=s3))] == [data, b"x", b""]


def test_a_wrong_key_is_refused_and_not_shown_and_a_public_bucket_needs_none(minio, monkeypatch):
    files = fsspec.filesystem("s3", **minio)
    files.mkdir("public")
    files.pipe({"public/a.jsonl": b"1\n", "store/private.jsonl": b"2\n"})
    allowed = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    policy = {"Version": "2012-10-17", "Statement": [allowed | {"Resource": "arn:aws:s3:::public/*"}]}
    files.call_s3("put_bucket_policy", Bucket="public", Policy=json.dumps(policy))
    urls = IterableWrapper(["s3://store/private.jsonl"])
    with pytest.raises(PermissionError) as caught:
        list(urls.load_files_by_s3(storage_options=minio | {"secret": "hunter2"}))
    assert "hunter2" not in str(caught.value) and "Signature=" not in str(caught.value)
    monkeypatch.setattr(FileSystem, "pieces", lambda *_: pytest.fail("The plain address was refused."))
    options = {"anon": True, "endpoint_url": minio["endpoint_url"]}
    assert list(JsonlSource("s3://public/a.jsonl", storage_options=options)) == [1]


def test_a_file_on_the_hub_is_read_from_its_network_without_the_token_or_the_api(server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    versions = [bytes(range(8))]

    def hub(request):
        path, digest = request["target"].partition("?")[0], hashlib.sha256(versions[-1]).hexdigest()
        if not path.startswith("/api/"):
            headers = {"Location": f"{network.url}?Signature=1", "X-Linked-Etag": f'"{digest}"'}
            return Answer(headers=headers, status=302)
        file = {"type": "file", "path": "a.bin", "size": 8, "oid": digest[:40]}
        file["lfs"] = {"oid": digest, "size": 8, "pointerSize": 130}
        return Answer(json.dumps([file] if "/tree/" in path else {"id": "org/set"}).encode())

    def source():
        options = {"endpoint": f"http://{server.host}", "token": "dummy"}
        return TokenSource("hf://datasets/org/set", "uint8", 4, storage_options=options)

    monkeypatch.setattr(object_stores, "_period", lambda: len(versions))  # addresses expire with a version
    with file_server(monkeypatch) as network:
        server.answer, network.answer = hub, lambda request: Answer(versions[-1], {"ETag": '"other"'})
        listed, unread = source(), source()
        assert len(listed) == len(unread._found().files) * 2
        server.seen.clear()
        assert [window.tolist() for window in listed] == [[0, 1, 2, 3], [4, 5, 6, 7]] and not server.seen
        assert not any("Authorization" in request for request in network.seen)
        versions.append(bytes(8))
        with pytest.raises(ChangedDataError, match=r"a\.bin has changed"):
            len(unread)
