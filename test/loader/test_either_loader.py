"""The calls that both loaders share: states of earlier batches, abandoned passes, and `describe_state`."""

import itertools

import pytest
import torch
from drop_in_helpers import Shards, plain, seed_everything
from test_drop_in_resume import Cursor, CursorDataset, Tally

from dataloader2 import DataLoader, DataLoader2, describe_state
from datapipes.iter import IterableWrapper

LOADERS = {
    "pipe": lambda: DataLoader2(IterableWrapper(range(9)).shuffle().batch(2), seed=3),
    "shuffle": lambda: DataLoader(range(9), 2, True),
    "workers": lambda: DataLoader(range(9), 2, True, num_workers=1),
    "stream": lambda: DataLoader(Shards(9), 2),
    "asked stream": lambda: DataLoader(CursorDataset(9), 2),
    "asked sampler": lambda: DataLoader(range(9), 2, sampler=Cursor(9)),
    "asked dataset": lambda: DataLoader(Tally(9), 2),
}


def prefetched(loader, count):
    batches = iter(loader)
    ahead = list(itertools.islice(batches, count))
    for batch in batches:
        ahead.append(batch)
        yield ahead.pop(0)
    yield from ahead


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", LOADERS)
def test_a_wrapper_that_reads_ahead_saves_the_state_of_the_batch_that_it_gave(name, count):
    seed_everything(0)
    loader = LOADERS[name]()
    loader.keep_states(count)
    steps = [
        (plain(batch), loader.state_dict(step=n)) for n, batch in enumerate(prefetched(loader, count), 1)
    ]
    following = plain(list(loader))
    assert len(steps) == 5
    for done, (_, state) in enumerate(steps, 1):
        resumed = LOADERS[name]()
        resumed.load_state_dict(state)
        assert (resumed.epoch, resumed.step) == (0, done)
        assert [plain(batch) for batch in resumed] == [batch for batch, _ in steps[done:]]
        assert plain(list(resumed)) == following


@pytest.mark.parametrize("name", ["pipe", "shuffle"])
def test_a_state_that_was_not_kept_is_refused(name):
    loader = LOADERS[name]()
    list(itertools.islice(loader, 2))
    assert loader.state_dict(step=2) == loader.state_dict()
    with pytest.raises(ValueError, match=r"at step 2 of epoch 0.*keep_states"):
        loader.state_dict(step=1)


@pytest.mark.parametrize("name", ["pipe", "shuffle", "asked sampler"])
def test_after_abandon_pass_a_resumed_loop_gets_what_a_new_loop_got(name):
    seed_everything(0)
    loader, resumed = LOADERS[name](), LOADERS[name]()
    next(iter(loader))
    state, wanted = loader.state_dict(), plain(list(loader))
    resumed.load_state_dict(state)
    resumed.abandon_pass()
    assert (plain(list(resumed)), resumed.epoch) == (wanted, 2)


@pytest.mark.parametrize(("name", "kind"), [("pipe", "DataLoader2"), ("shuffle", "DataLoader")])
def test_a_state_is_described_without_its_loader(name, kind):
    loader = LOADERS[name]()
    list(loader)
    between = describe_state(loader.state_dict())
    list(itertools.islice(loader, 3))
    inside = describe_state(loader.state_dict())
    assert (between.loader, between.epoch, between.step, between.inside_epoch) == (kind, 1, 0, False)
    assert (inside.loader, inside.epoch, inside.step, inside.inside_epoch) == (kind, 1, 3, True)
    assert between.loads_on == "any rank of any number" != inside.loads_on
    with pytest.raises(ValueError, match="damaged"):
        describe_state({"model": torch.ones(1)})


@pytest.mark.parametrize("kind", ["pipe", "workers", "stream"])
def test_zipped_loaders_that_resume_at_the_last_step_go_on_exactly_or_raise(kind):
    def pair(states=()):
        seed_everything(0)
        loaders = DataLoader(range(3)), LOADERS[kind]()
        for load, state in zip([*(each.load_state_dict for each in loaders), torch.set_rng_state], states):
            load(state)
        return loaders

    def epoch(loaders, number):
        for loader in loaders:
            loader.set_epoch(number)
        return [plain(batch) for batch in zip(*loaders)]

    whole = pair()
    states = [[*(each.state_dict() for each in whole), torch.get_rng_state()] for _ in zip(*whole)][-1]
    following = epoch(whole, 1)
    resumed = pair(states)
    assert epoch(resumed, 0) == [] and epoch(resumed, 1) == following and len(following) == 3
    untold = pair(states)
    assert list(zip(*untold)) == []
    with pytest.raises(RuntimeError, match=r"step 3 of epoch 0.*set_epoch"):
        list(zip(*untold))
