"""FileSource, and what DatasetInfo makes of a folder."""

import shutil

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conformance import SERVICES, check_promises
from source_helpers import serving, tar_bytes, write_megatron
from test_mds_source import SHARDS

import datapipes.iter
from datapipes import DatasetInfo
from datapipes.iter import FileSource, ImageFolderSource

WORKERS = {"3 processes": SERVICES["3 processes"]}
FILES = {"_k3.wav": b"k", "a b#.TXT": b"", "a/notes.md": b"# n", "a/x.txt": b"xx", "a/x.txt.gz": b"z"}


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    return folder


def items(root, files=FILES):
    return [{"path": f"{root}/{name}", "bytes": contents} for name, contents in files.items()]


def test_each_file_is_an_item_but_for_those_that_describe_the_folder(data):
    write(data, {**FILES, "README.md": b"r", ".DS_Store": b"d", "_SUCCESS": b""})
    assert list(source := FileSource(data)) == items(data)
    assert list(source.where([("size", ">", 1)])) == items(data)[2:4]
    assert FileSource(data, extensions=".txt").column("size").tolist() == [0, 2, 1]
    for epoch in check_promises(lambda: FileSource(data).shuffle().sharding_filter().batch(2), WORKERS):
        assert sorted((item for batch in epoch for item in batch), key=str) == items(data)


def test_a_file_that_has_changed_is_an_error(data):
    len(source := FileSource(write(data, FILES)))
    (data / "a/x.txt").write_bytes(b"other")
    with pytest.raises(RuntimeError, match=r"x\.txt has changed"):
        list(source)


def test_a_stored_listing_spares_the_listing_of_a_remote_folder(data, monkeypatch):
    memory, url = fsspec.filesystem("memory"), f"memory://{data}"
    memory.put(str(write(data, FILES)), str(data), recursive=True)
    assert list(FileSource(url)) == items(url)
    FileSource(url).build_index()
    memory.copy(str(data), f"{data}-copy", recursive=True)
    assert list(FileSource(url + "-copy")) == items(url + "-copy")
    monkeypatch.setattr(type(memory), "find", None)
    assert list(FileSource(url)) == items(url)


def test_a_folder_with_a_stored_listing_is_read_over_http(data):
    FileSource(write(data / "loose", FILES)).build_index()
    ImageFolderSource(write(data / "photos", {"cat/1.jpg": b"c", "dog/é.jpg": b"d"})).build_index()
    with serving(data) as server:
        for url in f"{server.url}/loose", f"{server.url}/loose/":
            assert [item["bytes"] for item in FileSource(url)] == list(FILES.values())
        assert list(ImageFolderSource(f"{server.url}/photos")) == [(b"c", 0), (b"d", 1)]


def parquet(folder):
    (folder / "data").mkdir()
    for split, rows in ("train", 3), ("test", 1):
        pq.write_table(pa.table({"x": range(rows)}), folder / f"data/{split}-00000-of-00001.parquet")


def img2dataset(folder):
    pq.write_table(pa.table({"url": ["u"]}), folder / "00000.parquet")
    write(folder, {"00000.tar": tar_bytes([("0.jpg", b"j")]), "00000_stats.json": b"{}"})


@pytest.mark.parametrize(
    ("make", "form", "splits", "files", "length"),
    [
        (parquet, "parquet", ["test", "train"], 2, 3),
        (img2dataset, "tar", [], 1, 1),
        (lambda folder: write(folder, {"a.jsonl": b"1\n2\n", "README.md": b"r"}), "jsonl", [], 1, 2),
        (lambda folder: write(folder, {"a.tsv": b"a\tb\n1\t2\n"}), "csv", [], 1, 1),
        (lambda folder: write_megatron(folder / "a", [[[1]], [[2]]]), "tokens", [], 1, 2),
        (lambda folder: np.save(folder / "a.npy", np.arange(2048)), "tokens", [], 1, 2),
        (lambda folder: shutil.copytree(SHARDS / "kinds", folder / "train"), "mds", ["train"], 2, 5),
        (
            lambda folder: write(
                folder, dict.fromkeys(["train/a/1.png", "train/b/1.png", "val/b/1.png"], b"p")
            ),
            "images",
            ["train", "validation"],
            3,
            2,
        ),
        (
            lambda folder: write(folder, {"a.csv": b"a", **{f"{n}.wav": b"w" for n in range(9)}}),
            "files",
            [],
            10,
            10,
        ),
    ],
)
def test_a_folder_is_described_and_its_line_of_python_reads_it(data, make, form, splits, files, length):
    make(data)
    info = DatasetInfo(data)
    assert (info.format, info.splits, len(info.files)) == (form, splits, files)
    assert info.bytes == sum((data / name).stat().st_size for name in info.files)
    source = eval(info.code, vars(datapipes.iter).copy())
    assert len(source) == length and source.fields()
    assert type(info.source(on_error="skip")) is type(source)
