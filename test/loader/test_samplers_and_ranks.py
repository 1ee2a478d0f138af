"""torch's samplers in pipes, and under `dataloader2.DataLoader` on real ranks."""

import itertools

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from drop_in_helpers import plain, seeded
from ranks import run_ranks
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler
from torch.utils.data import DataLoader as TorchLoader

from dataloader2 import DataLoader, DataLoader2, DistributedReadingService, MultiProcessingReadingService
from datapipes.iter import IterableWrapper, Sampler


def test_a_sampler_stage_takes_any_of_torchs_samplers_or_their_classes():
    data, weights = list("abcdef"), [0, 1, 2, 3, 4, 5]
    expected = list(WeightedRandomSampler(weights, 9, generator=seeded(0)))
    assert list(Sampler(data, WeightedRandomSampler, (weights, 9), {"generator": seeded(0)})) == expected
    assert list(Sampler(data, WeightedRandomSampler(weights, 9, generator=seeded(0)))) == expected
    layout = {"num_replicas": 2, "rank": 1}
    assert list(Sampler(data, DistributedSampler, None, layout)) == list(DistributedSampler(data, **layout))
    assert sorted(Sampler(data, RandomSampler)) == list(range(6))


def test_weighted_sampling_in_a_pipe_is_the_same_on_workers_and_resumes():
    pipe = Sampler(range(9), WeightedRandomSampler, (range(9), 30)).sharding_filter().batch(4)
    loader = DataLoader2(pipe, seed=0)
    batches = iter(loader)
    next(batches)
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(2)) as resumed:
        resumed.load_state_dict(loader.state_dict())
        assert list(resumed) == list(batches)


def test_a_worker_init_fn_for_torch_is_refused_with_the_fix():
    with pytest.raises(TypeError, match=r"worker_init_fn=<lambda> takes one argument.*worker_info.worker_id"):
        MultiProcessingReadingService(2, worker_init_fn=lambda worker_id: None)


def on_a_rank(rank, folder):
    for sampler in DistributedSampler(range(8)), BatchSampler(DistributedSampler(range(8)), 2, False):
        for pipe in IterableWrapper(sampler), IterableWrapper(sampler).sharding_filter():
            with pytest.raises(ValueError, match=r"has a DistributedSampler.*shard=False"):
                list(DataLoader2(pipe, reading_service=DistributedReadingService()))
        assert list(DataLoader2(pipe, reading_service=DistributedReadingService(shard=False))) == list(
            sampler
        )

    pipe = IterableWrapper(range(20)).shuffle().sharding_filter()
    ours, torchs = (plain(list(cls(pipe, 2, generator=seeded(rank)))) for cls in (DataLoader, TorchLoader))
    assert ours == torchs

    def divided():
        return DataLoader(range(40), 3, sampler=DistributedSampler(range(40)))

    def own():
        return DataLoader(range(40), 3, True, generator=seeded(rank))

    for make, key in (divided, "all"), (own, f"rank {rank}"):
        loader, resumed = make(), make()
        loader.set_epoch(1)
        list(itertools.islice(batches := iter(loader), 2))
        checkpoint.save({key: loader}, checkpoint_id=folder / make.__name__)
        checkpoint.load({key: resumed}, checkpoint_id=folder / make.__name__)
        assert plain(list(resumed)) == plain(list(batches))
    dist.all_gather_object(states := [None, None], loader.state_dict())
    with pytest.raises(ValueError, match=f"saved by rank {1 - rank} of 2, and this is rank {rank}"):
        own().load_state_dict(states[1 - rank])


@pytest.mark.slow
def test_samplers_and_states_on_two_ranks(tmp_path):
    run_ranks(on_a_rank, 2, tmp_path)
