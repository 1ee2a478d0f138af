"""CsvSource gives the rows that Python's csv module and pandas wrote."""

import csv
import functools
import gzip
import io
import random

import pandas as pd
import pyarrow as pa
import pytest
from conformance import check_promises
from source_helpers import serving

from dataloader2 import DataLoader, DataLoader2
from datapipes._formats import csv_blocks
from datapipes.iter import CsvSource, FileLister


def read(folder, *texts, **options):
    for number, text in enumerate(texts):
        (folder / f"{number}.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return CsvSource(folder, **options)


@pytest.mark.parametrize("block", [1, 37, 1 << 24])
@pytest.mark.parametrize(("delimiter", "end"), [(",", "\r\n"), ("\t", "\n"), (";", "\r")])
def test_blocks_end_only_between_rows(data, monkeypatch, block, delimiter, end):
    monkeypatch.setattr(csv_blocks, "BLOCK_BYTES", block)
    draw = random.Random(0)
    texts = ["".join(draw.choices(["a", "é", '"', delimiter, end, " "], k=n % 9)) for n in range(120)]
    rows = [{"text": texts[n], "id": n, "more": texts[60 + n]} for n in range(60)]
    writer = csv.DictWriter(file := io.StringIO(), rows[0], delimiter=delimiter, lineterminator=end)
    writer.writeheader()
    writer.writerows(rows)
    source = read(data, file.getvalue().removesuffix(end), quoting=csv.QUOTE_MINIMAL)
    assert list(source) == rows and source.column("id").tolist() == list(range(60))
    assert (len(source._catalog().counts) > 10) == (block < 100)


@pytest.mark.parametrize(
    ("first", "second", "values"),
    [
        ("1", "-20", [1, -20]),
        ("1", "2.5e-3", [1.0, 0.0025]),
        ("", "9223372036854775807", [None, 2**63 - 1]),
        ("True", "false", [True, False]),
        ("0.5", "inf", [0.5, float("inf")]),
        *[
            (first, second, [first, second])
            for first, second in [
                ("1", "007"),
                ("1", "+49"),
                ("1", "NA"),
                ("1", "true"),
                ("1", "1e999"),
                ("1", "9223372036854775808"),
                ("0.5", "9007199254740993"),
                ("2024-01-02", "2024-01-03"),
                ("", ""),
            ]
        ],
    ],
)
def test_a_column_has_one_type_in_all_files_and_loses_nothing(data, first, second, values):
    found = [row["x"] for row in read(data, f"id,x\n0,{first}\n", f"x,id\n{second},1\n")]
    assert list(map(repr, found)) == list(map(repr, values))


def test_types_and_columns_can_be_stated(data):
    source = read(data, "a,b,c\n007,1,2024-01-02\n", types={"a": int, "b": str, "c": pa.date32()})
    assert repr(list(source)) == "[{'a': 7, 'b': '1', 'c': datetime.date(2024, 1, 2)}]"
    assert list(CsvSource(data, columns=["c"]).where([("a", "==", "007")])) == [{"c": "2024-01-02"}]
    with pytest.raises(ValueError, match=r"'c' of .*0\.csv does not fit.*2024-01-02"):
        list(CsvSource(data, {"c": "float32"}))
    with pytest.raises(ValueError, match=r"no column 'd'\. It has 'a', 'b', 'c'"):
        len(CsvSource(data, {"d": int}))


CLEAN = "name,n\né,1\nb,2\n"


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("\ufeff" + CLEAN, {}),
        (CLEAN.encode("utf-16"), {}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (gzip.compress(CLEAN.encode()), {}),
        ("sep=;\nname;n\né;1\nb;2", {}),
        ('\ufeff"name","n"\n"é","1"\n"b","2"\n', {}),
        ("\nname, n,,\n\né,1,,\n,,,\n  \nb,2,,\n\n", {"skipinitialspace": True}),
        ("\nname,n,,\n\né,1,,\n,,,\nb,2,,\n\n", {}),
        ('n, "name"\n1, é\n2, "b"\n', {"skipinitialspace": True}),
        ("name, n\né, 1\nb, 2\n", {"skipinitialspace": True}),
        ("Report\n" + CLEAN, {"skip_lines": 1}),
        ("é|1\nb|2\n", {"fieldnames": ["name", "n"], "delimiter": "|"}),
    ],
)
def test_files_as_people_save_them_here_and_remotely(data, text, options):
    rows = [{"name": "é", "n": 1}, {"name": "b", "n": 2}]
    assert list(read(data, text, **options)) == rows
    with serving(data) as server:
        assert list(CsvSource(server.url + "/0.csv", **options)) == rows


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["Report\n" + CLEAN], "Line 2 of .* has 2 cells.*skip_lines=1"),
        (["Report,\n" + CLEAN], "does not name.*skip_lines="),
        (['a,b\n"x\ny",1\n\n3\n'], r"Line 5 of .*0\.csv has 1 cells"),
        (['a,b\n1,"open\n2,x\n3,"y"\n'], "quote at line 2.*QUOTE_NONE"),
        (['a,b\n1,x\n2,"cut'], "quote at line 3"),
        (["a, b\n1, 2\n"], "skipinitialspace=True"),
        (["a,a\n1,2\n"], "repeats the column name 'a'"),
        ([CLEAN.encode("cp1252")], "Line 2 of .*encoding="),
        ([CLEAN, "name,m\nc,3\n"], r"1\.csv has the column 'm'"),
        ([CLEAN, pd.DataFrame({"name": ["c"], "n": [3]}).to_csv()], "column ''.*pandas' index.*index=False"),
        ([CLEAN, ""], "no bytes"),
        ([CLEAN, "\n"], "no header"),
    ],
)
def test_a_file_that_is_no_table_is_refused_before_the_first_row(data, texts, message):
    with pytest.raises(ValueError, match=message):
        next(iter(read(data, *texts)))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_code_page_never_garbles_a_utf8_file(data, pack, on_error):
    late = "name,n\n" + ("a" * 999 + ",0\n") * 1100 + "é,1\n"
    texts = CLEAN.encode("cp1252"), "name,n\nc,3\n", "\ufeff" + CLEAN, pack(late.encode())
    with pytest.raises(ValueError, match=r"3\.csv is UTF-8.*'cp1252'.*all files"):
        next(iter(read(data, *texts, encoding="cp1252", on_error=on_error)))
    rest = CsvSource(data / "[012].csv", encoding="cp1252")
    assert rest.column("name").tolist() == ["é", "b", "c", "é", "b"]


