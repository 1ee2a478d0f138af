"""Saving through fsspec, and the names that S3 allows, against a local stand-in for S3."""

import bz2
import gzip
import os
import random

import fsspec
import pytest
from s3fs import S3FileSystem
from storage_files import FILES, contents, tar_bytes

from datapipes.iter import FSSpecFileLister, IterableWrapper

PART = 5 * 2**20  # the least that S3 takes


def test_s3(s3):
    urls = [f"s3://bucket/{key}" for key in ("other.tar", "train-0.tar", "train/deep/1.TAR", "train/notes")]
    list(IterableWrapper([(url, tar_bytes(FILES)) for url in urls]).save_by_fsspec("wb", **s3))
    options = {"region": "us-east-1", "request_timeout_ms": 20_000, "storage_options": s3}
    listed = IterableWrapper(["s3://bucket/train"]).list_files_by_s3(masks="*.tar", **options)
    assert list(listed) == urls[1:3]
    members = listed.load_files_by_s3(buffer_size=4096, **options).load_from_tar()
    assert contents(members) == [(f"{url}/{name}", data) for url in urls[1:3] for name, data in FILES.items()]
    assert list(FSSpecFileLister("s3://bucket", "*.tar", **s3)) == urls[:2]
    with pytest.raises(FileNotFoundError):
        list(IterableWrapper(["s3://absent/"]).list_files_by_s3(**options))
    missing = IterableWrapper(["s3://bucket/absent", urls[0]])
    assert [url for url, _ in missing.load_files_by_s3(on_error="skip", **options)] == urls[:1]


def save(url, data, mode="wb", **options):
    return list(IterableWrapper([(url, data)]).save_by_fsspec(mode, **options))


@pytest.mark.parametrize(
    "mode, compression, call, error",
    [
        ("wb", None, 2, OSError),
        ("wb", None, 2, KeyboardInterrupt),
        ("w", None, 2, OSError),
        ("ab", None, 2, OSError),
        ("wb", "gzip", 1, OSError),
    ],
)
def test_a_failed_upload_leaves_the_old_object(s3, monkeypatch, mode, compression, call, error):
    save("s3://store/kept", b"old", **s3)
    real, parts = fsspec.filesystem("s3", **s3).call_s3, []

    def failing(method, *arguments, **options):
        if method == "upload_part" and parts.append(1) is None and len(parts) == call:
            raise error("The part is lost.")
        return real(method, *arguments, **options)

    monkeypatch.setattr(fsspec.filesystem("s3", **s3), "call_s3", failing)
    piece = random.Random(0).randbytes(PART) if "b" in mode else "x" * PART
    options = {"block_size": PART, "compression": compression}
    monkeypatch.setattr(fsspec.filesystem("s3", **s3), "fixed_upload_size", True)
    with pytest.raises(error, match="lost"):
        save("s3://store/kept", [piece] * (call + 1), mode, kwargs_for_open=options, retries=0, **s3)
    assert contents(IterableWrapper(["s3://store/kept"]).open_files_by_fsspec("rb", **s3))[0][1] == b"old"
    assert not real("list_multipart_uploads", Bucket="store").get("Uploads")


def test_text_that_cannot_be_encoded_leaves_the_old_file(s3, tmp_path):
    for url, options in [
        ("s3://store/text", s3),
        (f"{tmp_path}/text", {}),
        ("simplecache::s3://store/b", {"s3": s3}),
    ]:
        save(url, "old", "w", **options)
        with pytest.raises(UnicodeEncodeError):
            save(url, ["new", "é"], "w", kwargs_for_open={"encoding": "ascii"}, **options)
        assert contents(IterableWrapper([url]).open_files_by_fsspec(**options)) == [(url, "old")]
    assert os.listdir(tmp_path) == ["text"]


def test_compression_and_appending_give_what_python_reads(tmp_path):
    for name, module in [("a.gz", gzip), ("a.bz2", bz2)]:
        for mode in "wa":
            save(tmp_path / name, "é\n", mode, kwargs_for_open={"compression": "infer", "newline": "\r\n"})
        assert module.decompress((tmp_path / name).read_bytes()) == "é\r\n".encode() * 2
    for _ in range(2):
        save(tmp_path / "b", "é", "a", kwargs_for_open={"encoding": "utf-16"})
    assert (tmp_path / "b").read_text("utf-16") == "éé"


def test_every_listed_key_opens(s3, tmp_path):
    names = ["a::b", "a::s3", "b?c#d", "c [1]*", "d::e/f::g"]
    urls = [f"s3://store/odd/{name}" for name in names]
    for url in [*urls, "s3://store/odd/.0123456789abcdef.part", "s3://store/odd/x/.hidden"]:
        save(url, url.encode(), **s3)
    listed = IterableWrapper(["s3://store/odd/"]).list_files_by_s3(include_hidden=False, storage_options=s3)
    assert contents(listed.load_files_by_s3(storage_options=s3)) == [(url, url.encode()) for url in urls]
    assert list(FSSpecFileLister("s3://store/odd/d::e", **s3)) == urls[-1:]
    save(tmp_path / "a::b", b"local")
    assert contents(FSSpecFileLister(tmp_path).open_files_by_fsspec()) == [(f"{tmp_path}/a::b", "local")]


@pytest.mark.parametrize("rest, prefix", [("", ""), ("/", ""), ("/train", "train"), ("/train/", "train/")])
def test_an_access_point_stands_for_the_bucket(s3, monkeypatch, rest, prefix):
    """The call is replaced, since a client would send it to a host that is named after the access point."""
    point, calls = "arn:aws:s3:us-east-1:123456789012:accesspoint/name", []

    def answer(method, **arguments):
        calls.append(arguments)
        return {"Contents": [{"Key": "train/a"}]}

    monkeypatch.setattr(fsspec.filesystem("s3", **s3), "call_s3", answer)
    monkeypatch.setattr(S3FileSystem, "set_session", lambda *_, **__: pytest.fail("A request was made."))
    listed = IterableWrapper([f"s3://{point}{rest}"]).list_files_by_s3(storage_options=s3)
    assert list(listed) == [f"s3://{point}/train/a"]
    assert calls == [{"Bucket": point, "Prefix": prefix}]
