"""Partition folders and large values in Parquet files, against pyarrow's own reading."""

import io
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dataloader2 import DataLoader2
from datapipes._formats import parquet
from datapipes.iter import FileLister, IterableWrapper
from datapipes.testing import assert_resumes
from reading_service import MultiProcessingReadingService


def write(root, folders):
    for number, folder in enumerate(folders):
        (root / folder).mkdir(parents=True)
        pq.write_table(pa.table({"x": [2 * number, 2 * number + 1]}), root / folder / "part.parquet")
    return FileLister(root, "*.parquet", recursive=True)


def by_x(rows):
    return sorted(rows, key=lambda row: row["x"])


@pytest.mark.parametrize(
    "folders",
    [
        ["label=a", "label=b"],
        ["k=1", "k=02", "k=-3"],
        ["k=007", "k=x"],
        ["k=1", "k=3000000000"],
        ["k=1", "k=__HIVE_DEFAULT_PARTITION__"],
        ["a%20b=c%2Fd=e", "a%20b=", "a%20b=[*]"],
        ["year=2024/day=1", "year=2025/day=last"],
        ["year=2024/raw/day=1/more", "year=2025/raw/day=2/more"],
    ],
    ids=str,
)
def test_partition_columns_are_pyarrows(tmp_path, folders):
    files = write(root := tmp_path / "seed=1", folders)
    table = pq.read_table(root)
    assert by_x(files.read_parquet()) == by_x(table.to_pylist())
    assert pa.Table.from_batches(files.read_parquet(batch_size=2)).schema.equals(table.schema)
    assert by_x(files.open_files("b").list_row_groups().read_parquet()) == by_x(table.to_pylist())


def test_partition_columns_can_be_chosen_typed_and_left_out(tmp_path):
    files = write(tmp_path, ["k=01", "k=02"])
    assert assert_resumes(lambda: files.read_parquet(["k"])) == [{"k": 1}] * 2 + [{"k": 2}] * 2
    assert list(next(iter(files.read_parquet(["k", "x"])))) == ["k", "x"]
    assert (
        next(iter(files.read_parquet(["x"]))) == next(iter(files.read_parquet(partitions=False))) == {"x": 0}
    )
    assert next(iter(files.read_parquet(partitions={"k": pa.string()}))) == {"x": 0, "k": "01"}
    with pytest.raises(ValueError, match="recursive=True"):
        list(IterableWrapper([tmp_path]).read_parquet())


def test_a_column_in_the_file_outranks_the_folder(tmp_path):
    assert list(write(tmp_path, ["x=9"]).read_parquet()) == [{"x": 0}, {"x": 1}]


def test_each_worker_gives_the_types_of_the_whole(tmp_path):
    paths = list(write(tmp_path / "seed=1" / "data", ["k=1", "k=x"]))
    pipe = IterableWrapper(paths).sharding_filter().read_parquet()
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(2)) as loader:
        assert by_x(loader) == pq.read_table(tmp_path / "seed=1" / "data").to_pylist()


@pytest.mark.parametrize("values", [["1", "x"], ["7", "007"]])
def test_remote_partitions_that_are_no_distinct_numbers_need_a_type(values):
    pq.write_table(pa.table({"x": [0]}), file := io.BytesIO())
    files = IterableWrapper([(f"s3://bucket/k={k}/a.parquet", file.getvalue()) for k in values])
    with pytest.raises(ValueError, match="partitions="):
        list(files.read_parquet())
    assert [row["k"] for row in files.read_parquet(partitions={"k": pa.string()})] == values


@pytest.mark.parametrize("batch_size", [1, 7, 50, 500])
def test_decoding_fewer_rows_at_once_does_not_show(tmp_path, monkeypatch, batch_size):
    rows = [
        {"s": "ab"[n % 2] * 50, "l": ["c" * 40] * (n % 3), "d": {"t": str(n), "n": n}} for n in range(100)
    ]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet")
    monkeypatch.setattr(parquet, "_BYTES_AT_ONCE", 1000)
    assert list(FileLister(path).read_parquet()) == rows
    batches = [batch.to_pylist() for batch in FileLister(path).read_parquet(batch_size=batch_size)]
    assert batches == [rows[start : start + batch_size] for start in range(0, 100, batch_size)]


@pytest.mark.parametrize("checksum", [False, True])
def test_a_dictionary_is_measured_without_decoding_it(tmp_path, checksum):
    table = pa.table({"s": [f"{n % 300:010}" for n in range(1000)]})
    pq.write_table(table, path := str(tmp_path / "a.parquet"), write_page_checksum=checksum)
    chunk = pq.read_metadata(path).row_group(0).column(0)
    assert parquet._dictionary_size(path, chunk) == (300 * (4 + 10), 300)


def test_leaving_a_file_is_quiet_once_pyarrow_is_torn_down(tmp_path, monkeypatch):
    """At exit, Python sets the names of modules to None before it closes the generators that are left."""
    rows, ignored = iter(write(tmp_path, ["a"]).read_parquet()), []
    next(rows)
    monkeypatch.setattr(sys, "unraisablehook", ignored.append)
    monkeypatch.setattr(pa, "ArrowException", None)
    del rows
    assert not ignored


@pytest.mark.parametrize("stage", ["readlines", "parse_jsonl", "read_from_stream"])
def test_a_stream_that_fails_to_close_reports_its_own_error(stage, monkeypatch):
    class Stubborn(io.BytesIO):
        def close(self):
            if not self.closed:
                super().close()
                raise OSError("cannot close")

    items, ignored = iter(getattr(IterableWrapper([("a", Stubborn(b"1\n2\n"))], deepcopy=False), stage)()), []
    next(items)
    monkeypatch.setattr(sys, "unraisablehook", ignored.append)
    del items
    assert [str(each.exc_value) for each in ignored] == ["cannot close"]
