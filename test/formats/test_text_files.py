import bz2
import csv
import gzip
import io
import json
import lzma
import random
import re
import tarfile
import tracemalloc

import pytest
from reader_helpers import SAVED_AS, memory, routes, stream_pipe

from datapipes._formats import text as text_format
from datapipes.iter import FileLister, FileOpener, IterableWrapper
from datapipes.testing import assert_resumes

ROWS = [["id", "text"], ["1", "café; a, b"], ["2", 'two\n"lines"']]
DICTS = [dict(zip(ROWS[0], row)) for row in ROWS[1:]]


def table(rows, delimiter=","):
    csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return out.getvalue()


@pytest.mark.parametrize("saved", SAVED_AS)
def test_files_as_people_save_them(tmp_path, saved):
    def each(text):
        return routes(tmp_path / "DATA.TXT", SAVED_AS[saved](text))

    for mark in ",;\t":
        text = table([[], ["", ""], ROWS[0], [], ROWS[1], ["", ""], [" "], ROWS[2], []], mark)
        assert [list(files.parse_csv()) for files in each(text)] == [ROWS] * 6
        assert [list(files.parse_csv_as_dict()) for files in each(text)] == [DICTS] * 6
    for files in each(json.dumps(DICTS, indent=1, ensure_ascii=False)):
        assert [value for _, value in files.parse_json_files()] == [DICTS]
    for files in each("\n \n".join(json.dumps(row, ensure_ascii=False) for row in DICTS) + "\n\n"):
        assert list(files.parse_jsonl()) == DICTS
    for files in each("café\n\na\fb\u2028c\n"):
        assert list(files.readlines(decode=True, return_path=False)) == ["café", "", "a\fb\u2028c"]


def test_lines_of_a_binary_stream_are_bytes():
    files = memory(b"\xef\xbb\xbfa\r\n\xff\rc", "a")
    assert list(files.readlines()) == [("a", b"a"), ("a", b"\xff\rc")]
    assert list(files.readlines(strip_newline=False, skip_lines=1, return_path=False)) == [b"\xff\rc"]
    with pytest.raises(ValueError, match="decode=True"):
        list(memory("a\nb".encode("utf-16")).readlines())


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_stray_carriage_return_ends_no_line(decode, ending):
    lines = ["ei\rns", "zwei\rzwo", "drei"]
    files = memory((ending.join(lines) + ending).encode())
    found = files.readlines(decode=decode, return_path=False)
    assert list(found) == (lines if decode else [line.encode() for line in lines])


def test_line_endings_that_change_from_cr_to_lf_are_refused(monkeypatch):
    monkeypatch.setattr(text_format, "CHUNK", 8)
    with pytest.raises(ValueError, match=r"data\.csv ends its first lines with CR"):
        list(memory(b"one\rtwo\rthree\nfour").readlines())


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("options", [{}, {"decode": True, "errors": "replace"}])
def test_a_file_that_is_still_compressed_is_not_read_as_text(compress, options):
    with pytest.raises(ValueError, match=r"data\.csv is compressed.*decompress\(\)"):
        list(memory(compress(b"one\ntwo\n")).readlines(**options))
    assert list(memory(b"BZh9 is text").readlines(return_path=False)) == [b"BZh9 is text"]


