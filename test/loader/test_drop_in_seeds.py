"""The generators that a map-style dataset draws from: held ones, and those that the user seeds."""

import itertools
import random

import numpy as np
import pytest
import torch
from drop_in_helpers import Numbers, global_draws, plain, seed_everything, seeded
from torch.utils.data import get_worker_info

from dataloader2 import DataLoader

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


class Noise:
    def __init__(self, seed):
        self.generators = [np.random.default_rng(seed), np.random.RandomState(seed), random.Random(seed)]

    def __call__(self):
        return [each.random() for each in self.generators]


class Augmented(Numbers):
    def __init__(self, seed=None):
        super().__init__(12)
        self.transforms = {"noise": Noise(seed)}

    def __getitem__(self, index):
        return self.transforms["noise"]()


class ReseedsEachEpoch(Augmented):
    def set_epoch(self, epoch):
        self.transforms["noise"] = Noise(epoch)


def new_generators(_):
    get_worker_info().dataset.transforms["noise"] = Noise(get_worker_info().seed % 2**32)


def epochs(loader, count=2):
    for epoch in range(loader.epoch, count):
        loader.set_epoch(epoch)
        yield from loader


def draws(batches):
    return [number for batch in batches for part in batch for number in part.tolist()]


@pytest.mark.parametrize(
    ("dataset", "saved", "resumed"),
    [
        (Augmented, {}, {}),
        (Augmented, {"num_workers": 2}, {}),
        (Augmented, {"num_workers": 2, "persistent_workers": True}, {"num_workers": 1}),
        (Augmented, *[{"num_workers": 2, "worker_init_fn": new_generators}] * 2),
        (ReseedsEachEpoch, {}, {}),
        (ReseedsEachEpoch, *[{"num_workers": 1, "persistent_workers": True}] * 2),
    ],
)
def test_held_generators_never_repeat_and_resume_though_nobody_seeded_them(dataset, saved, resumed):
    loader = DataLoader(dataset(), 3, True, **saved)
    batches, states = zip(*((batch, loader.state_dict()) for batch in epochs(loader, 3)))
    assert len(set(draws(batches))) == 3 * 12 * 3
    for done in (1, 4, 6):
        loader = DataLoader(dataset(), 3, True, **resumed)
        loader.load_state_dict(states[done - 1])
        assert draws(epochs(loader, 3)) == draws(batches[done:])


def test_a_held_generator_counts_by_its_seed_and_is_left_as_it_was():
    def run(seed):
        dataset = Augmented(seed)
        found = draws(DataLoader(dataset, 3, generator=seeded(0)))
        assert dataset[0] == Noise(seed)()
        return found

    assert run(1) == run(1)
    assert not set(run(1)) & set(run(2))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("column", "seed"), [(1, random.seed), (2, np.random.seed), (3, torch.manual_seed)])
def test_ranks_that_seed_one_global_generator_differently_differ_in_its_draws_alone(column, seed, workers):
    def run(rank):
        seed_everything(0)
        seed(100 * rank)
        init = lambda worker: seed(100 * rank + worker)  # noqa: E731
        loader = DataLoader(Numbers(8, "drawing"), 2, None, None, None, workers, worker_init_fn=init)
        loader.generator = seeded(0)
        if workers:  # pickle would send `np.random.seed` with a copy of its generator
            loader.multiprocessing_context = "fork"
        return [set(torch.cat(parts).tolist()) for parts in zip(*loader)]

    first, second = run(1), run(2)
    assert [len(ours & theirs) for ours, theirs in zip(first, second)] == [
        8 * (n != column) for n in range(4)
    ]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_fixed_seed_in_worker_init_fn_repeats_where_it_does_under_torch(persistent):
    def repeats(kind):
        loader = kind(
            Numbers(4, "drawing"), num_workers=2, worker_init_fn=np.random.seed, persistent_workers=persistent
        )
        first, second = ([batch[2].item() for batch in loader] for _ in range(2))
        return first == second

    assert repeats(DataLoader) == repeats(torch.utils.data.DataLoader) == (not persistent)


@pytest.mark.parametrize("workers", [0, 3])
def test_what_worker_init_fn_has_seeded_ends_its_epoch_alike_on_other_workers(workers):
    def make(count):
        return DataLoader(Numbers(16, "drawing"), 2, True, num_workers=count, worker_init_fn=seed_everything)

    loader, resumed = make(2), make(workers)
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    resumed.load_state_dict(loader.state_dict())
    assert plain(list(resumed)) == plain(list(batches))


class Poisson:
    """Each batch is drawn afresh from the global generator, as in Opacus."""

    def __iter__(self):
        return (torch.rand(30).lt(0.3).nonzero().flatten().tolist() for _ in range(120))


class WithoutReplacement:
    def __iter__(self):
        left = list(range(360))
        while left:
            yield [left.pop(int(torch.randint(len(left), ()))) for _ in range(3)]


def interrupted(sampler, workers, done):
    """What a loop that draws too gets after `done` steps, and a loader that is to continue from there."""
    loader, resumed = (
        DataLoader(range(360), batch_sampler=sampler(), collate_fn=list, num_workers=workers)
        for _ in range(2)
    )
    steps = ((batch, global_draws()[2]) for batch in loader)
    list(itertools.islice(steps, done))
    state, loops, rest = loader.state_dict(), torch.get_rng_state(), list(steps)
    resumed.load_state_dict(state)
    torch.set_rng_state(loops)
    return rest, resumed


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("done", [70, 100, 119])
def test_a_sampler_that_takes_turns_with_the_loop_at_one_generator_resumes_late(done, workers):
    rest, resumed = interrupted(Poisson, workers, done)
    assert [(batch, global_draws()[2]) for batch in resumed] == rest


def test_one_whose_batches_depend_on_draws_that_were_not_kept_is_refused():
    _, resumed = interrupted(WithoutReplacement, 0, 100)
    with pytest.raises(RuntimeError, match="does not give what it gave before"):
        iter(resumed)


class Pools(torch.utils.data.IterableDataset):
    """Shuffles three samples at a time, with the generator that the loop draws from."""

    def __iter__(self):
        for start in range(0, 300, 3):
            yield from (start + torch.randperm(3)).double()


class Reservoir(torch.utils.data.IterableDataset):
    """Each of its samples depends on all its earlier draws."""

    def __iter__(self):
        left = list(range(300))
        while left:
            yield float(left.pop(int(torch.randint(len(left), ()))))


def interrupted_stream(dataset, done):
    loader, resumed = DataLoader(dataset(), None), DataLoader(dataset(), None)
    steps = ((float(sample), global_draws()[2]) for sample in loader)
    list(itertools.islice(steps, done))
    state, loops, rest = loader.state_dict(), torch.get_rng_state(), list(steps)
    resumed.load_state_dict(state)
    torch.set_rng_state(loops)
    return rest, resumed


@pytest.mark.parametrize("done", [100, 200, 269])
def test_a_stream_that_takes_turns_with_the_loop_resumes_late_or_is_refused(done):
    rest, resumed = interrupted_stream(Reservoir, done)
    with pytest.raises(RuntimeError, match="does not give what it gave before"):
        iter(resumed)
    rest, resumed = interrupted_stream(Pools, done)
    assert [(float(sample), global_draws()[2]) for sample in resumed] == rest
