"""Passwords, signatures and tokens reach the server and nothing else."""

import base64
import hashlib
import logging
import os
import pickle
import traceback
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest
import requests
from file_server import Answer, file_server
from fsspec.implementations.memory import MemoryFileSystem
from storage_files import tar_bytes

from dataloader2 import DataLoader2
from datapipes._errors.masking import mask, masked, revealed
from datapipes.iter import FSSpecFileLister, IterableWrapper, TokenSource
from reading_service import InProcessReadingService, MultiProcessingReadingService, ThreadedReadingService

SECRET = "hunter2Z"
SHARD = tar_bytes({"a.txt": b"one", "b.txt": b"two"})
SERVICES = {
    "in process": InProcessReadingService,
    "threads": lambda: ThreadedReadingService(num_workers=2),
    "processes": lambda: MultiProcessingReadingService(num_workers=2, multiprocessing_context="fork"),
}
OPENERS = {
    "http": lambda urls, **options: urls.read_from_http(retries=1, **options),
    "fsspec": lambda urls, **options: urls.open_files_by_fsspec("rb", retries=1, **options),
}
services = pytest.mark.parametrize("service", SERVICES.values(), ids=SERVICES)
openers = pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)


@pytest.fixture
def server(monkeypatch):
    login = "Basic " + base64.b64encode(f"ann:{SECRET}".encode()).decode()

    def answer(request):
        if request.get("Authorization") != login or not request["target"].endswith(f"Signature={SECRET}"):
            return Answer(status=401)
        return Answer(SHARD, {"ETag": '"1"'}) if ".tar?" in request["target"] else Answer(status=404)

    with file_server(monkeypatch) as server:
        server.answer = answer
        server.urls = [
            f"http://ann:{SECRET}@{server.host}/{n}.tar?v=1&X-Amz-Signature={SECRET}" for n in (0, 1)
        ]
        yield server


def told(error):
    """All that an error and the errors behind it can be made to print."""
    if error is None:
        return ""
    url = getattr(getattr(error, "response", None), "url", "")
    own = [*traceback.format_exception(error), repr(error), repr(error.args), url]
    return " ".join([*own, told(error.__cause__), told(error.__context__)])


@pytest.mark.parametrize(
    "url",
    [
        "https://ann:{}@host/a",
        "https://{}@host/a",
        "https://{}:x-oauth-basic@host:8080/a",
        "https://ann@example.com:a@{}@host/a",
        "https://ann:12{}@[::1]:80/a",
        "ftp://ann:a/b #{}@host/a",
        "s3://AKIA:a/{}@bucket/a",
        "zip://a.txt::sftp://ann:{0}@host/b.zip::hdfs://ann:2{0}@host/c",
        "https://host/a?X-Amz-Credential={0}%2Fs3&X-Amz-Security-Token={0}&X-Amz-Signature={0}",
        "https://host/a?sv=2020&sig=a/{}%3D&sp=r",
        "https://host/a?access_token=a.b'{}.c#top",
        "https://host/a?apiKey={0}&password={0}",
        "https://host/a;jsessionid={}",
        "https://host/a?any_name={}",
        "https://host/a?{}",
    ],
)
def test_a_secret_is_masked_and_can_be_revealed(url):
    name = masked(url := url.format(SECRET))
    assert SECRET not in name and name.endswith("/a") == url.endswith("/a")
    assert revealed(name) == url and revealed(name + "/member") == url + "/member"
    assert mask(name + "/member") == name + "/member"
    assert mask(f"Cannot read {url}. Fetch it again.") == f"Cannot read {name}. Fetch it again."
    assert SECRET.encode() not in pickle.dumps(name)


@pytest.mark.parametrize(
    "url",
    [
        "https://host:8080/a@2x.png",
        "http://[::1]:80/a@b",
        "sftp://ann@host/a",
        "abfs://container@account.dfs.core.windows.net/key=1/a",
        "hf://datasets/ann/set@main/a",
        "github://org:repo@main/a",
        "s3://arn:aws:s3:us-east-1:123456789012:accesspoint/name/a@b",
        "zip://a::file:///data/b@c.zip",
        "data/a?key=1",
        "s3://bucket/part-?.tar",
    ],
)
def test_other_names_stay_as_they_are(url):
    assert masked(url) is url


