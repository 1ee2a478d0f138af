"""Realistic pipelines of the storage stages, held to the loader's promises."""

import gzip
import os
from pathlib import Path

import filelock
import pytest
from conformance import check_promises
from storage_files import pixels, tar_bytes

from dataloader2 import DataLoader2, MultiProcessingReadingService
from dataloader2.adapter import CacheTimeout
from datapipes.iter import FileLister, IterableWrapper, write_tar_shards


def workers(count=2):
    return MultiProcessingReadingService(count, "fork", timeout=30)


@pytest.fixture
def shards(tmp_path):
    samples = ({"png": b"corrupt" if n == 4 else pixels(n), "cls": n} for n in range(11))
    write_tar_shards(samples, tmp_path / "%d.tar", max_samples=3)
    return FileLister(tmp_path, "*.tar")


@pytest.mark.slow
def test_shards(shards):
    def make():
        members = shards.shuffle().sharding_filter(lanes=2).open_files("b").load_from_tar()
        return members.webdataset().shuffle(buffer_size=4).decode(on_error="skip").batch(3).collate()

    for batches in check_promises(make):
        assert sorted(n for batch in batches for n in batch[".cls"].tolist()) == [0, 1, 2, 3, *range(5, 11)]


def test_members_travel_to_workers_without_a_sharding_point(shards):
    pipe = shards.open_files("b").load_from_tar().webdataset().decode(on_error="skip")
    with DataLoader2(pipe, reading_service=workers()) as loader:
        assert [sample[".cls"] for sample in loader] == [0, 1, 2, 3, *range(5, 11)]


def test_decompressed_streams_travel_from_workers():
    pipe = IterableWrapper([(f"{n}.gz", gzip.compress(b"%d" % n)) for n in range(4)]).decompress()
    with DataLoader2(pipe, reading_service=workers()) as loader:
        assert [stream.read() for _, stream in loader] == [b"0", b"1", b"2", b"3"]


def cache(folder, names):
    def fetch(name):
        with open(folder / "log", "a") as log:
            log.write(name)
        return name, tar_bytes({"x": name.encode(), "y": name.upper().encode()})

    members = names.on_disk_cache(lambda name: folder / name).map(fetch).load_from_tar()
    return members.end_caching(filepath_fn=lambda path: folder / path).map(
        lambda path: Path(path).read_text()
    )


@pytest.mark.full
def test_a_cache_in_lanes(tmp_path):
    names = IterableWrapper("abc").shuffle().sharding_filter(lanes=2)
    for texts in check_promises(lambda: cache(tmp_path, names)):
        assert sorted(texts) == list("ABCabc")
    assert sorted((tmp_path / "log").read_text()) == list("abc")


def test_workers_fill_an_empty_cache_before_the_sharding_point(tmp_path):
    pipe = cache(tmp_path, IterableWrapper("abc")).sharding_filter()
    with DataLoader2(pipe, reading_service=workers(3)) as loader:
        assert list(loader) == list("aAbBcC")
    assert (tmp_path / "log").read_text() == "abc"


def test_two_workers_never_save_two_names_as_one_file(tmp_path):
    files = (
        IterableWrapper([("train/a", "1"), ("test/a", "2")]).sharding_filter(lanes=2).shuffle(buffer_size=2)
    )
    pipe = files.save_to_disk(filepath_fn=lambda name: tmp_path / os.path.basename(name))
    with (
        DataLoader2(pipe, reading_service=workers()) as loader,
        pytest.raises(ValueError, match="Two inputs"),
    ):
        list(loader)


def test_the_cache_timeout_adapter(tmp_path):
    pipe = cache(tmp_path, IterableWrapper("a"))
    os.mkdir(tmp_path / ".datapipes")
    with (
        filelock.FileLock(tmp_path / ".datapipes/a.lock"),
        DataLoader2(pipe, CacheTimeout(0.01)) as loader,
        pytest.raises(TimeoutError, match=r"0\.01 seconds"),
    ):
        list(loader)
    assert pipe.datapipe.timeout == 300
