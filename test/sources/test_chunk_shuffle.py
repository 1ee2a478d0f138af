"""`shuffle(chunks=S)` is a permutation that reads S chunks at a time."""

import gzip
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ranks import run_ranks
from source_helpers import serving

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from dataloader2.adapter import Shuffle
from datapipes._random.chunk_order import ChunkOrder
from datapipes.iter import IterableWrapper, JsonlSource


def order_of(sizes, streams, key):
    return ChunkOrder(np.array(sizes, np.int64), streams, key)(np.arange(sum(sizes)))


def write(folder, files, lines, pack=bytes):
    for number in range(files):
        text = "".join(f"{number * lines + line:99}\n" for line in range(lines))
        (folder / f"{number}.jsonl").write_bytes(pack(text.encode()))
    return folder


@given(st.lists(st.integers(0, 40), max_size=12), st.integers(1, 50), st.integers(0, 2**64 - 1))
def test_each_stream_finishes_a_chunk_before_the_next(sizes, streams, key):
    order = order_of(sizes, streams, key)
    assert sorted(order) == list(range(sum(sizes)))
    chunks = np.repeat(np.arange(len(sizes)), sizes)[order]
    end_to_end = np.concatenate([chunks[stream::streams] for stream in range(streams)])
    assert np.count_nonzero(np.diff(end_to_end)) == max(np.count_nonzero(sizes) - 1, 0)


def test_the_order_is_pinned():
    assert order_of([5, 0, 3, 6], 3, 1).tolist() == [10, 13, 2, 12, 4, 5, 11, 3, 6, 9, 0, 7, 8, 1]
    places = ChunkOrder(np.array([10**12, 7, 3 * 10**9]), 64, 2**64 - 1)(np.array([0, 1, 10**12]))
    assert places.tolist() == [1000637518850, 674489192334, 492925876272]


def test_all_orders_of_a_small_chunk_are_about_as_likely():
    seen = Counter(map(tuple, order_of([4] * 4800, 1, 0).reshape(-1, 4) % 4))
    assert len(seen) == 24 and 140 < min(seen.values()) <= max(seen.values()) < 260
    inside = order_of([10_000], 1, 0)
    assert abs(np.corrcoef(inside[:-1], inside[1:])[0, 1]) < 0.04
    assert abs(np.corrcoef(inside, np.arange(10_000))[0, 1]) < 0.04


def test_it_sees_through_map_and_concat_and_can_be_switched_off(data):
    source = JsonlSource(write(data, 3, 4))
    pipe = source.map(lambda n: n + 12).concat(source).shuffle(chunks=2)
    files = [number // 4 for number in DataLoader2(pipe, seed=0)]
    assert sorted(files) == sorted(list(range(6)) * 4) and len(set(files[:8])) == 2
    assert list(DataLoader2(pipe, Shuffle(False))) == [*range(12, 24), *range(12)]


def test_it_refuses_what_has_no_chunks(data):
    source = JsonlSource(write(data, 1, 4))
    for make, words in [
        (lambda: IterableWrapper([1]).shuffle(chunks=2), r"IterableWrapper\(list\) has none"),
        (lambda: source.batch(2).shuffle(chunks=2), "right after the source"),
        (lambda: source.filter(bool).shuffle(chunks=2), "may drop some"),
        (lambda: source.shuffle(chunks=2, buffer_size=2), "not both"),
        (lambda: source.shuffle(chunks=0), "at least 1"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            list(make())


@pytest.mark.filterwarnings("error")
def test_a_shuffle_that_would_thrash_the_cache_is_told_the_fix(data, monkeypatch):
    monkeypatch.setenv("DATAPIPES_CACHE_SIZE", "5kB")
    assert len(list(JsonlSource(write(data, 10, 10)).shuffle())) == 100  # plain files need no cache
    source = JsonlSource(write(data, 10, 10, gzip.compress))
    for read in list, lambda pipe: list(DataLoader2(pipe)):
        for chunks in None, 8:
            with pytest.warns(UserWarning, match=r"Use shuffle\(chunks=2\), or raise DATAPIPES_CACHE_SIZE"):
                assert sorted(read(source.shuffle(chunks=chunks))) == list(range(100))
        assert sorted(read(source.shuffle(chunks=2))) == list(range(100))


def one_epoch(rank, urls):
    service = SequentialReadingService(DistributedReadingService(), MultiProcessingReadingService(2, "fork"))
    pipe = JsonlSource(urls).shuffle(chunks=2).sharding_filter().batch(4)
    with DataLoader2(pipe, reading_service=service, seed=0) as loader:
        return [number for batch in loader for number in batch]


@pytest.mark.full
def test_ranks_and_workers_share_one_fetch_of_each_chunk(data, cache, monkeypatch):
    files, lines = 60, 200
    monkeypatch.setenv("DATAPIPES_CACHE_SIZE", str(limit := files * lines * 100 // 10))
    JsonlSource(write(data, files, lines)).build_index()
    with serving(data) as server:
        first, second = run_ranks(one_epoch, 2, server.url + "/{0..59}.jsonl")
    assert sorted(first + second) == list(range(files * lines))
    assert {n // lines for n in first}.isdisjoint(n // lines for n in second)
    sampled = 2 * 16  # each rank reads a little of so many files, for the identity of the data
    assert sum(server.fetches[f"{n}.jsonl"] for n in range(files)) <= 1.2 * files + sampled
    assert sum(path.stat().st_size for path in (cache / "chunks").iterdir()) <= limit
