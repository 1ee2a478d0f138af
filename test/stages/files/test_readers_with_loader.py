import pytest
from conformance import SERVICES, check_promises

from dataloader2 import DataLoader2, MultiProcessingReadingService
from datapipes.iter import FileLister, IterableWrapper

TWO_SERVICES = {name: SERVICES[name] for name in ("2 threads", "3 processes")}
NUMBERS = list(range(9))
FULL = pytest.mark.full


@pytest.fixture
def folder(tmp_path):
    for file in range(3):
        (tmp_path / f"{file}.csv").write_text("n\n" + "".join(f"{3 * file + n}\n" for n in range(3)))
    return tmp_path


def flat(batches):
    return sorted(int(item) for batch in batches for item in batch)


@pytest.mark.parametrize(
    "parse",
    [
        pytest.param(lambda files: files.readlines(skip_lines=1, return_path=False).map(int), marks=FULL),
        lambda files: files.readlines(return_path=False).map(int, on_error="skip"),
        pytest.param(lambda files: files.parse_csv_as_dict().map(lambda row: row["n"]), marks=FULL),
        pytest.param(lambda files: files.parse_jsonl(on_error="skip"), marks=FULL),
    ],
)
@pytest.mark.slow
def test_parsed_files_keep_the_promises(folder, parse):
    def make():
        files = FileLister(folder).shuffle().sharding_filter(lanes=2).open_files()
        return parse(files).shuffle(buffer_size=3).batch(2)

    assert [flat(epoch) for epoch in check_promises(make, TWO_SERVICES)] == [NUMBERS] * 2


@FULL
def test_a_piped_listing_keeps_the_promises(folder):
    def make():
        files = IterableWrapper([folder]).list_files().sharding_filter().open_files()
        return files.map(lambda item: item[1].read())

    assert check_promises(make, TWO_SERVICES)[0] == [path.read_text() for path in sorted(folder.iterdir())]


@FULL
@pytest.mark.parametrize("shard_first", [True, False])
def test_one_parquet_file_keeps_the_promises(tmp_path, shard_first):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"n": NUMBERS}), tmp_path / "a.parquet", row_group_size=2)

    def make():
        files = FileLister(tmp_path)
        if shard_first:
            rows = files.sharding_filter(lanes=2).read_parquet()
        else:
            rows = files.read_parquet().sharding_filter(lanes=2)
        return rows.map(lambda row: row["n"]).batch(4)

    assert check_promises(make, TWO_SERVICES)[0] == [[0, 1, 4, 5], [2, 3, 6, 7], [8]]


def test_streams_reach_the_training_process_from_one_listing(folder):
    pipe = FileLister(folder).shuffle().sharding_filter().open_files()
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(2, "fork", timeout=30)) as loader:
        first = sorted(stream.read() for _, stream in loader)
        assert first == [path.read_text() for path in sorted(folder.iterdir())]
        (folder / "late.csv").touch()
        assert sorted(stream.read() for _, stream in loader) == first
        assert len(loader) == 3


def test_a_state_is_refused_once_the_folder_has_changed(folder):
    pipe = FileLister(folder).shuffle().sharding_filter()
    with DataLoader2(pipe, seed=0) as loader:
        next(iter(loader))
        state = loader.state_dict()
    (folder / "late.csv").touch()
    with DataLoader2(pipe) as loader, pytest.raises((ValueError, RuntimeError), match="list_files"):
        loader.load_state_dict(state)
        list(loader)
