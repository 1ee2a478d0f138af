"""Fuzzes `load_state_dict`: a damaged state is refused and changes nothing, or it is still the same state."""

import random

import pytest
from reliability_helpers import Stream, alone, in_process

from datapipes._state.refusal import StateRefused
from datapipes.iter import IterableWrapper

PIPES = {
    "items": lambda: IterableWrapper(range(40)).shuffle().sharding_filter().batch(3),
    "filter": lambda: IterableWrapper(Stream(40)).sharding_filter().filter(bool).batch(3),
    "lanes": lambda: (
        IterableWrapper(Stream(40)).shuffle(buffer_size=7).sharding_filter(lanes=3).flatmap(alone).batch(2)
    ),
}
JUNK = [None, 0, -1, 2, 1.0, True, "", ":", "00000000:", "\ud800", b"\x80\x04", [], {}, [[1]], 1 << 80]


def saved_states(pipe):
    """Each state of two epochs, with the batches that follow it."""
    loader, found = in_process(pipe), []
    for _ in range(2):
        states, batches = [loader.state_dict()], []
        for batch in loader:
            batches.append(batch)
            states.append(loader.state_dict())
        found += [(state, batches[step:]) for step, state in enumerate(states)]
    return found


def damage(state, others, rng):
    state, key = dict(state), rng.choice(sorted(state))
    text = str(state[key])
    a, b = sorted(rng.randrange(len(text) + 1) for _ in range(2))
    match rng.randrange(9):
        case 0:
            del state[key]
        case 1:
            state[rng.choice(["extra", 3, None])] = rng.choice(JUNK)
        case 2:
            state[key] = rng.choice(JUNK)
        case 3:
            state[key] = text[:a] + rng.choice('0123456789[]{}",:-') + text[a + 1 :]
        case 4:
            state[key] = text[:a] + text[b:]
        case 5:
            state[key] = text[:b] + text[a:]
        case 6:
            state[key] = state[rng.choice(sorted(state))]
        case 7:
            state[key] = rng.choice(others)[key]
        case 8:
            return rng.choice([*JUNK, list(state.items()), {"loader": state}])
    return state


@pytest.mark.parametrize(
    "name", ["items", *(pytest.param(name, marks=pytest.mark.full) for name in PIPES if name != "items")]
)
def test_a_damaged_state_is_refused_and_changes_nothing(name):
    rng, known = random.Random(name), saved_states(PIPES[name]())
    others = [state for make in PIPES.values() for state, _ in saved_states(make())]
    loader, refused = in_process(PIPES[name]()), 0
    for _ in range(250):
        start, rest = rng.choice(known)
        loader.load_state_dict(start)
        state = damage(rng.choice(known)[0], others, rng)
        try:
            loader.load_state_dict(state)
        except (ValueError, TypeError) as error:
            assert "state" in str(error) and type(error) in (ValueError, TypeError, StateRefused), repr(error)
            refused += 1
        else:
            (rest,) = [batches for whole, batches in known if whole == state]
        assert list(loader) == rest
    assert 150 < refused < 250
