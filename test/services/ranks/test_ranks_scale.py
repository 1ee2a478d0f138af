"""1,024 ranks of 8 workers over 10^10 samples, by simulation: real ranks, one at a time."""

import json

import numpy as np
import pytest
import torch.distributed as dist
from rank_helpers import heard

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    SequentialReadingService,
    ThreadedReadingService,
)
from datapipes._core.sharding import shard_size
from datapipes._plan.rank_layouts import RankLayouts
from datapipes.iter import IterableWrapper
from reading_service._engine import engine
from reading_service._protocol.placement import RankInfo
from reading_service._ranks import control

TOTAL, RANKS, WORKERS = 10**10, 1024, 8


class Huge:
    def __init__(self):
        self.reads = []

    def __len__(self):
        return TOTAL

    def __getitem__(self, index):
        self.reads.append(index)
        return index


class Echo:
    """A group in which every rank says what this one does."""

    generation = 0

    def __init__(self, purpose, members, timeout):
        self.size = len(members)

    def gather(self, row):
        return self, np.tile(np.frombuffer(row, np.uint8), (self.size, 1))

    def wait(self):
        pass


@pytest.fixture
def as_rank(monkeypatch):
    monkeypatch.setattr(control, "SideGroup", Echo)
    monkeypatch.setattr(control, "default_store", dist.HashStore)
    monkeypatch.setattr(engine, "control_for", control.Control)

    def loader(pipe, rank, ranks, workers=WORKERS):
        service, members = DistributedReadingService(), tuple(range(ranks))
        service._rank_info = lambda: RankInfo(rank, ranks, members=members, everyone=members)
        both = SequentialReadingService(service, ThreadedReadingService(workers))
        return DataLoader2(pipe, reading_service=both, seed=0)

    return loader


def take(loader, count):
    with loader, heard():
        return [number for _, batch in zip(range(count), loader) for number in batch]


def test_start_and_resume_are_arithmetic(as_rank):
    source = Huge()

    def pipe(size):
        return IterableWrapper(source).shuffle().sharding_filter().batch(size)

    order = take(as_rank(pipe(RANKS), 0, 1), 6 + 1)
    for rank in (0, 517, RANKS - 1):
        loader = as_rank(pipe(2), rank, RANKS)
        assert take(loader, 2) == order[rank : 4 * RANKS : RANKS]
    assert len(as_rank(pipe(32), 3, RANKS)) == -(-(TOTAL // RANKS) // 32)
    for rank in (0, 999):
        smaller = as_rank(pipe(3), rank, 1000)
        smaller.load_state_dict(loader.state_dict())
        assert take(smaller, 1) == order[4 * RANKS + rank :: 1000][:3]

    # Near the end of the epoch: the state is put forward by hand, since no test can walk there.
    had = TOTAL // RANKS - 2
    loader._driver.current.positions = lambda: [{"items": (had, had, None)}] * RANKS
    late = loader.state_dict()
    source.reads.clear()
    same, alone = as_rank(pipe(2), 517, RANKS), as_rank(pipe(4096), 0, 1)
    same.load_state_dict(late)
    alone.load_state_dict(late)
    rest = take(alone, 9)
    assert len(set(rest)) == 2 * RANKS and not set(rest) & set(order)
    assert take(same, 9) == rest[517::RANKS]
    assert len(source.reads) == 2 * RANKS + 2
    assert len(json.dumps(late)) < 40 * RANKS


def test_the_state_of_8192_lanes(as_rank):
    pipe = IterableWrapper(Huge()).shuffle().sharding_filter().shuffle(buffer_size=4).batch(2)
    whole = take(as_rank(pipe, 517, RANKS), 20)
    loader = as_rank(pipe, 517, RANKS)
    assert take(loader, 12) == whole[:24] and f"{RANKS * WORKERS}" in loader.explain().replace(",", "")
    assert len(json.dumps(loader.state_dict())) < 40 * RANKS * WORKERS
    resumed = as_rank(pipe, 517, RANKS, workers=3)
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed, 8) == whole[24:]


def test_shares_add_up_after_several_changes():
    choices, layouts, left = np.random.default_rng(0), [], TOTAL
    for ranks in (RANKS, 1000, RANKS):
        assert sum(shard_size(left, rank, ranks) for rank in range(ranks)) == left
        layouts.append(choices.integers(2_000_000, 2_000_050, ranks).tolist())
        left -= sum(layouts[-1])
    assert RankLayouts(layouts).remaining(TOTAL) == left
    first = RankLayouts(layouts).original(np.arange(100_000))
    assert (np.diff(first) > 0).all() and (first // RANKS >= np.array(layouts[0])[first % RANKS]).all()
    assert RankLayouts(layouts).original(np.array([left - 1])).tolist() == [TOTAL - 1]