def test_decimal_commas_are_read_as_pandas_reads_them(data):
    source = read(data, "n;x;text\n1;2,5;a,b\n2;;1.234\n3;-4;2,5\n4;3,5e2;c\n")
    with pytest.raises(ValueError, match=r"types do not fit\. 'x' holds string.*decimal=','"):
        source.where([("x", ">", 3)])
    with pytest.raises(ValueError, match=r"'x' of .*0\.csv.*,5.*decimal=','"):
        list(CsvSource(data, {"x": float}))
    source = CsvSource(data, decimal=",")
    pd.testing.assert_frame_equal(
        pd.DataFrame(list(source)), pd.read_csv(data / "0.csv", sep=";", decimal=",")
    )
    assert source.where([("x", ">", 3)]).column("n").tolist() == [4]
    with pytest.raises(ValueError, match="decimal must be"):
        CsvSource(data, decimal=";")


def test_a_point_is_no_decimal_comma(data):
    assert read(data, "x;n\n2,5;0\n1.234;1\n", decimal=",").column("x").tolist() == ["2,5", "1.234"]
    with pytest.raises(ValueError, match=r"0\.csv.*'1\.234' is no number with decimal=','"):
        list(CsvSource(data, {"x": float}, decimal=","))


def test_missing_values_in_where_and_column(data):
    source = read(data, "id,x,text\n0,1,a\n1,,\n2\n3,2,b\n", on_error="skip")
    assert repr(source.column("id").tolist()) == "[0.0, 1.0, nan, 3.0]"
    assert source.column("text").tolist() == ["a", "", None, "b"]
    for test, ids in (("x", "!=", 1), [3]), (("x", "not in", [1]), [1, 3]), (("text", "!=", "a"), [1, 3]):
        assert [row["id"] for row in source.where([test])] == ids