def test_files_that_differ_only_in_a_token_keep_different_names():
    assert masked("https://host/get?token=a") != masked("https://host/get?token=b")


@services
@openers
def test_samples_states_and_logs_have_no_secret(server, caplog, service, opener):
    caplog.set_level(logging.DEBUG)
    files = opener(IterableWrapper(server.urls).sharding_filter())
    members, names = files.load_from_tar().read_from_stream().fork(2)
    with DataLoader2(members.webdataset().zip(names), reading_service=service()) as loader:
        seen = [(item, loader.state_dict()) for item in loader]
        seen += [loader.explain(), loader.stats()]
    assert seen[0][0][0] == {
        "__key__": f"http://***@{server.host}/0.tar?***{masked(server.urls[0])[-12:]}/a",
        ".txt": b"one",
    }
    assert len(seen) == 6 and SECRET not in repr([seen, list(files)]) + caplog.text
    assert SECRET.encode() not in pickle.dumps(seen[:4])


@services
@openers
@pytest.mark.parametrize("fault", ["forbidden", "no answer", "cut", "redirected", "damaged"])
def test_errors_and_skips_have_no_secret(server, caplog, service, opener, fault):
    answers = {
        "forbidden": Answer(status=403),
        "no answer": Answer(cut_head=0),
        "cut": Answer(SHARD, cut=5),
        "redirected": Answer(headers={"Location": f"/elsewhere?token=2{SECRET}"}, status=302),
        "damaged": Answer(b"no tar" * 200),
    }
    server.answer = lambda request: answers["forbidden" if "elsewhere" in request["target"] else fault]
    urls = IterableWrapper(server.urls[:1]).sharding_filter()
    loader = DataLoader2(opener(urls).load_from_tar(), reading_service=service())
    with loader, pytest.raises(Exception, match=r"/0\.tar") as caught:
        list(loader)
    assert SECRET not in told(caught.value)
    with suppress(Exception):  # as a pass does in which nothing succeeds
        list(opener(urls, on_error="skip").load_from_tar(on_error="skip"))
    assert "Skipped" in caplog.text and SECRET not in caplog.text


@openers
def test_a_stream_that_fails_in_the_users_loop_shows_no_secret(server, opener):
    server.play(Answer(bytes(5 << 20), {"ETag": '"1"'}, cut=300_000))
    [(_, stream)] = opener(IterableWrapper(server.urls[:1]))
    server.play(Answer(status=403))
    with pytest.raises(Exception, match="403") as caught:
        stream.read()
    assert SECRET not in told(caught.value)


def test_an_error_of_the_users_function_keeps_its_type(server):
    server.play(Answer(status=404))
    pipe = IterableWrapper(server.urls).map(lambda url: requests.get(url, timeout=9).raise_for_status())
    with pytest.raises(requests.HTTPError) as caught:
        list(pipe)
    assert type(caught.value) is requests.HTTPError and caught.value.response.status_code == 404
    assert SECRET not in told(caught.value)


@openers
def test_hashes_are_found_under_the_real_url(server, opener):
    hashes = {url: hashlib.sha256(SHARD).hexdigest() for url in server.urls}
    hashes |= {
        f"{url}/{n}.txt": hashlib.sha256(data).hexdigest()
        for url in hashes
        for n, data in [("a", b"one"), ("b", b"two")]
    }
    assert (
        len(list(opener(IterableWrapper(server.urls)).check_hash(hashes).load_from_tar().check_hash(hashes)))
        == 4
    )


@services
def test_filepath_fn_sees_the_real_url_in_any_process(server, tmp_path, service):
    members = IterableWrapper(server.urls[:1]).sharding_filter().read_from_http().load_from_tar()
    with DataLoader2(members, reading_service=service()) as loader:
        arrived = IterableWrapper(list(loader))
    saved = arrived.save_to_disk("wb", lambda name: name.replace(server.urls[0], str(tmp_path)))
    assert [Path(path).read_bytes() for path in saved] == [b"one", b"two"]


