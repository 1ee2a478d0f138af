"""`get_worker_info()` tells a source that splits itself its lane, and tells nobody else."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import get_worker_info

from dataloader2 import DataLoader2, MultiProcessingReadingService, ThreadedReadingService
from datapipes.iter import HuggingFaceHubReader, IterableWrapper


def own_share(length):
    info = get_worker_info()
    return range(length) if info is None else range(info.id, length, info.num_workers)


class Splits(torch.utils.data.IterableDataset):
    def __init__(self, length, before=lambda: None):
        self.length, self.before = length, before

    def __iter__(self):
        self.before()
        yield from own_share(self.length)


def test_threads_are_inside_their_sources_together_and_others_see_no_worker():
    inside, seen = threading.Barrier(3, timeout=20), []

    def wait_twice():
        inside.wait()
        inside.wait()

    def look():
        inside.wait()
        seen.extend([list(Splits(10)), list(DataLoader2(Splits(10)))])
        inside.wait()

    onlooker = threading.Thread(target=look)
    onlooker.start()
    pipe = IterableWrapper(Splits(8, wait_twice), sharded=True)
    with DataLoader2(pipe, reading_service=ThreadedReadingService(2)) as loader:
        assert list(loader) == list(range(8))
    onlooker.join()
    assert seen == [list(range(10))] * 2


def test_a_thread_stuck_in_a_source_holds_up_no_other_loader():
    release = threading.Event()
    stuck = IterableWrapper(Splits(4, lambda: release.wait(60)), sharded=True)
    try:
        with pytest.raises(TimeoutError):
            list(DataLoader2(stuck, reading_service=ThreadedReadingService(1, timeout=0.2)))
        assert get_worker_info() is None
        pipe = IterableWrapper(Splits(6), sharded=True)
        assert list(DataLoader2(pipe, reading_service=ThreadedReadingService(2, timeout=20))) == [*range(6)]
    finally:
        release.set()


class AsksOnAThread:
    def __iter__(self):
        with ThreadPoolExecutor(1) as pool:
            yield from pool.submit(own_share, 9).result()


@pytest.mark.parametrize("service", [ThreadedReadingService(3), MultiProcessingReadingService(3, "fork")])
def test_a_thread_that_the_source_starts_sees_its_lane(service):
    with DataLoader2(IterableWrapper(AsksOnAThread(), sharded=True), reading_service=service) as loader:
        assert list(loader) == list(range(9))


def test_workers_of_torchs_loader_inside_a_source_see_themselves():
    inner = torch.utils.data.DataLoader(Splits(6), None, num_workers=2, multiprocessing_context="fork")
    assert list(DataLoader2(IterableWrapper(inner, sharded=True))) == list(range(6))


def under_torch(pipe):
    return list(torch.utils.data.DataLoader(pipe, None, num_workers=2, multiprocessing_context="fork"))


def test_under_torchs_loader_a_source_is_divided_once():
    assert under_torch(IterableWrapper(Splits(20)).map(abs).sharding_filter()) == list(range(20))
    assert under_torch(IterableWrapper(Splits(20))) == list(range(20))


def test_a_hugging_face_reader_gives_every_row_under_torchs_loader(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(pytest.importorskip("datasets").config, "HF_HUB_OFFLINE", True)
    files = [tmp_path / "0.jsonl", tmp_path / "1.jsonl"]
    for number, path in enumerate(files):
        path.write_text("".join(f'{{"n": {10 * number + n}}}\n' for n in range(10)))
    reader = HuggingFaceHubReader("json", data_files=list(map(str, files)), cache_dir=str(tmp_path / "cache"))
    assert [row["n"] for row in under_torch(reader.sharding_filter())] == list(range(20))
