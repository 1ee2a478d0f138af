"""Each rank's share, and what the three policies do when the shares differ."""

import os
import random
from itertools import chain

import numpy as np
import pytest
import torch
import torch.distributed as dist
from rank_helpers import PIPES, Stream, error_of, heard, load, numbers, samples, steps, train_step, trained
from ranks import run_ranks

from dataloader2 import DataLoader2, DistributedReadingService
from datapipes.iter import IterableWrapper
from reading_service._ranks import control


def test_ten_and_seven_batches():
    def job(rank):
        found = {}
        for uneven in ("drop", "pad"):
            for workers in (0, 2):
                pipe = numbers(40).filter(lambda number: number % 2 == 0 or number < 28).batch(2)
                with load(pipe, workers, uneven=uneven) as loader, heard() as warnings:
                    taken = trained(loader)
                    found[uneven, workers] = taken, loader.stats().dropped, loader.stats().padded, warnings
        return found

    first, second = run_ranks(job, 2)
    evens, odds = [[[n, n + 2] for n in range(start, stop, 4)] for start, stop in ((0, 40), (1, 28))]
    evens, odds = [(batch, False) for batch in evens], [(batch, False) for batch in odds]
    for workers in (0, 2):
        assert first["drop", workers][:3] == (evens[:7], 1, 0)
        assert second["drop", workers][:3] == (odds, 0, 0)
        assert first["drop", workers][3] == second["drop", workers][3] == []
        assert first["pad", workers] == (evens, 0, 0, [])
        assert second["pad", workers] == (odds + [([1, 3], True)] * 3, 0, 3, [])


def test_known_lengths_on_four_ranks():
    def job(rank):
        found = {}
        loader = load(numbers(800).batch(10))
        found["len"] = len(loader), len(trained(loader)), len(loader)
        found["keep"] = list(load(numbers(10), uneven="keep"))
        for uneven in ("drop", "pad", "keep"):
            loader = load(numbers(18).batch(2), uneven=uneven)
            with heard() as warnings:
                found[uneven, 18] = len(loader), steps(loader), loader.stats().dropped, warnings
        loader = load(numbers(22).batch(4, drop_last=True))
        found["drop_last"] = len(trained(loader)), loader.stats().dropped
        found["endless"] = list(load(IterableWrapper(range(3)).cycle().sharding_filter().header(2)))
        return found

    found = run_ranks(job, 4)
    assert [each["len"] for each in found] == [(20, 20, 20)] * 4
    assert [each["keep"] for each in found] == [[0, 4, 8], [1, 5, 9], [2, 6], [3, 7]]
    for uneven, lengths, kept in (("drop", [2] * 4, 16), ("pad", [3] * 4, 18), ("keep", [3, 3, 2, 2], 18)):
        stated, taken, dropped, warnings = zip(*(each[uneven, 18] for each in found))
        assert list(stated) == list(map(len, taken)) == lengths
        assert sorted(samples(*taken)) == list(range(kept))
        assert sum(dropped) == 18 - kept
        assert not any(warnings)
    assert [each["drop_last"] for each in found] == [(1, 2), (1, 2), (1, 1), (1, 1)]
    assert [each["endless"] for each in found] == [[0, 1], [1, 2], [2, 0], [0, 1]]


def test_by_default_only_a_pass_for_training_may_lose_samples():
    def job(rank):
        def outcome(pipe, **options):
            loader, taken = load(pipe, uneven=None, **options), []
            return error_of(taken.extend, loader), len(taken), loader.stats().dropped

        nine = IterableWrapper(range(9))
        return {
            "counted": outcome(numbers(9)),
            "voted": outcome(numbers(9).filter(lambda _: True)),
            "split": outcome(numbers(9).batch(4), ranks_per_replica=2, split=True),
            "short batch": outcome(numbers(9).batch(3)),
            "shuffled": outcome(nine.shuffle().sharding_filter()),
            "fullsync": outcome(numbers(9).fullsync()),
        }

    for rank, found in enumerate(run_ranks(job, 2)):
        for name, steps_before in ("counted", 0), ("voted", 4), ("split", 2):
            assert "ValueError" in found[name][0] and "uneven=" in found[name][0], name
            assert found[name][1] == steps_before
        assert found["short batch"] == ("no error", 2, 0)
        assert found["shuffled"] == found["fullsync"] == ("no error", 4, 1 - rank)


