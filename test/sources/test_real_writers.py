"""Folders that the real datasets, pyarrow, pandas, deltalake and datatrove wrote."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from datapipes import DatasetInfo
from datapipes.iter import CsvSource, JsonlSource, ParquetSource, TokenSource

WRITTEN = Path(__file__).parent / "fixtures" / "writers"
ROWS = [{"id": n, "text": f'é, "{n}"\nmore', "score": n / 4, "lang": ["de", "en"][n % 2]} for n in range(8)]
SOURCES = {"parquet": ParquetSource, "csv": CsvSource, "jsonl": JsonlSource}


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


@pytest.mark.parametrize("form", SOURCES)
def test_the_splits_that_datasets_exports(data, form):
    splits = datasets.Dataset.from_list(ROWS).train_test_split(2, seed=0)
    for name, split in splits.items():
        for number in range(2):
            write = getattr(split.shard(2, number), "to_" + form.removesuffix("l"))
            write(data / f"{name}-{number:05}-of-00002.{form}")
    splits["train"].info.write_to_directory(data)
    assert (DatasetInfo(data).format, DatasetInfo(data).splits) == (form, ["test", "train"])
    for name, split in splits.items():
        assert list(SOURCES[form](data, split=name)) == split.to_list()


def test_a_partitioned_dataset_of_pyarrow_with_its_metadata(data):
    table = pa.Table.from_pylist(ROWS)
    options = {"partitioning_flavor": "hive", "max_rows_per_file": 3, "max_rows_per_group": 2}
    pyarrow.dataset.write_dataset(table, data, format="parquet", partitioning=["lang"], **options)
    for name in "_metadata", "_common_metadata":
        pq.write_metadata(table.schema, data / name)
    assert by_id(ParquetSource(data)) == ROWS
    assert by_id(ParquetSource(data).where([("lang", "==", "en"), ("id", ">", 2)])) == ROWS[3::2]


def test_frames_of_pandas_with_a_gap_a_category_and_an_index(data):
    first = pd.DataFrame({"n": [1, 2], "kind": pd.Categorical(["a", "b"])})
    second = pd.DataFrame({"n": [3, None, 4], "kind": "c"}, index=[7, 2, 9])
    for name, frame in ("a", first), ("b", second):
        frame.to_parquet(data / f"{name}.parquet")
        frame.to_csv(data / f"{name}.csv")
    rows = [{"n": n, "kind": kind} for n, kind in zip([1, 2, 3, None, 4], "abccc")]
    with pytest.raises(ValueError, match=r"__index_level_0__.*columns="):
        len(ParquetSource(data))
    assert list(ParquetSource(data, ["n", "kind"])) == list(CsvSource(data, columns=["n", "kind"])) == rows


def test_a_delta_table_is_read_by_its_live_files():
    with pytest.raises(ValueError, match=r"Delta table.*file_uris\(\)"):
        len(ParquetSource(WRITTEN / "delta"))
    live = [WRITTEN / "delta" / name for name in json.loads((WRITTEN / "delta_live.json").read_text())]
    assert by_id(ParquetSource(live)) == [{"id": n, "lang": ["de", "en"][n % 2]} for n in (0, 1, 3)]


def test_the_documents_and_tokens_of_datatrove():
    for form in "jsonl", "parquet":
        documents = SOURCES[form](WRITTEN / "datatrove" / form).where([("metadata.n", ">", 0)])
        assert [(row["id"], row["text"]) for row in documents] == [(str(n), f"text {n}") for n in (1, 2, 3)]
    windows = TokenSource(WRITTEN / "datatrove/tokens", "uint32", 2)
    assert [window.tolist() for window in windows] == [[1, 2], [3, 70_000]]
