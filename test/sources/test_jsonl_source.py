"""JsonlSource gives what `json.loads` makes of each line, however the file was saved."""

import bz2
import gzip
import json
import lzma
import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from source_helpers import serving

from datapipes._formats import line_index
from datapipes._store.codecs import zstd
from datapipes.iter import FileLister, JsonlSource

ROWS = [{"text": "Grüße \u2028 😀", "n": 1}, None, [1.5, {"a": []}], "", 0]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
TEXT = "\n".join(LINES) + "\n"
SAVED = {
    "clean": TEXT.encode(),
    "no last newline": TEXT[:-1].encode(),
    "byte order mark": TEXT.encode("utf-8-sig"),
    "mark, then a blank line": ("\n" + TEXT).encode("utf-8-sig"),
    "joined with cat": b"".join((line + "\n").encode("utf-8-sig") for line in LINES),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "blank lines": ("\n" + TEXT.replace("\n", " \n\n\t\u00a0\r\n  ")).encode(),
    "UTF-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "UTF-32": TEXT.encode("utf-32-be"),
    "gzip": gzip.compress(TEXT.encode()),
    "gzip in two members": gzip.compress(TEXT.encode()[:13]) + gzip.compress(TEXT.encode()[13:]),
    "gzip of UTF-16": gzip.compress(TEXT.encode("utf-16")),
    "zstd": zstd.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
}


@pytest.mark.parametrize("how", SAVED)
def test_files_as_people_save_them(data, how):
    (data / "0.jsonl").write_bytes(b"")
    (data / "1.jsonl").write_bytes(SAVED[how])
    (data / "2.jsonl").write_bytes(b"\n\n")
    (data / "3.jsonl.gz").write_bytes(gzip.compress(b""))
    (data / "4.jsonl").write_bytes(SAVED[how])
    (data / "_SUCCESS").write_bytes(b"")
    (data / "._1.jsonl").write_bytes(b"\0\5\26\7")
    assert (len(JsonlSource(data)), list(JsonlSource(data))) == (10, ROWS * 2)
    with serving(data) as server:
        assert list(JsonlSource(server.url + "/{0..2}.jsonl")) == ROWS


@given(
    st.lists(st.sampled_from(["\n", "\r", "\r\n", " ", "\ufeff", "\u3000", "7", "é", "x" * 9]), max_size=30),
    st.integers(1, 8),
    st.integers(0, 2),
)
def test_lines_are_found_across_blocks(tmp_path_factory, pieces, block, skip):
    path = tmp_path_factory.getbasetemp() / "lines.txt"
    path.write_bytes(contents := "".join(pieces).encode())
    lines = enumerate(re.split("\r\n|\r|\n", "".join(pieces)), 1)
    expected = [(n, line.encode()) for n, line in lines if n > skip and line.replace("\ufeff", "").strip()]
    with pytest.MonkeyPatch.context() as patch, open(path, "rb") as file:
        patch.setattr(line_index, "_BLOCK", block)
        found = zip(*line_index.index_lines(file, skip, lambda offset: None))
    assert [(number, contents[start : start + size]) for start, size, number in found] == expected


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "line, words",
    [
        (b'{"a": ', "Line 3 of .*b.jsonl is not one JSON value"),
        (b"1 2", "Line 3 of .*b.jsonl is not one JSON value"),
        (b"[" * 20_000, "Line 3 of .*b.jsonl is not one JSON value"),
        (b'"\xe9"', "line 3 of .*b.jsonl is not utf-8 text"),
        (b"1" * 30_001, "Line 3 of .*b.jsonl is longer than max_size=30000"),
    ],
    ids=["cut", "two values", "deep", "cp1252", "long"],
)
def test_a_damaged_line_is_named_or_skipped_alone(data, pack, line, words):
    (data / "a.jsonl").write_bytes(b"0\n")
    (data / "b.jsonl").write_bytes(pack(b"1\n\n" + line + b"\n2\n"))
    with pytest.raises(ValueError, match=words) as caught:
        list(JsonlSource(data, max_size=30_000))
    assert f"on line 3 of {data}/b.jsonl" in caught.value.__notes__[0]
    assert list(JsonlSource(data, max_size=30_000, on_error="skip")) == [0, 1, 2]


def test_a_later_stage_names_the_line(data):
    (data / "a.jsonl").write_text("1\n\n0\n")
    with pytest.raises(ZeroDivisionError) as caught:
        list(JsonlSource(data).shuffle().map(lambda n: 1 / n))
    assert f"line 3 of {data}/a.jsonl" in caught.value.__notes__[0]


def test_options_agree_with_the_streaming_reader(data):
    (data / "a.jsonl").write_bytes('Title\n"é€"\n'.encode("cp1252") + b'"\x81"\n"z"')
    options = {"skip_lines": 1, "encoding": "cp1252", "on_error": "skip"}
    streamed = FileLister(data).open_files("b").parse_jsonl(**options)
    assert list(JsonlSource(data, **options)) == list(streamed) == ["é€", "z"]
    assert list(JsonlSource(data, on_error="skip")) == ["z"]


def test_a_cut_compressed_file_is_an_error_even_when_skipping(data):
    (data / "a.jsonl.gz").write_bytes(gzip.compress(os.urandom(999).hex().encode())[:-20])
    with pytest.raises(OSError, match=r"a\.jsonl\.gz.*cut short"):
        list(JsonlSource(data, on_error="skip"))
    (data / "a.jsonl.gz").write_bytes(b"")
    with pytest.raises(ValueError, match=r"no bytes.*a\.jsonl\.gz"):
        list(JsonlSource(data))