def test_quotes_may_be_ordinary_text(data):
    source = read(data, 'path\ttext\na\t"Hello, she said\nb\t5" nail\n', quoting=csv.QUOTE_NONE)
    assert source.column("text").tolist() == ['"Hello, she said', '5" nail']


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_two_stray_quotes_in_a_tsv_file_never_join_rows_unasked(data, end):
    read(data, end.join(["n\ttext\tage", '0\t"Go\t1', "1\ton\t2", '2\tnow"\t3', "3\tx\t4"]))
    for rows in functools.partial(CsvSource, data), FileLister(data).open_files("b").parse_csv_as_dict:
        with pytest.raises(ValueError, match=r"line 2 of .*whole rows.*QUOTE_NONE"):
            list(rows())
        assert (
            len(list(rows(quoting=csv.QUOTE_NONE))) == 4 and len(list(rows(quoting=csv.QUOTE_MINIMAL))) == 2
        )
    with pytest.raises(ValueError, match="whole rows"):
        list(CsvSource(data, on_error="skip"))


def test_a_ragged_row_is_skipped_alone_and_counted(data):
    source = read(data, "a,b\n0,x\n", 'a,b\n\n1,"x\ny"\n2\n,\n3,x\n4,x,y\n', on_error="skip")
    with DataLoader2(source) as loader:
        assert [row["a"] for row in loader] == [0, 1, 3] and loader.stats().skipped == 2
    assert [row["a"] for row in source.where([("a", ">", 0)])] == [1, 3]


def test_a_ragged_row_stops_any_reading_but_no_look_at_other_rows(data):
    source = read(data, "a,b\n" + "0,x\n" * 5000, "a,b\n1,x\n2\n3,x\n")
    source.build_index()
    assert (len(source), source.fields()) == (5003, {"a": "int64", "b": "string"})
    assert source[-1] == {"a": 3, "b": "x"} and DataLoader2(source).locate(5001)[0][0].index == 1
    for reading in (
        lambda: source[5001],
        lambda: next(iter(source)),
        lambda: next(iter(DataLoader2(source.shuffle().sharding_filter().batch(2).collate()))),
        lambda: next(iter(DataLoader(source, 2))),
        lambda: source.column("a"),
        lambda: source.where([("a", "==", 0)]),
        lambda: source.split_by("a", {"all": 1}, 0),
    ):
        with pytest.raises(ValueError, match=r"Line 3 of .*1\.csv has 1 cells"):
            reading()


@pytest.mark.parametrize("block", [9, 1 << 24])
def test_any_text_gives_the_rows_of_the_streaming_stage(data, monkeypatch, block):
    monkeypatch.setattr(csv_blocks, "BLOCK_BYTES", block)
    draw = random.Random(block)
    cells = [b"a", b"", b" ", b" b", b'5" nail', b'"x,""y"', b'"\n"', b'""', b"\xc3\xa9"]
    for number in range(40):
        widths = draw.choices([0, 1, 2, 3], [1, number % 2, 8, number % 2], k=8)
        lines = [b",".join(draw.choices(cells + [b"\xff"] * (number % 5 == 0), k=width)) for width in widths]
        (path := data / f"{number}.csv").write_bytes(b"\n".join([b"x,y", *lines, b"a,b"]))
        options = {"delimiter": ",", "on_error": "skip", "skipinitialspace": number % 3 == 0}
        streamed = FileLister(path).open_files("b").parse_csv_as_dict(**options)
        assert list(CsvSource(path, **options)) == list(streamed), lines


def test_a_remote_file_is_fetched_once_for_its_index_and_its_rows(data):
    read(data, "a,b\n" + "1,x\n" * 10_000)
    with serving(data) as server:
        assert len(list(CsvSource(server.url + "/0.csv"))) == 10_000 and server.sent < 41_000


def test_a_table_of_pandas_keeps_the_promises(data):
    frame = pd.DataFrame({"id": range(11), "x": [n / 7 for n in range(11)], "flag": True, "text": "a,b"})
    frame[:4].to_csv(data / "a.csv", index=False)
    frame[4:].to_csv(data / "b.csv.gz", index=False)
    for epoch in check_promises(
        lambda: CsvSource(data).shuffle(chunks=2).sharding_filter().batch(4).collate()
    ):
        found = pd.concat(pd.DataFrame(batch) for batch in epoch).sort_values("id")
        assert found.to_dict("records") == frame.to_dict("records")
