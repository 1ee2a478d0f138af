"""The training helpers with the real loader: workers, ranks, and a resume on another world size."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import run_ranks
from regression_task import Clock, loss_of, make_model, make_samples
from torch.nn.parallel import DistributedDataParallel

from dataloader2 import DataLoader2, DistributedReadingService, MultiProcessingReadingService
from dataloader2.training import AdaptiveBatchSize, ShardedOptimizer
from datapipes.iter import IterableWrapper

SAMPLES = make_samples(1205)


def make_pipe(chunk):
    return IterableWrapper(range(len(SAMPLES))).shuffle().sharding_filter().batch(chunk).collate()


def train(adapt, model, optimizer, loader, clock, steps=None):
    """Return the sample numbers of each step."""
    history = []
    for step in adapt.steps(loader):
        optimizer.zero_grad()
        history.append([])
        for numbers in step:
            (loss_of(model, SAMPLES[numbers]) * step.weight).backward()
            history[-1] += numbers.tolist()
        optimizer.step()
        clock.now += 1
        if len(history) == steps:
            break
    return history


def test_with_prefetching_workers_the_order_does_not_depend_on_the_batch_size():
    with DataLoader2(make_pipe(4), seed=0) as loader:
        expected = [torch.cat(list(loader)).tolist() for _ in range(2)]
    clock, model = Clock(), make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    adapt = AdaptiveBatchSize(model, optimizer, 8, 64, (4, 16), decide_every=9, clock=clock)
    with DataLoader2(make_pipe(4), reading_service=MultiProcessingReadingService(2), seed=0) as loader:
        epochs = [train(adapt, model, optimizer, loader, clock) for _ in range(2)]
    assert [[number for step in epoch for number in step] for epoch in epochs] == expected
    assert {8, 16, 32, 64} <= {len(step) for step in epochs[0]}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_everything_resumes_from_two_ranks_to_three_to_one(tmp_path):
    def stage(rank, number, chunk, steps):
        clock, network = Clock(), make_model()
        model = DistributedDataParallel(network) if dist.is_initialized() else network
        optimizer = ShardedOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        adapt = AdaptiveBatchSize(model, optimizer, 8, 48, (2, 16), decide_every=6, clock=clock)
        service = DistributedReadingService() if dist.is_initialized() else None
        with DataLoader2(make_pipe(chunk), reading_service=service, seed=0) as loader:
            state = {"model": network, "optimizer": optimizer.shards(), "adapt": adapt, "loader": loader}
            if number:
                dcp.load(state, checkpoint_id=tmp_path / str(number - 1))
            before = adapt.progress, adapt.noise_scale
            history = train(adapt, model, optimizer, loader, clock, steps)
            dcp.save(state, checkpoint_id=tmp_path / str(number))
        return history, before, (adapt.progress, adapt.noise_scale)

    stages = [run_ranks(stage, 2, 0, 4, 22), run_ranks(stage, 3, 1, 2, 7), [stage(0, 2, 8, None)]]
    numbers = [n for ranks in stages for history, *_ in ranks for step in history for n in step]
    assert sorted(numbers) == list(range(len(SAMPLES)))
    for earlier, later in itertools.pairwise(stages):
        assert all(before == earlier[0][2] for _, before, _ in later)
        assert sum(len(history[-1]) for history, *_ in earlier) == 48
        assert sum(len(history[0]) for history, *_ in later) == 48