@pytest.mark.parametrize("kind", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("mode", ["r", "b"])
def test_a_tar_archive_is_not_read_as_text(tmp_path, kind, mode):
    with tarfile.open(tmp_path / "a.tar", "w", format=kind) as tar:
        tar.addfile(tarfile.TarInfo("a.txt"))
    with pytest.raises(ValueError, match=r"a\.tar is a tar archive.*load_from_tar\(\)"):
        list(FileLister(tmp_path).open_files(mode).readlines())
    assert len(list(memory(b" " * 256 + b"mustard").readlines())) == 1


def test_the_advice_on_a_code_page_says_that_it_is_for_all_files():
    with pytest.raises(UnicodeDecodeError, match=r"cp1252.*applies to all files"):
        list(memory(b"caf\xe9").readlines(decode=True))


def test_giving_up_a_file_at_an_open_quote_is_said():
    errors = []
    assert list(memory('a,b\n"1,2\n3,4\n').parse_csv(on_error=errors.append)) == [["a", "b"]]
    assert "From line 2, the rest of the file" in str(errors[0].__notes__)


def test_an_empty_file_keeps_its_place_among_the_contents():
    files = IterableWrapper([("a", b"1"), ("b", b""), ("c", b"3")])
    assert list(files.read_from_stream()) == list(files)


def test_a_stream_that_was_begun_is_continued():
    stream = io.TextIOWrapper(io.BytesIO(b"title\na\nb\n"), "utf-8")
    stream.readline()
    assert list(stream_pipe(stream).readlines(return_path=False)) == ["a", "b"]
    assert stream.closed


@pytest.mark.parametrize(
    "method", ["readlines", "parse_csv", "parse_csv_as_dict", "parse_jsonl", "parse_json_files"]
)
def test_another_code_page_names_the_file_the_line_and_the_fix(tmp_path, method):
    text, path = '\n"café"\n', tmp_path / "menu.txt"
    options = {"decode": True} if method == "readlines" else {}
    for files in routes(path, text.encode("cp1252")):
        with pytest.raises(UnicodeDecodeError, match=r"0xe9.*line 2 of .*menu\.txt.*encoding="):
            list(getattr(files, method)(**options))
    expected = list(getattr(memory(text, str(path)), method)(**options))
    for files in [*routes(path, text.encode("cp1252"))]:
        assert list(getattr(files, method)(encoding="cp1252", **options)) == expected
    assert list(getattr(FileOpener([path], encoding="cp1252"), method)()) == expected
    with pytest.raises(ValueError, match="opened as cp1251 text, which conflicts with encoding="):
        list(getattr(FileOpener([path], encoding="cp1251"), method)(encoding="cp1252"))


@pytest.mark.parametrize(
    ("text", "message", "fix", "fixed"),
    [
        ("Sales, 2024\n\na;b\n1;2\n", r"Line 3 .*skip_lines=2", {"skip_lines": 2}, [{"a": "1", "b": "2"}]),
        ("Sales,\na,b\n1,2\n", r"Line 2 .*skip_lines=1", {"skip_lines": 1}, [{"a": "1", "b": "2"}]),
        ("a,b\n\n1\n", r"Line 3 .*ragged=True", {"ragged": True}, [{"a": "1", "b": None}]),
        ("a\n1,2\n", r"Line 2 .*ragged=True", {"restkey": "more"}, [{"a": "1", "more": ["2"]}]),
        (
            "a,a\n1,2\n",
            r"line 1 .*'a'.*fieldnames=.*skip_lines=1",
            {"fieldnames": ["a", "b"], "skip_lines": 1},
            [{"a": "1", "b": "2"}],
        ),
        ("a,b;c\n1,2;3\n", r"line 1.*delimiter=", {"delimiter": ";"}, [{"a,b": "1,2", "c": "3"}]),
        ('a\tb\n"x\t2\n', r"line 2 .*QUOTE_NONE", {"quoting": csv.QUOTE_NONE}, [{"a": '"x', "b": "2"}]),
    ],
)
def test_an_ambiguous_table_names_the_argument_that_fixes_it(text, message, fix, fixed):
    with pytest.raises((ValueError, csv.Error), match=message) as caught:
        list(memory(text).parse_csv_as_dict())
    assert "data.csv" in str(caught.value)
    assert list(memory(text).parse_csv_as_dict(**fix)) == fixed


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("a.csv", "a;b\n1,5;2\n", [["a", "b"], ["1,5", "2"]]),
        ("a.csv", '1,"a;b"\n2,"c;d"\n', [["1", "a;b"], ["2", "c;d"]]),
        ("a.csv", "text\na; b\nc\n", [["text"], ["a; b"], ["c"]]),
        ("a.TSV.gz", "1\ta, b\n2\tc, d\n", [["1", "a, b"], ["2", "c, d"]]),
        ("a.tsv", "text\na, b\nc, d\n", [["text"], ["a, b"], ["c, d"]]),
        ("a.csv", "sep=|\na|b,c\n", [["a", "b,c"]]),
        ("a.csv", "", []),
    ],
)
def test_the_delimiter_is_found(name, text, rows):
    assert list(memory(text, name).parse_csv()) == rows


