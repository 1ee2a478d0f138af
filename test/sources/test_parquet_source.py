"""ParquetSource gives pyarrow's rows, and the batches that torch collates from them."""

import datetime
import decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from source_helpers import serving
from torch.utils.data import default_collate

from dataloader2 import DataLoader2
from datapipes.iter import ParquetSource
from datapipes.testing import same

N = 11
COLLATING = {
    "id": pa.array(range(N), pa.int8()),
    "text": [f"é{n}" for n in range(N)],
    "single": pa.array([n / 7 for n in range(N - 1)] + [float("nan")], pa.float32()),
    "flag": [n % 3 == 0 for n in range(N)],
    "pair": [[n, -n] for n in range(N)],
    "large": pa.array([2**63 - 1 - n for n in range(N)], pa.uint64()),
    "kind": pa.array(["ab"[n % 2] for n in range(N)]).dictionary_encode(),
    "inner": [{"x": n / 2, "raw": bytes(n)} for n in range(N)],
}
OTHERS = {
    "maybe": [None if n == 9 else n for n in range(N)],
    "day": [datetime.date(2020, 1, n + 1) for n in range(N)],
    "time": pa.array(range(N), pa.timestamp("us", "UTC")),
    "money": [decimal.Decimal(n) / 4 for n in range(N)],
    "ragged": [list(range(n)) for n in range(N)],
    "huge": pa.array([2**64 - 1 - n for n in range(N)], pa.uint64()),
    "nothing": pa.nulls(N),
}


def write(folder, columns):
    table = pa.table(columns)
    for number, part in enumerate([table[:7], table[:0], table[7:]]):
        pq.write_table(part, folder / f"{number}.parquet", row_group_size=3)
    return table.to_pylist()


def typed(rows):
    return [[(name, type(value), repr(value)) for name, value in row.items()] for row in rows]


@pytest.mark.parametrize("ranges", [True, False])
def test_rows_are_those_of_pyarrow(data, ranges):
    rows = write(data, {**COLLATING, **OTHERS})
    assert len(ParquetSource(data)) == N and typed(ParquetSource(data)) == typed(rows)
    assert typed(sorted(ParquetSource(data).shuffle(), key=lambda row: row["id"])) == typed(rows)
    with serving(data, ranges) as server:
        chosen = ParquetSource(server.url + "/{0..2}.parquet", ["maybe", "inner", "id"])
        assert typed(chosen) == typed({name: row[name] for name in ("maybe", "inner", "id")} for row in rows)


@pytest.mark.parametrize("columns", [None, ["id"], ["flag", "single", "id"], ["text", "id"]])
@pytest.mark.parametrize("size", [1, 4, N])
def test_a_whole_batch_is_what_torch_collates(data, columns, size, monkeypatch):
    rows = [{name: row[name] for name in columns or row} for row in write(data, COLLATING)]
    monkeypatch.setattr(ParquetSource, "_select", lambda *_: None)  # no row is loaded alone
    batches = list(DataLoader2(ParquetSource(data, columns).shuffle().batch(size).collate(), seed=1))
    assert sorted(n for batch in batches for n in batch["id"].tolist()) == list(range(N))
    for batch in batches:
        expected = default_collate([rows[n] for n in batch["id"].tolist()])
        assert list(batch) == list(expected) and same(batch, expected)


@pytest.mark.parametrize("column", OTHERS)
def test_what_torch_cannot_collate_is_an_error_that_names_the_column(data, column):
    write(data, {"id": range(N), column: OTHERS[column]})
    with pytest.raises((TypeError, RuntimeError, ValueError, OverflowError)) as caught:
        list(DataLoader2(ParquetSource(data).batch(N).collate()))
    assert repr(column) in " ".join(caught.value.__notes__)


def test_a_column_has_the_type_that_fits_it_in_all_files(data):
    kinds = pa.array(["a"]).dictionary_encode()
    pq.write_table(pa.table({"x": [1700000001], "kind": kinds, "note": pa.nulls(1)}), data / "0.parquet")
    pq.write_table(
        pa.table({"kind": pa.array(["b"], pa.large_string()), "x": [0.5], "note": ["c"]}), data / "1.parquet"
    )
    rows = [{"x": 1700000001.0, "kind": "a", "note": None}, {"x": 0.5, "kind": "b", "note": "c"}]
    assert typed(ParquetSource(data)) == typed(rows)
    (batch,) = DataLoader2(ParquetSource(data, ["x"]).batch(2).collate())
    assert batch["x"].tolist() == ParquetSource(data).column("x").tolist() == [1700000001, 0.5]
    assert list(ParquetSource(data).where([("note", "==", "c")])) == rows[1:]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"id": [1], "x": ["a"]}, r"1\.parquet and .*0\.parquet are not one table.* x "),
        ({"id": [1]}, r"0\.parquet has the column 'x', and .*1\.parquet does not.*\['id'\]"),
        ({"id": [1], "x": [2**60 + 1]}, r"'x' is double in other files.*1\.parquet"),
    ],
)
def test_files_that_are_not_one_table_are_refused(data, other, message):
    pq.write_table(pa.table({"id": [0], "x": [0.5]}), data / "0.parquet")
    pq.write_table(pa.table(other), data / "1.parquet")
    with pytest.raises(ValueError, match=message):
        list(ParquetSource(data))
    assert list(ParquetSource(data, ["id"])) == [{"id": 0}, {"id": 1}]