def test_ranks_without_the_service_are_refused_unless_their_data_is_divided():
    def job(rank):
        by_hand = numbers(4)
        by_hand.apply_sharding(2, rank)
        sampler = torch.utils.data.DistributedSampler(range(4), shuffle=False)
        with heard() as warnings:
            divided = [
                list(DataLoader2(pipe)) for pipe in (by_hand, IterableWrapper(sampler).sharding_filter())
            ]
        assert divided == [[rank, rank + 2]] * 2 and not warnings
        both = DataLoader2(numbers(4), reading_service=DistributedReadingService(), local=True)
        return error_of(list, DataLoader2(numbers(4))), error_of(list, both)

    for forgotten, both in run_ranks(job, 2):
        assert "DistributedReadingService" in forgotten and "local=True" in forgotten
        assert "Leave one of them out" in both


def test_ranks_compare_the_columns_of_a_dataset_and_share_the_keys_of_its_generators():
    class Own(torch.utils.data.Dataset):
        def __init__(self, ids):
            self.ids, self.cache, self.rng = ids, [None] * len(ids), random.Random()

        def __len__(self):
            return len(self.ids)

        def __getitem__(self, index):
            self.cache[index] = self.ids[index]
            return self.ids[index], self.rng.random()

    def job(rank):
        def loader_of(ids):
            return load(IterableWrapper(Own(ids)).sharding_filter())

        loader, fresh = loader_of(list(range(8))), loader_of(list(range(8)))
        list(loader)
        fresh.load_state_dict(state := loader.state_dict())
        assert list(fresh) == list(loader)
        return error_of(list, loader_of(random.Random(rank).sample(range(8), 8))), state

    (error, state), other = run_ranks(job, 2)
    assert (error, state) == other and "Own.ids has other values" in error


def test_fewer_files_than_ranks():
    def job(rank):
        files = IterableWrapper([[0, 1], [2, 3], [4, 5]]).sharding_filter().flatmap()
        return (
            [error_of(list, load(pipe)) for pipe in (files, numbers(3))],
            [trained(load(pipe.batch(2), uneven="pad")) for pipe in (files, numbers(3))],
            [list(load(pipe.cycle().header(3), uneven="keep")) for pipe in (files, numbers(3))],
            list(load(numbers(0))),
        )

    errors, padded, cycled, empty = zip(*run_ranks(job, 4))
    for error in chain(*errors):
        assert "1 of 4 ranks get no batch, such as rank 3" in error and "fewer files" in error
    assert padded[2:] == ([[([4, 5], False)], [([2], False)]], [[([0, 1], True)], [([0], True)]])
    assert cycled[2:] == ([[4, 5, 4], [2, 2, 2]], [[], []])
    assert empty == ([],) * 4


@pytest.mark.parametrize(
    "uneven", ["pad", *(pytest.param(each, marks=pytest.mark.full) for each in ("drop", "keep"))]
)
def test_each_sample_once_and_the_same_under_every_service(uneven):
    def job(rank):
        found = {}
        for name, (build, _) in PIPES.items():
            services = [{}, {"workers": 2}] + [{"workers": 3, "threads": True}] * (name != "global draws")
            for service in services:
                with load(build(), uneven=uneven, **service) as loader, heard():
                    epochs = [(steps if uneven == "keep" else trained)(loader) for _ in range(2)]
                    assert error_of(len, loader).startswith("TypeError") or len(loader) == len(epochs[0])
                assert found.setdefault(name, epochs) == epochs, (name, service)
        return found

    found = run_ranks(job, 3)
    for name, (_, expected) in PIPES.items():
        epochs = list(zip(*(each[name] for each in found)))
        assert epochs[0] != epochs[1]
        for passes in epochs:
            seen = sorted(number for number, _ in samples(*passes))
            if uneven == "drop":
                assert len(set(seen)) == len(seen) > len(expected) // 2, name
            else:
                assert seen == expected, name
            assert uneven == "keep" or len(set(map(len, passes))) == 1


def test_no_draw_repeats_on_four_workers_two_ranks_and_two_epochs():
    def draw(number):
        return [np.random.random(), random.random(), torch.rand((), dtype=torch.float64).item()]

    def job(rank):
        found = []
        for pipe, shard in (
            (numbers(32).map(draw).batch(2), True),
            (numbers(32).map(draw).shuffle(buffer_size=2).batch(2), True),
            (IterableWrapper(range(16)).map(draw).batch(2), False),
        ):
            with load(pipe, workers=4, shard=shard) as loader:
                found.append(list(chain(*samples(steps(loader), steps(loader)))))
        return found

    for first, second in zip(*run_ranks(job, 2)):
        assert len(set(first + second)) == 2 * 32 * 3


def test_known_lengths_need_no_traffic_per_step_and_a_state_needs_none():
    def job(rank):
        posted, post = [], control.Ballot._post
        control.Ballot._post = lambda *args: posted.append(post(*args))
        counts = []
        for pipe in (numbers(8), numbers(400), numbers(400).filter(lambda _: True)):
            loader = load(pipe)
            for _ in loader:
                if rank == 0:
                    loader.state_dict()
            counts.append(len(posted))
            posted.clear()
        return counts

    for short, long, unknown in run_ranks(job, 2):
        assert short == long < 5 and unknown > 200