def test_a_cache_that_is_named_after_real_urls_stays_in_use(server, tmp_path):
    def place(url):
        return str(tmp_path / os.path.basename(url))

    Path(place(server.urls[0])).write_bytes(SHARD)
    pipe = (
        IterableWrapper(server.urls).on_disk_cache(place).read_from_http().end_caching(same_filepath_fn=True)
    )
    assert next(iter(pipe)) == place(server.urls[0])
    with pytest.raises(ValueError, match="Leave out the query") as caught:
        list(pipe)
    assert not server.seen and SECRET not in str(caught.value)


class Locked(MemoryFileSystem):
    """Takes its password from the URL and leaves the host out of its paths, as SFTP does."""

    protocol = "locked"

    def __init__(self, password):
        super().__init__()
        if password != SECRET:
            raise PermissionError("Wrong password.")

    @classmethod
    def _strip_protocol(cls, path):
        return fsspec.utils.infer_storage_options(path)["path"]

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"password": fsspec.utils.infer_storage_options(url)["password"]}


@pytest.fixture
def folder(tmp_path):
    fsspec.register_implementation("locked", Locked, clobber=True)
    root = f"locked://ann:{SECRET}@host/{tmp_path.name}"
    saved = list(IterableWrapper([(f"{root}/{n}.txt", str(n)) for n in range(4)]).save_by_fsspec())
    assert saved == [f"{root}/{n}.txt" for n in range(4)]
    return root


@services
def test_a_listed_url_opens_and_its_stream_is_masked(folder, service):
    listed = FSSpecFileLister(folder)
    broadcast = IterableWrapper(pickle.loads(pickle.dumps(list(listed))))
    for urls in (listed.sharding_round_robin_dispatch(), broadcast.sharding_filter()):
        changed = urls.map(lambda url: os.path.join(os.path.dirname(url), url[-5:]).replace("0.txt", "1.txt"))
        with DataLoader2(changed.open_files_by_fsspec().readlines(), reading_service=service()) as loader:
            lines = list(loader)
        assert sorted(line for _, line in lines) == list("1123") and SECRET not in repr(lines)


def test_an_indexed_source_shows_no_secret(server, folder, caplog):
    caplog.set_level(logging.DEBUG)
    for paths, count in [(server.urls, 2 * len(SHARD)), (list(FSSpecFileLister(folder)), 4)]:
        with DataLoader2(TokenSource(paths, "uint8", length=1).batch(count)) as loader:
            assert [len(batch) for batch in loader] == [count]
            assert SECRET not in repr([loader.state_dict(), loader.explain()]) + caplog.text
    for answer in (Answer(status=403), Answer(cut_head=0)):
        server.play(answer)
        with pytest.raises(OSError) as caught:
            len(TokenSource(server.urls, "uint8", length=1))
        assert SECRET not in told(caught.value)


def test_a_listed_url_may_be_changed_in_any_way_and_a_masked_name_is_refused(folder):
    opened = FSSpecFileLister(folder).map(lambda url: f"{url[:-5]}3.txt").open_files_by_fsspec()
    assert [stream.read() for _, stream in opened] == ["3"] * 4
    with pytest.raises(ValueError, match="Pass the real URL"):
        list(opened.map(lambda pair: f"{pair[0]}.json").open_files_by_fsspec())


def test_refusals_have_no_secret(folder):
    with pytest.raises(FileNotFoundError, match=r"locked://\*\*\*@host"):
        list(FSSpecFileLister(folder, "*.csv"))
    urls = IterableWrapper([f"https://ann:{SECRET * 40}@127.0.0.1/{{2..1}}"])
    pairs = urls.map(lambda url: (url, ""))
    for pipe in (
        urls.open_files(),
        urls.shard_expand(),
        urls.readlines(),
        pairs.save_to_disk(),
        urls.list_files(),
    ):
        with pytest.raises((OSError, TypeError, ValueError)) as caught:
            list(pipe)
        assert SECRET not in told(caught.value)
