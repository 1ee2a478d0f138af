"""Folders as real tools leave them give one dataset's items, or an error that says what to pass."""

import gzip
import json
import os
import struct

import datasets
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from source_helpers import serving, write_megatron

from datapipes.iter import JsonlSource, ParquetSource, TokenSource


def write(folder, *names):
    """Each file has one line: its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        line = json.dumps(name).encode() + b"\n"
        (folder / name).write_bytes(gzip.compress(line) if name.endswith(".gz") else line)
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "test.jsonl", "dev.jsonl"],
        ["my_train_1.jsonl", "my_train_2.jsonl", "eval-a.jsonl", "contest.jsonl"],
        ["train/a.jsonl", "train/test_like.jsonl", "x/val2017/b.jsonl"],
        [f"data/{split}-00000-of-00001.jsonl" for split in ("train_sft", "test_sft", "unsupervised")],
    ],
    ids=str,
)
def test_splits_are_those_of_datasets(data, names):
    write(data, *names)
    patterns = datasets.data_files.get_data_patterns(str(data))
    for split, files in datasets.data_files.DataFilesDict.from_patterns(patterns, str(data)).items():
        assert list(JsonlSource(data, split=str(split))) == sorted(os.path.relpath(f, data) for f in files)
    with pytest.raises(ValueError, match=r"several splits: .*'train.*split='all'"):
        len(JsonlSource(data))
    with pytest.raises(ValueError, match=r"no split 'extra'.*'train"):
        len(JsonlSource(data, split="extra"))
    assert list(JsonlSource(data, split="all")) == list(JsonlSource(data / "**/*.jsonl")) == sorted(names)


def test_a_split_is_chosen_among_any_files(data):
    write(data, "a/train.jsonl", "a/val.jsonl", "plain/x.jsonl", "test/x.jsonl")
    paths = [data / "a/train.jsonl", data / "a/val.jsonl"]
    assert len(JsonlSource(paths)) == 2
    assert list(JsonlSource(paths, split="validation")) == list(JsonlSource(data / "a/*", split="val"))
    assert list(JsonlSource(data / "plain", split="train")) == ["plain/x.jsonl"]
    assert list(JsonlSource(data / "test", split="test")) == ["test/x.jsonl"]
    for folder, split in ("plain", "test"), ("test", "train"):
        with pytest.raises(ValueError, match="has no split"):
            len(JsonlSource(data / folder, split=split))


def test_a_partition_called_split_is_a_column_and_can_be_asked_for(data):
    pq.write_to_dataset(pa.table({"x": [1, 2], "split": ["train", "test"]}), data, ["split"])
    assert ParquetSource(data).column("split").tolist() == ["test", "train"]
    assert list(ParquetSource(data, split="train")) == [{"x": 1, "split": "train"}]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jsonl", "a.jsonl.gz"], r"a\.jsonl\.gz is also there as .*a\.jsonl"),
        (["x-00000-of-00001.jsonl", "x-00000-of-00002.jsonl", "x-00001-of-00002.jsonl"], "two copies"),
        ([f"x-00000-of-00001-{digit * 16}.jsonl" for digit in "ab"], "two copies"),
        ([f"x-0000{n}-of-00004.jsonl" for n in (0, 1, 3)], "3 of 4 numbered shards, and lacks x-00002-of"),
        ([f"x-0000{n}-of-00003.jsonl" for n in (1, 3)], "lacks x-00002-of"),
        (["t-000.jsonl", "t-0000.jsonl"], r"t-000\.jsonl and t-0000\.jsonl.*two copies"),
        (["v2/t-10-en.jsonl", "v2/t-010-en.jsonl.gz"], "two copies"),
        (["a.jsonl", "b.json"], r"'b\.json' beside 'a\.jsonl'.*/\*\.jsonl'"),
        (["a.jsonl", "b.jsonl.part"], r"'b\.jsonl\.part' beside"),
        (["a.jsonl", "part-0001"], "'part-0001' beside"),
        (["a.jsonl", "_old/b.jsonl"], r"'_old/b\.jsonl' beside.*\[!_\]"),
    ],
)
@pytest.mark.parametrize("remote", [False, True])
def test_an_ambiguous_folder_is_refused_and_a_list_settles_it(data, names, message, remote):
    folder = str(write(data, *names))
    if remote:
        fsspec.filesystem("memory").put(folder, folder, recursive=True)
        folder = "memory://" + folder
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        len(JsonlSource(folder))
    assert list(JsonlSource([f"{folder}/{names[0]}"])) == names[:1]


def test_shards_may_count_from_one_or_be_chosen_by_a_pattern(data):
    write(data, "a/x-1-of-2.jsonl", "a/x-2-of-2.jsonl", "b/x-0-of-9.jsonl", "b/x-1-of-9.jsonl")
    assert len(JsonlSource(data / "a")) == len(JsonlSource(data / "b/x-[01]-*")) == 2
    with pytest.raises(FileNotFoundError, match="lacks x-2-of-9"):
        len(JsonlSource(data / "b/*.jsonl"))


def test_other_numbers_are_other_shards(data):
    stems = ["t-1", "t-10", "t-100", "t-101", "t-11", "u-01", "lr0.5", "lr0.05", "1/a", "01/a"]
    assert len(JsonlSource(write(data, *(f"{stem}.jsonl" for stem in stems)))) == len(stems)


def test_a_file_comes_once_but_equal_contents_are_other_files(data):
    write(data, "v2/a.jsonl")
    os.link(data / "v2/a.jsonl", data / "v2/b.jsonl")
    assert len(JsonlSource(data)) == 2
    with pytest.raises(ValueError, match=r"a\.jsonl is named twice"):
        len(JsonlSource([data / "v2/*", data / "v2/a*"]))
    for target in "v2", "v2/a.jsonl":
        (link := data / ("latest" + os.path.splitext(target)[1])).symlink_to(target)
        with pytest.raises(ValueError, match=r"is also there as .*latest"):
            len(JsonlSource(data))
        link.unlink()


def test_what_describes_the_data_is_left_out(data):
    others = ["README.md", "_SUCCESS", "_temporary/0/a.json", "dataset_info.json", "00001_stats.json"]
    write(data, "a.json", "b.json.gz", ".a.json.crc", "a.json.md5", "cover.png", *others)
    assert list(JsonlSource(data)) == list(JsonlSource(data / "*.json*")) == ["a.json", "b.json.gz"]


def test_data_may_be_about_licences(data):
    assert list(JsonlSource(write(data, "LICENSE.txt", "license.jsonl", "x.jsonl"))) == [
        "license.jsonl",
        "x.jsonl",
    ]


def test_a_pattern_takes_names_as_they_are(data):
    write(data, "run[1]/_k3.jsonl", "run[1]/a.jsonl", "run1/b.jsonl")
    assert list(JsonlSource(data / "run[1]/*.jsonl")) == ["run[1]/_k3.jsonl", "run[1]/a.jsonl"]


@pytest.mark.parametrize("mark", ["_delta_log/00000000000000000000.json", "metadata/v1.metadata.json"])
def test_a_table_formats_folder_is_refused_with_how_to_get_its_files(data, mark):
    write(data, mark, "data/a.parquet")
    pq.write_table(pa.table({"x": [1]}), data / "data/a.parquet")
    for path in data, data / "data", data / "**/*.parquet":
        with pytest.raises(ValueError, match=r"(Delta|Iceberg) table.*live files"):
            len(ParquetSource(path))
    assert list(ParquetSource([data / "data/a.parquet"])) == [{"x": 1}]


def test_parquet_has_several_extensions_and_no_empty_files(data):
    for name in "a.parquet", "b.parq":
        pd.DataFrame({"x": [1]}).to_parquet(data / name)
    assert len(ParquetSource(data)) == 2
    (data / "c.parquet").touch()
    with pytest.raises(ValueError, match=r"no bytes.*c\.parquet"):
        len(ParquetSource(data))


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_a_json_document_is_no_json_lines(data, indent):
    (data / "a.json").write_text(json.dumps([{"tags": ["a", "b"]}] * 3, indent=indent))
    with pytest.raises(ValueError, match=r"a\.json holds one JSON array"):
        list(JsonlSource(data, on_error="skip"))
    (data / "b.jsonl").write_text("[1, 2]\n")
    assert list(JsonlSource(data / "b.jsonl")) == [[1, 2]]


def test_only_the_last_token_file_may_be_shorter_than_a_window(data):
    for name, count in ("a", 8), ("c", 3):
        np.arange(count, dtype="uint16").tofile(data / f"{name}.bin")
    assert len(TokenSource(data, "uint16", 4)) == 2
    np.arange(3, dtype="uint16").tofile(data / "b.bin")
    with pytest.raises(ValueError, match=r"b\.bin has 3 tokens"):
        len(TokenSource(data, "uint16", 4))


@pytest.mark.parametrize(("magic", "version", "dtype"), [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_the_header_of_llm_c_is_no_tokens(data, magic, version, dtype):
    contents = struct.pack("<3i", magic, version, 4).ljust(1024, b"\0") + np.arange(4, dtype=dtype).tobytes()
    (data / "a.bin").write_bytes(contents)
    assert [window.tolist() for window in TokenSource(data, length=2)] == [[0, 1], [2, 3]]
    (data / "a.bin").write_bytes(contents[:-4])
    with pytest.raises((ValueError, OSError), match="header promises"):
        len(TokenSource(data, length=2))


@pytest.mark.parametrize("length", [None, 2])
def test_an_idx_file_must_describe_its_tokens(data, length):
    write_megatron(data / "a", [[[1, 2]], [[3, 4]]])
    idx = (data / "a.idx").read_bytes()
    (data / "a.idx").write_bytes(idx + b"\0\0")
    assert len(TokenSource(data, length=length)) == 2
    (data / "a.idx").write_bytes(idx + b"\0\1")
    with pytest.raises(ValueError, match="other than text"):
        len(TokenSource(data, length=length))
    (data / "a.idx").write_bytes(idx)
    os.truncate(data / "a.bin", 4)
    with pytest.raises(ValueError, match="does not match"):
        len(TokenSource(data, length=length))


def test_datatroves_sidecars_are_no_tokens(data):
    for name in "a.ds", "a.ds.index", "a.ds.loss", "a.ds.metadata":
        np.arange(4, dtype="uint16").tofile(data / name)
    assert len(TokenSource(data, "uint16", 4)) == len(TokenSource(data / "*", "uint16", 4)) == 1


def test_the_web_page_of_a_folder_is_no_data(data):
    (data / "tokens").write_bytes(b"<!DOCTYPE HTML>\n<html><a href='a.bin'>a.bin</a></html>")
    (data / "part").write_bytes(bytes(8))
    with serving(data) as server:
        with pytest.raises(ValueError, match="HTTP cannot list"):
            len(TokenSource(server.url + "/tokens", "uint16", 2))
        assert len(TokenSource(server.url + "/part", "uint16", 2)) == 2