def test_csv_options():
    assert list(memory("a,b\n,\n", "f").parse_csv(as_tuple=True, return_path=True, skip_empty=False)) == [
        ("f", ("a", "b")),
        ("f", ("", "")),
    ]
    assert list(memory("0,0\n").parse_csv(quoting=csv.QUOTE_NONNUMERIC)) == [[0.0, 0.0]]
    assert list(memory(",a,,\n0,1,,\n").parse_csv_as_dict()) == [{"": "0", "a": "1"}]
    with pytest.raises(ValueError, match="title pass skip_lines=1"):
        list(memory("Sales,,\na,b,c\n").parse_csv())
    assert list(memory("Sales,,\na,b,c\n").parse_csv(ragged=True)) == [["Sales", "", ""], ["a", "b", "c"]]
    assert list(memory("ann,,\nbob,1,2\n").parse_csv()) == [["ann", "", ""], ["bob", "1", "2"]]
    with pytest.raises(ValueError, match="skipinitialspace"):
        list(memory("a, b\n1, 2\n").parse_csv_as_dict())
    for skips in (False, True):
        wanted = list(csv.DictReader(["a, b", "1, 2"], skipinitialspace=skips))
        assert list(memory("a, b\n1, 2\n").parse_csv_as_dict(skipinitialspace=skips)) == wanted
    with pytest.raises(ValueError, match=r"Line 2 of data\.csv has 1 cells.*ragged=True"):
        list(memory("a,b\n1\n").parse_csv())


def test_a_field_of_a_megabyte():
    rows = [["a", "b"], ["x\n" * 1000 + "y" * 2**20, "1"]]
    assert list(memory(table(rows, ";")).parse_csv()) == rows


