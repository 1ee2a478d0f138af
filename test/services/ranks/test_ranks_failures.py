"""Ranks that disagree are refused, and one rank's failure is raised on all."""

import os
import random
import time

import torch.distributed as dist
from rank_helpers import Stream, error_of, load, numbers, train_step
from ranks import run_ranks

from dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    SequentialReadingService,
    ThreadedReadingService,
)
from datapipes.iter import IterableWrapper


def fails_at(bad):
    def check(number):
        if number == bad:
            raise KeyError(f"sample {number} é\n" + "x" * 5000)
        return number

    return check


def test_ranks_that_disagree_are_refused_before_any_batch():
    def job(rank):
        order = random.Random(rank).sample(range(100), 100)
        other_epoch, restored = load(numbers(8)), load(numbers(8))
        other_epoch.set_epoch(rank)
        next(iter(begun := load(numbers(8))))
        if rank:
            restored.load_state_dict(begun.state_dict())
        loaders = {
            "10 items against 11": load(numbers(10 + rank)),
            "another order": load(IterableWrapper(order).sharding_filter()),
            "item 0 of": load(IterableWrapper(Stream(order)).sharding_filter()),
            "disagree about item": load(IterableWrapper(Stream(order)).sharding_filter(), uneven="keep"),
            "Two ranks": load(IterableWrapper(Stream(order)).sharding_filter().batch(2).unbatch(), workers=1),
            "batch(2) against": load(numbers(8).batch(2 + rank)),
            "header(4)": load(IterableWrapper(range(9)).header(4 + rank).sharding_filter()),
            "the epoch": other_epoch,
            "restored position": restored,
            "distributed settings": load(numbers(8), uneven=["drop", "pad"][rank]),
            "number of lanes": load(numbers(8).batch(2).unbatch(), workers=rank + 1, threads=True),
            "needs a sharding point": load(IterableWrapper(range(8))),
            "cannot share": load(IterableWrapper(range(8)).sharding_filter(lanes=3)),
        }
        errors = {message: error_of(next, iter(loader)) for message, loader in loaders.items()}
        return errors, list(load(numbers(4)))

    for rank, (errors, afterwards) in enumerate(run_ranks(job, 2)):
        for message, error in errors.items():
            assert message in error
        assert afterwards == [rank, rank + 2]


def test_a_failure_is_raised_on_all_ranks_at_the_same_step():
    def job(rank):
        found = {}
        for bad in (1, 10):
            known = numbers(12).map(fails_at(bad))
            cases = {
                "known": load(known),
                "known, workers": load(known, workers=1),
                "unknown": load(known.filter(lambda _: True), uneven="pad"),
                "lanes": load(known.batch(1).unbatch(), workers=1),
            }
            for name, loader in cases.items():
                taken = []

                def train(loader=loader, taken=taken):
                    for number in loader:
                        train_step()
                        taken.append(number)

                found[name, bad] = error_of(train), len(taken), loader.state_dict()
                loader.shutdown()
        found["no collective", 4] = error_of(list, load(numbers(12).map(fails_at(4)))), 1, None
        found["keep", 1] = error_of(list, load(numbers(12).map(fails_at(1)), uneven="keep")), 0, None
        return found

    first, failing, third = run_ranks(job, 3)
    for case, (error, taken, state) in failing.items():
        assert error.startswith("KeyError") and taken == case[1] // 3
        for other in (first, third):
            assert f"rank 1 raised KeyError: 'sample {case[1]}" in other[case][0]
            assert other[case][1:] == (taken, state)


def test_a_failure_before_the_first_step_or_under_keep_reaches_the_others():
    class Picky(Stream):
        def set_epoch(self, epoch):
            if dist.get_rank() == 1:
                raise OSError("no such epoch")

    def job(rank):
        endless = IterableWrapper(range(8)).cycle().sharding_filter().map(fails_at(5))
        errors = [
            error_of(list, load(IterableWrapper(Picky([1, 2])).sharding_filter())),
            error_of(sum, load(endless, uneven="keep")),
        ]
        if rank == 1:

            def refuse():
                raise OSError("no more processes")

            os.fork = refuse
        return [*errors, error_of(list, load(numbers(8).map(abs), workers=1))]

    first, failing = run_ranks(job, 2)
    for theirs, own, text in zip(first, failing, ("no such epoch", "sample 5", "no more processes")):
        assert text in own and "rank 1" not in own
        assert text in theirs and "rank 1" in theirs


def test_a_rank_that_never_comes_is_a_time_out():
    def job(rank):
        errors = []
        for alone in (0, 1):
            if rank == alone:
                errors.append(error_of(list, load(numbers(4), timeout=0.5)))
            dist.barrier()
        # What the two attempts left in the store, as a crashed job would, misleads nobody.
        return errors, list(load(numbers(4), timeout=0.5))

    for rank, ((error,), afterwards) in enumerate(run_ranks(job, 2)):
        assert "All ranks must iterate a distributed loader together" in error
        assert afterwards == [rank, rank + 2]


def test_the_time_out_of_workers_spares_a_wait_for_ranks_and_tells_them_of_a_stuck_one():
    class Sticks(Stream):
        def set_epoch(self, epoch):
            time.sleep(30 * epoch * dist.get_rank())

    def job(rank):
        service = SequentialReadingService(
            DistributedReadingService(), ThreadedReadingService(1, timeout=0.4)
        )
        with DataLoader2(IterableWrapper(Sticks(range(4))).sharding_filter(), None, service) as loader:
            time.sleep(0.8 * rank)
            return list(loader), error_of(list, loader)

    (first, told), (second, stuck) = run_ranks(job, 2)
    assert (first, second) == ([0, 2], [1, 3])
    assert "rank 1" in told and "time-out" in told and "in set_epoch" in stuck