def test_seeds_groups_and_own_data(tmp_path):
    def job(rank):
        found = {}
        shuffled = IterableWrapper(range(12)).shuffle().sharding_filter()
        dist.destroy_process_group()
        early = load(shuffled, seed=rank + 5)
        found["no group"] = error_of(list, early)
        dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=rank, world_size=3)
        found["built early"] = list(early), early.initial_seed

        torch.manual_seed(rank)
        unseeded = load(shuffled, seed=None)
        found["unseeded"] = list(unseeded), unseeded.initial_seed

        with heard() as found["local warnings"]:
            local = DataLoader2(numbers(3), local=True)
            found["local"] = [list(local), list(local)] if rank == 0 else None

        pair = dist.new_group([0, 2])
        in_pair = load(numbers(6), group=pair)
        found["group"] = error_of(list, in_pair) if rank == 1 else list(in_pair)
        dist.barrier(dist.new_group())  # the loader's own group has not shifted the names of later ones

        with heard():
            for uneven in ("drop", "pad", "keep"):
                own = IterableWrapper(range(10 * rank, 11 * rank + 2)).batch(1)
                found["own", uneven] = steps(load(own, shard=False, uneven=uneven))
        return found

    found = run_ranks(job, 3)
    assert all("init_process_group" in each["no group"] for each in found)
    for name in ("built early", "unseeded"):
        taken, seeds = zip(*(each[name] for each in found))
        assert sorted(chain(*taken)) == list(range(12)) and len(set(seeds)) == 1
    assert found[2]["built early"][1] == 5
    assert found[0]["local"] == [[0, 1, 2]] * 2
    assert not found[0]["local warnings"]
    assert [found[0]["group"], found[2]["group"]] == [[0, 2, 4], [1, 3, 5]]
    assert "Rank 1 is not in the group" in found[1]["group"]
    assert [samples(each["own", "drop"]) for each in found] == [[0, 1], [10, 11], [20, 21]]
    for uneven, lengths in (("pad", [4, 4, 4]), ("keep", [2, 3, 4])):
        assert [samples(each["own", uneven]) for each in found] == [[0, 1], [10, 11, 12], [20, 21, 22, 23]]
        assert [len(each["own", uneven]) for each in found] == lengths


def long_positions():
    """Its position holds those of 400 lanes, which is more than a ballot has room for."""
    source = IterableWrapper(Stream(range(1000))).shuffle(buffer_size=50)
    return source.sharding_filter(lanes=400).header(30)


def test_abandoned_and_interleaved_passes():
    def job(rank):
        builds = [lambda: numbers(60), lambda: numbers(60).filter(lambda _: True), long_positions]
        whole = [list(load(build())) for build in builds]
        for build, expected in zip(builds, whole):
            loader = load(build())
            for stop in (1, 2, 30):
                loader.set_epoch(1)
                loader.set_epoch(0)
                assert [number for _, number in zip(range(stop), loader)] == expected[:stop]
            assert len(list(loader)) == 30
        assert list(zip(*(load(build()) for build in builds))) == list(zip(*whole))

        outer, inner, taken = load(long_positions()), load(numbers(5), uneven="keep"), []
        for number in outer:
            train_step()
            taken.append(number)
            if len(taken) % 10 == 0:
                assert list(inner) == list(range(rank, 5, 2))
            if len(taken) == 10:
                state = outer.state_dict()
        assert taken == whole[2]
        assert len(state["position"]) > 4 * control.ROOM
        resumed = load(long_positions())
        resumed.load_state_dict(state)
        assert list(resumed) == whole[2][10:]

        errors = []
        for build in builds:  # rank 0 alone leaves its loop, and the next pass is whole all the same
            loader = load(build())
            errors.append(error_of(next if rank == 0 else list, iter(loader)))
            assert len(list(loader)) == 30
        return errors, state

    (first, state), (second, same) = run_ranks(job, 2)
    assert state == same
    assert first == ["no error"] * 3
    assert all("Rank 0 has left this pass" in error for error in second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"uneven": "fill"}, "uneven must be"),
        ({"data_dims": ("dp",)}, "go together"),
        ({"ranks_per_replica": 0}, "at least 1"),
        ({"ranks_per_replica": 2, "split": True, "uneven": "pad"}, "Evaluate without split"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        DistributedReadingService(**options)


def test_without_a_process_group_there_is_one_rank():
    assert "WORLD_SIZE" not in os.environ
    assert list(load(numbers(3))) == [0, 1, 2]