class Endless:
    def __init__(self, start, unit):
        self.start, self.unit, self.given = start, unit, 0

    def read(self, size):
        data, self.start = self.start or self.unit * (size // len(self.unit)), b""
        self.given += len(data)
        return data


@pytest.mark.parametrize(
    ("method", "start", "unit"),
    [(method, b"", b"x") for method in ("readlines", "parse_csv", "parse_jsonl", "parse_json_files")]
    + [("parse_csv", b'a,b\n1,"', b"never closed\n")],
)
def test_what_is_too_long_is_refused_early(method, start, unit):
    stream = Endless(start, unit.ljust(16, b"x")[::-1] if start else unit)
    with pytest.raises(ValueError, match=r"data\.csv is longer than max_size=1000"):
        list(getattr(stream_pipe(stream), method)(max_size=1000))
    assert stream.given < 300_000


@pytest.mark.parametrize("method", ["readlines", "parse_csv", "parse_jsonl"])
def test_memory_is_flat(tmp_path, method):
    def peak(lines):
        (path := tmp_path / "big").write_text(f'"{"x" * 500}"\n' * lines)
        tracemalloc.start()
        try:
            assert sum(1 for _ in getattr(FileOpener([path]), method)()) == lines
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(8000) < 1.5 * peak(800)


@pytest.mark.parametrize("chunk", [5, text_format.CHUNK])
@pytest.mark.parametrize(
    ("method", "data", "options", "kept"),
    [
        ("readlines", b"a\n\xff\n" + b"x" * 30 + b"\nb", {"decode": True, "return_path": False}, ["a", "b"]),
        ("parse_jsonl", b'1\n{\n"\xff"\n\n' + b"3" * 30 + b"\n2", {}, [1, 2]),
        ("parse_csv", b'a,b\n1\n"\xff\n3,4",5\n"x"y,1\n6,7', {}, [["a", "b"], ["6", "7"]]),
        ("parse_csv_as_dict", b"a,b\n1,2,3\n\xff,1\n6,7", {}, [{"a": "6", "b": "7"}]),
    ],
)
def test_skipping_loses_only_the_bad_records(monkeypatch, chunk, method, data, options, kept):
    monkeypatch.setattr(text_format, "CHUNK", chunk)
    files = IterableWrapper([("a", data), ("empty", b""), None, ("b", data)])
    pipe = getattr(files, method)(on_error=lambda error: None, max_size=20, **options)
    assert assert_resumes(lambda: pipe) == kept * 2


def test_a_bad_header_is_never_replaced_by_a_row():
    files = memory(b"\xff,b\n1,2\n3,4\n").concat(memory(b"a,b\n5,6\n"))
    assert list(files.parse_csv_as_dict(on_error="skip")) == [{"a": "5", "b": "6"}]


def test_errors_name_the_line():
    with pytest.raises(ValueError, match="invalid literal") as caught:
        list(memory("n\n1\nx\n2\n").readlines(skip_lines=1, return_path=False).shuffle().map(int))
    assert "line 3 of data.csv" in caught.value.__notes__[0]
    with pytest.raises(ValueError, match=r"Line 3 of data\.csv is not one JSON value"):
        list(memory("1\n\n{\n").parse_jsonl())
    with pytest.raises(json.JSONDecodeError, match=r"data\.csv.*parse_jsonl.*line 2"):
        list(memory("1\n2\n").parse_json_files())
    for method in ("parse_jsonl", "parse_json_files"):
        with pytest.raises(ValueError, match=r"data\.csv"):
            list(getattr(memory("[" * 200_000), method)())
    with pytest.raises(TypeError, match="open_files"):
        list(IterableWrapper(["a.csv"]).parse_csv())


def test_json_options_are_passed_on():
    assert list(memory("1.5", "a").parse_json_files(parse_float=str)) == [("a", "1.5")]
    assert list(memory("1.5", "a").parse_jsonl(parse_float=str, return_path=True)) == [("a", "1.5")]


def test_lines_resume_behind_a_buffer_and_in_paragraphs(monkeypatch):
    monkeypatch.setattr(text_format, "CHUNK", 6)
    files = IterableWrapper([("a", "1\n2\n\n\n3\n"), ("b", "4\n5"), ("c", ""), ("d", "\n6\n\n")])
    assert len(assert_resumes(lambda: files.readlines().map(str).shuffle(buffer_size=3).batch(2))) == 5
    paragraphs = assert_resumes(lambda: files.readlines().lines_to_paragraphs())
    assert paragraphs == [("a", "1\n2"), ("a", "3"), ("b", "4\n5"), ("d", "6")]


def test_a_resume_in_a_shortened_file_is_refused():
    texts = iter(["a\nb\nc\n"] + ["a\nb\nc\n"] * 6 + ["a\n"] * 99)
    with pytest.raises(RuntimeError, match="Cannot resume"):
        assert_resumes(lambda: memory(next(texts)).readlines())


def test_fuzzed_lines_equal_a_plain_split(monkeypatch):
    rng = random.Random(0)
    for _ in range(1500):
        monkeypatch.setattr(text_format, "CHUNK", rng.randint(4, 12))
        end, *others = rng.choice([[b"\r"], [b"\n", b"\r", b"\r\n"]])
        data = end + b"".join(rng.choices([b"a", b"bcd", end, *others, "é€".encode(), b"\xe2"], k=12))
        limit, skip, decode = rng.randint(1, 14), rng.randint(0, 2), rng.random() < 0.5
        split = [re.sub(rb"\r?\n\Z|\r\Z", b"", line) for line in io.BytesIO(data)]
        lines = (split if others else data.splitlines())[skip:]
        if decode:
            lines = [text for line in lines if "\ufffd" not in (text := line.decode(errors="replace"))]
        pipe = memory(data).readlines(
            decode=decode, skip_lines=skip, max_size=limit, return_path=False, on_error="skip"
        )
        if wanted := [line for line in lines if len(line) <= limit]:
            assert list(pipe) == wanted, data


def test_fuzzed_tables_are_right_or_refused(monkeypatch):
    rng, right = random.Random(0), 0
    for _ in range(1000):
        monkeypatch.setattr(text_format, "CHUNK", rng.randint(4, 40))
        width = rng.randint(2, 4)
        rows = [[f"c{n}" for n in range(width)]]
        for _ in range(rng.randint(0, 5)):
            rows.append(
                ["x" + "".join(rng.choices('ab é,;\t"\n', k=rng.randint(0, 3))) for _ in range(width)]
            )
        data = rng.choice(list(SAVED_AS.values()))(table(rows, rng.choice(",;\t")))
        try:
            assert list(memory(data).parse_csv()) == rows, data
            right += 1
        except ValueError as error:
            assert "delimiter=" in str(error) or "quoting=" in str(error)
    assert right > 990


@pytest.mark.parametrize("method", ["parse_csv", "parse_csv_as_dict", "parse_jsonl", "parse_json_files"])
@pytest.mark.filterwarnings("ignore:The column name")
def test_fuzzed_damage_gives_records_or_names_the_file(method):
    rng, refused = random.Random(0), 0
    for _ in range(500):
        text = table(ROWS) if "csv" in method else json.dumps(DICTS)
        data = bytearray(rng.choice(list(SAVED_AS.values()))(text))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.randint(0, 3)] = rng.choices(b'\0\xff\xd8",;\r\n{a', k=rng.randint(0, 2))
        try:
            list(getattr(memory(bytes(data)), method)())
        except (ValueError, csv.Error) as error:
            refused += 1
            assert "data.csv" in str(error) and re.search(r"[Ll]ine \d", str(error)), data
    assert 0 < refused < 500
