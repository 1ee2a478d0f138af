import pytest
from reader_helpers import routes

from datapipes._core.graph import walk
from datapipes.iter import FileLister, IterableWrapper, ShardingFilter
from datapipes.testing import assert_resumes

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

ROWS = [{"n": n, "text": str(n)} for n in range(12)]


@pytest.fixture
def path(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet", row_group_size=3)
    return tmp_path / "a.parquet"


def test_rows_batches_and_columns(path):
    assert assert_resumes(lambda: FileLister(path).read_parquet()) == ROWS
    batches = list(FileLister(path).read_parquet(["n"], batch_size=2))
    assert [batch.to_pydict() for batch in batches[:2]] == [{"n": [0, 1]}, {"n": [2]}]
    for files in routes(path, path.read_bytes()):
        assert list(files.sharding_filter().read_parquet()) == ROWS


@pytest.mark.parametrize(
    "spell",
    [
        lambda files: files.sharding_filter().read_parquet(),
        lambda files: files.read_parquet().sharding_filter(),
        lambda files: files.shuffle().sharding_filter().open_files("b").read_parquet(),
        lambda files: files.sharding_filter().shuffle().read_parquet(),
        lambda files: files.open_files("b").read_parquet().sharding_filter(),
        lambda files: files.list_row_groups().sharding_filter().read_parquet(),
    ],
)
def test_one_file_feeds_every_shard_and_is_read_once(path, spell, monkeypatch):
    read, iter_batches = [], pq.ParquetFile.iter_batches

    def spy(file, size, groups, *args, **kwargs):
        read.extend(groups)
        return iter_batches(file, size, groups, *args, **kwargs)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", spy)
    for shard, numbers in enumerate([[0, 1, 2, 6, 7, 8], [3, 4, 5, 9, 10, 11]]):
        pipe = spell(FileLister(path))
        [point] = [stage for stage in walk(pipe) if isinstance(stage, ShardingFilter)]
        point.apply_sharding(2, shard)
        assert sorted(row["n"] for row in pipe) == numbers
    assert sorted(read) == [0, 1, 2, 3]


def test_the_callers_pipes_are_left_alone(path):
    files = FileLister(path).sharding_filter()
    assert list(files.read_parquet()) == ROWS
    assert list(files) == [str(path)]


def test_bad_files_are_named(path):
    with pytest.raises(ValueError, match=r"a\.parquet has no column 'm'.*'text'"):
        list(FileLister(path).read_parquet(["n", "m"]))
    (cut := path.with_name("cut.parquet")).write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"cut\.parquet as Parquet"):
        list(IterableWrapper([cut]).read_parquet())
    files = IterableWrapper([cut, path])
    assert assert_resumes(lambda: files.read_parquet(on_error="skip").sharding_filter()) == ROWS
    pq.write_table(pa.table([[1], [2]], names=["a", "a"]), path)
    with pytest.raises(ValueError, match="repeats the column name 'a'"):
        list(FileLister(path).read_parquet())
