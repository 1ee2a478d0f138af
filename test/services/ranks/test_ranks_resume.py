"""Resuming on the same ranks, and on another number of them."""

import random

import numpy as np
import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rank_helpers import ITEM_PIPES, PIPES, error_of, heard, load, samples, steps
from ranks import run_ranks

from datapipes._plan.rank_layouts import RankLayouts
from datapipes.iter import IterableWrapper


def from_rank_0(value):
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def recorded(loader, epochs=2):
    """Each epoch's steps, and the state before the first step, after each one, and after the loop."""
    taken, states = [[]], [loader.state_dict()]
    for batch in loader:
        taken[0].append((list(batch), loader.is_padding))
        states.append(loader.state_dict())
    states.append(loader.state_dict())
    return taken + [steps(loader) for _ in range(1, epochs)], states


@pytest.mark.parametrize("uneven", [pytest.param("drop", marks=pytest.mark.full), "pad"])
@pytest.mark.parametrize("workers_every", [10, pytest.param(1, marks=pytest.mark.full)])
def test_rank_0s_state_continues_every_rank_from_every_step(uneven, workers_every):
    def job(rank):
        own = IterableWrapper(range(100 * rank, 103 * rank + 7)).shuffle().batch(2)
        pipes = [(build(), True) for build, _ in PIPES.values()] + [(own, False)]
        resumes = 0
        for pipe, shard in pipes:
            with heard(), load(pipe, workers=2, uneven=uneven, shard=shard) as with_workers:
                (first, second), states = recorded(with_workers)
                assert states == from_rank_0(states)
                for step, state in enumerate(states):
                    fresh = load(pipe, seed=9, uneven=uneven, shard=shard)
                    for loader in (fresh, with_workers) if (step - 1) % workers_every == 0 else (fresh,):
                        loader.load_state_dict(state)
                        assert loader.state_dict() == state
                        assert step == len(states) - 1 or steps(loader) == first[step:]
                    assert steps(fresh) == second
                    resumes += 1
        return resumes

    assert min(run_ranks(job, 2)) > 50


def test_keep_resumes_from_each_ranks_own_state():
    def job(rank):
        errors = {}
        for name, (build, _) in PIPES.items():
            (first,), states = recorded(load(build(), uneven="keep"), 1)
            for step in range(1, 4):
                loader = load(build(), uneven="keep")
                loader.load_state_dict(states[step + rank])  # ranks that keep need not be at one step
                assert steps(loader) == first[step + rank :], name
            loader = load(build(), uneven="keep")
            errors[name] = error_of(loader.load_state_dict, from_rank_0(states[2]))
            if name == "indexed":
                assert steps(loader) == first[2:]
        return errors

    errors = run_ranks(job, 2)[1]
    assert errors["indexed"] == "no error"
    assert "only the position of rank 0 of 2" in errors["filtered"]


def leg(rank, builds, states, size, stop, workers=0):
    """Continue each pipeline for `stop` steps, or to its end."""
    found = {}
    for name, build in builds.items():
        with load(build(*size), workers, uneven="pad") as loader:
            if states:
                loader.load_state_dict(states[name])
            taken = [(list(batch), loader.is_padding) for _, batch in zip(range(stop), loader)]
            found[name] = samples(taken), loader.state_dict()
    return found


def states_of(found):
    return {name: state for name, (_, state) in found[0].items()}


def test_two_ranks_then_three_with_another_batch_size_then_one():
    builds = {name: build for name, (build, _) in ITEM_PIPES.items()}
    on_two = run_ranks(leg, 2, builds, None, [3], 2)
    on_three = run_ranks(leg, 3, builds, states_of(on_two), [2], 2, 2)
    on_one = leg(0, builds, states_of(on_three), [5], 99)
    unbroken = leg(0, builds, None, [4], 99)
    for name, (_, expected) in ITEM_PIPES.items():
        seen = sorted(sample for found in (*on_two, *on_three, on_one) for sample in found[name][0])
        assert [number for number, _ in seen] == expected, name
        assert seen == sorted(unbroken[name][0]), "random_map draws the same for each sample"
        assert on_one[name][0]


@pytest.mark.full
def test_any_walk_through_rank_counts_gives_each_sample_once():
    """Groups of the first few ranks stand for the jobs, so one launch makes many moves."""

    def job(rank):
        groups = {count: dist.new_group(list(range(count))) for count in (1, 2, 3, 4)}
        choices, found = random.Random(0), {}
        for name in [*ITEM_PIPES, "lanes", "lanes of known length"]:
            for walk in range(4):
                state, seen = None, found.setdefault((name, walk), [])
                for stop in (choices.randint(1, 2), 1, choices.randint(0, 2), 99):
                    count = choices.randint(1, 4 if name in ITEM_PIPES else 3)
                    size = [choices.randint(1, 4)] * (name in ITEM_PIPES)
                    if rank < count:
                        loader = load(PIPES[name][0](*size), uneven="pad", group=groups[count])
                        if state:
                            loader.load_state_dict(state)
                        if loader.epoch == 0:
                            seen += samples([(b, loader.is_padding) for _, b in zip(range(stop), loader)])
                        state = loader.state_dict()
                    state = from_rank_0(state)
        lanes = load(PIPES["lanes"][0](), group=groups[2])
        if rank < 2:
            next(iter(lanes))
        state = from_rank_0(lanes.state_dict())
        return found, error_of(load(PIPES["lanes"][0]()).load_state_dict, state)

    found, errors = zip(*run_ranks(job, 4))
    for name, walk in found[0]:
        unbroken = sorted(samples(steps(load(PIPES[name][0]()))))
        assert sorted(sample for each in found for sample in each[name, walk]) == unbroken, (name, walk)
    assert all("Use one of [1, 2, 3, 6] ranks" in error for error in errors)


def test_layouts_number_what_is_left_in_order():
    choices = random.Random(0)
    for _ in range(300):
        left = list(range(total := choices.randint(0, 60)))
        layouts = []
        for _ in range(choices.randint(1, 3)):
            ranks = choices.randint(1, 5)
            layouts.append([choices.randint(0, len(left[rank::ranks])) for rank in range(ranks)])
            left = [item for place, item in enumerate(left) if place // ranks >= layouts[-1][place % ranks]]
        assert RankLayouts(layouts).remaining(total) == len(left)
        assert RankLayouts(layouts).original(np.arange(len(left))).tolist() == left


def test_distributed_checkpoint_across_world_sizes(tmp_path):
    def job(rank, source, target, stop):
        loaders = {name: load(PIPES[name][0](), seed=None, uneven="pad") for name in ("filtered", "lanes")}
        if source:
            dcp.load(loaders, checkpoint_id=source)
        found = {
            name: samples([(batch, loader.is_padding) for _, batch in zip(range(stop), loader)])
            for name, loader in loaders.items()
        }
        dcp.save(loaders, checkpoint_id=target)
        return found

    found = run_ranks(job, 2, None, tmp_path / "a", 2) + run_ranks(job, 3, tmp_path / "a", tmp_path / "b", 99)
    for name in ("filtered", "lanes"):
        assert sorted(number for each in found for number, _ in each[name]) == PIPES[name][1]
