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
    def __init__(self, pool=None):
        self.ask = pool and (lambda: pool.submit(own_share, 9).result())

    def __iter__(self):
        with ThreadPoolExecutor(1) as pool:
            yield from self.ask() if self.ask else pool.submit(own_share, 9).result()


def test_a_thread_that_the_source_starts_sees_the_only_lane_of_its_process():
    service = MultiProcessingReadingService(3, "fork", timeout=30, persistent_workers=True)
    with DataLoader2(IterableWrapper(AsksOnAThread(), sharded=True), reading_service=service) as loader:
        assert list(loader) == list(loader) == list(range(9))


@pytest.mark.parametrize("running_before", [False, True])
def test_where_lanes_share_a_process_such_a_thread_is_an_error(running_before):
    start = threading.Thread.start
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        pipe = IterableWrapper(AsksOnAThread(pool if running_before else None), sharded=True)
        loader = DataLoader2(pipe, reading_service=ThreadedReadingService(3, timeout=30))
        with loader, pytest.raises(RuntimeError, match="Call it in __iter__"):
            next(iter(loader))
    assert (
        threading.Thread.start is start
        and start.__module__ == "threading"
        and not hasattr(start, "__wrapped__")
    )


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
