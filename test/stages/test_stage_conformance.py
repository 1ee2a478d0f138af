"""Holds the less common stages to the loader's promises: equal data on every service, and exact resumes."""

import bz2
import hashlib
import lzma
import zipfile

import pytest
from conformance import SERVICES, check_promises

from datapipes.iter import IterableWrapper, SampleMultiplexer, Sampler
from datapipes.map import SequenceWrapper

WORKERS = {name: SERVICES[name] for name in ("2 threads", "3 processes")}
COUNT = 4
TFRECORD = bytes.fromhex("0e00000000000000c5e5693f0a0c0a0a0a017812051a030a010798993925")


def lanes(source=range(COUNT)):
    return IterableWrapper(source).shuffle().sharding_filter(lanes=2)


def rows():
    return lanes().map(lambda n: {"n": n, "inner": {"a": -n, "b": 0}})


async def negated(number):
    return -number


def joined(branches):
    first, second = branches
    return first.mux_longest(second)


def looked_up():
    pairs = SequenceWrapper([1, 2]).concat(SequenceWrapper([3, 4])).zip(SequenceWrapper("abcd"))
    return pairs.unzip(2)[0].map(str).in_memory_cache().batch(2).shuffle().sharding_filter()


# Each pipeline, and its number of outputs.
SHAPING = {
    "columns": (lambda: rows().flatten().drop("b").slice(["a"]).batch(2).rows2columnar().add_index(), 2),
    "repeat": (lambda: lanes().repeat(2).set_length(8), 8),
    "map_batches": (lambda: lanes().map_batches(reversed, 2).async_map_batches(negated, 2), 4),
    "shuffled_flatmap": (lambda: lanes().shuffled_flatmap(range, buffer_size=2), 6),
    "groupby": (lambda: lanes().groupby(lambda n: n // 9, group_size=2), 2),
    "fork": (lambda: joined(lanes().fork(2)), 8),
    "round_robin_demux": (lambda: joined(lanes().round_robin_demux(2)), 4),
    "zip_longest": (lambda: lanes().zip_longest(lanes(range(6))), 6),
    "zip_with_iter": (lambda: lanes(IterableWrapper(range(4)).zip_with_iter([1, 0, 3, 2], int)), 4),
    "random_split": (lambda: lanes(IterableWrapper(range(8)).random_split({"a": 1, "b": 1}, 0)[1]), 4),
    "SampleMultiplexer": (lambda: SampleMultiplexer({lanes(): 1, lanes("ab"): 2}), 6),
    "Sampler": (lambda: lanes(Sampler("abcd")), 4),
    "map-style": (looked_up, 2),
}


@pytest.mark.parametrize("name", SHAPING)
def test_shaping_stages(name):
    make, outputs = SHAPING[name]
    assert list(map(len, check_promises(make, WORKERS))) == [outputs] * 2


@pytest.fixture
def folder(tmp_path):
    for number in range(COUNT):
        text = f"{number},a\n\n{number},b\n".encode()
        files = {"csv": text, "json": b"[%d]" % number, "tfrecord": TFRECORD * (number % 2 + 1)}
        for extension, data in {**files, "bz2": bz2.compress(text), "xz": lzma.compress(text)}.items():
            (tmp_path / f"{number}.{extension}").write_bytes(data)
        with zipfile.ZipFile(tmp_path / f"{number}.zip", "w") as archive:
            archive.writestr("a.txt", text)
    return tmp_path


def opened(folder, extension):
    return lanes(IterableWrapper([f"{folder}/{{0..3}}.{extension}"]).shard_expand()).open_files("b")


def hashes(folder):
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.glob("*.csv")}


def to_save(folder):
    return lanes().map(lambda n: (f"{folder}/saved/{n}", str(n)))


FILES = {
    "parse_csv": (lambda at: opened(at, "csv").check_hash(hashes(at)).parse_csv(), 8),
    "paragraphs": (lambda at: opened(at, "csv").readlines().lines_to_paragraphs(), 8),
    "json": (lambda at: opened(at, "json").parse_json_files(), 4),
    "tfrecord": (lambda at: opened(at, "tfrecord").load_from_tfrecord(), 6),
    "bz2": (lambda at: opened(at, "bz2").load_from_bz2().read_from_stream(5), 8),
    "xz": (lambda at: opened(at, "xz").load_from_xz().read_from_stream(), 4),
    "decompress": (lambda at: opened(at, "xz").decompress().read_from_stream(), 4),
    "zip": (lambda at: opened(at, "zip").extract().load_from_zip().routed_decode(), 4),
    "fsspec": (
        lambda at: (
            lanes(IterableWrapper([str(at)]).list_files_by_fsspec("*.json"))
            .open_files_by_fsspec()
            .read_from_stream()
        ),
        4,
    ),
    "save_to_disk": (lambda at: to_save(at).save_to_disk(), 4),
    "save_by_fsspec": (lambda at: to_save(at).save_by_fsspec(), 4),
}


@pytest.mark.parametrize("name", FILES)
def test_file_stages(name, folder):
    make, outputs = FILES[name]
    assert list(map(len, check_promises(lambda: make(folder), WORKERS))) == [outputs] * 2