def test_partitions_stay_apart_and_come_by_any_spelling_of_the_files(data):
    for speaker in "007", "7":
        (folder := data / f"speaker={speaker}" / "take").mkdir(parents=True)
        pq.write_table(pa.table({"x": [1]}), folder / "a.parquet")
    for paths in data, data / "**/*.parquet", sorted(data.rglob("*.parquet")):
        assert ParquetSource(paths).column("speaker").tolist() == ["007", "7"]
        assert list(ParquetSource(paths, ["speaker"])) == [{"speaker": "007"}, {"speaker": "7"}]
    assert list(ParquetSource(data / "*=7/*/*.parquet")) == [{"x": 1, "speaker": 7}]


def test_a_filter_fetches_only_the_columns_and_row_groups_that_may_pass(data):
    noise = np.random.default_rng(0).bytes
    for lang in "de", "en":
        (data / f"lang={lang}").mkdir()
        clips = [{"n": n, "sound": noise(300_000)} for n in range(8)]
        table = pa.table({"clip": clips, "key": [bytes([n]) + noise(2000) for n in range(8)]})
        pq.write_table(table, data / f"lang={lang}/a.parquet", row_group_size=2, write_statistics=["key"])
    with serving(data) as server:
        source = ParquetSource([f"{server.url}/lang={lang}/a.parquet" for lang in ("de", "en")], ["key"])
        len(source)
        server.fetches.clear()
        server.sent = 0
        chosen = source.where([("lang", "==", "en"), ("key", ">=", b"\6"), ("clip.n", "!=", 6)])
        assert chosen.column("clip.n").tolist() == [7] and [row["key"][0] for row in chosen] == [7]
        assert (
            set(server.fetches) == {"lang=en/a.parquet"} and server.sent < 17_000
        )  # one group's keys, twice


def test_statistics_never_hide_a_row_that_passes(data):
    table = pa.table({"id": range(6), "x": [1.0, float("nan"), 1.0, None, 2.0, 3.0]})
    pq.write_table(table, data / "a.parquet", row_group_size=2)
    x = pc.field("x")
    for test in x != 1, ~(x < 3), ~x.isin([1.0]), x.is_nan(), x.is_null(nan_is_null=True), x > 2:
        assert ParquetSource(data).where(test).column("id").tolist() == table.filter(test)["id"].to_pylist()


def test_nulls_and_rows_of_many_chunks_come_in_any_order(data, monkeypatch):
    monkeypatch.setattr("datapipes._formats.parquet._BYTES_AT_ONCE", 500)
    values = {"i": int, "f": float, "b": bool, "s": str, "raw": bytes, "list": lambda n: [n]}
    rows = [
        {f"{name}{step}": make(n) if n % step else None for step in (2, 3) for name, make in values.items()}
        for n in range(300)
    ]
    pq.write_table(pa.Table.from_pylist(rows), data / "a.parquet", row_group_size=70)
    picks = np.random.default_rng(0).integers(0, 300, 2000)
    assert typed(ParquetSource(data).select(picks)) == typed(rows[n] for n in picks)


def test_partition_columns_are_those_of_pyarrow_here_and_remotely(data):
    table = pa.table({"id": range(4), "year": [2020, 2021, 2020, 7], "label": ["a/b", "1", None, "1"]})
    pq.write_to_dataset(table, root := data / "run=3", ["year", "label"])
    by_id = {"key": lambda row: row["id"]}
    assert typed(sorted(ParquetSource(root), **by_id)) == typed(table.to_pylist())
    assert sorted(row["year"] for row in ParquetSource(root, ["year"])) == [7, 2020, 2020, 2021]
    with serving(root) as server:
        paths = [str(path.relative_to(root)).replace("%", "%25") for path in root.rglob("*.parquet")]
        urls = [f"{server.url}/{path}" for path in paths if "%" not in path]
        assert sorted(row["year"] for row in ParquetSource(urls)) == [7, 2020, 2021]


def test_only_the_chosen_columns_of_a_remote_file_are_fetched(data):
    noise = np.random.default_rng(0).bytes
    pq.write_table(pa.table({"id": range(8), "blob": [noise(10**5) for _ in range(8)]}), data / "a.parquet")
    with serving(data) as server:
        assert [row["id"] for row in ParquetSource(server.url + "/a.parquet", ["id"])] == list(range(8))
        assert server.sent < 10**5


def test_a_missing_column_is_an_error_before_the_first_row(data):
    pq.write_table(pa.table({"x": [1], "y": [1]}), data / "0.parquet")
    pq.write_table(pa.table({"x": [1]}), data / "1.parquet")
    with pytest.raises(ValueError, match=r"1\.parquet has no column 'y'"):
        len(ParquetSource(data, ["y"]))
    with pytest.raises(ValueError, match="columns must be a list"):
        ParquetSource(data, "x")


def test_a_value_that_python_cannot_hold_is_named_or_skipped_alone(data):
    days = pa.array([0, 2**30, 1], pa.int32()).cast(pa.date32())
    pq.write_table(pa.table({"id": range(3), "day": days}), data / "a.parquet")
    with pytest.raises(ValueError, match="The column 'day'") as caught:
        list(DataLoader2(ParquetSource(data).batch(3).collate()))
    assert f"row 1 of {data}/a.parquet" in caught.value.__notes__[0]
    assert [row["id"] for row in ParquetSource(data, on_error="skip")] == [0, 2]


def test_a_damaged_or_huge_file_is_named(data):
    path = data / "a.parquet"
    pq.write_table(pa.table({"x": range(1000)}), path, write_page_checksum=True, compression=None)
    with pytest.raises(ValueError, match=r"a\.parquet.*max_size"):
        list(ParquetSource(data, max_size=1000))
    whole = path.read_bytes()
    for spoiled in whole[:-9], whole[:500] + b"\xff" + whole[501:]:
        path.write_bytes(spoiled)
        with pytest.raises(ValueError, match=r"Cannot read .*a\.parquet as Parquet"):
            list(ParquetSource(data, on_error="skip"))
