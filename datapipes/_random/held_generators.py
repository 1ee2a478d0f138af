"""The generators that users' datasets and functions hold, which are seeded like the global ones."""

from __future__ import annotations

import random
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

import numpy as np
import torch

from datapipes._random.seeds import derive

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_GLOBAL = (random.seed.__self__, np.random.random_sample.__self__, torch.default_generator)  # type: ignore[attr-defined]


def is_own_generator(value: object) -> bool:
    """Whether this is a generator with a state, other than the three global ones."""
    kind = type(value)
    has_state = issubclass(kind, GENERATORS) and not issubclass(kind, random.SystemRandom)
    return has_state and not any(value is each for each in _GLOBAL)


def get_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if isinstance(generator, torch.Generator) else generator.get_state(False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def reseed(generator: Any, seed: int) -> None:
    """Start a generator from a seed of 64 bits."""
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif type(bits := generator._bit_generator) is np.random.MT19937:
        generator.seed(divmod(seed, 1 << 32))
    else:
        generator.set_state({**type(bits)(seed).state, "has_gauss": 0, "gauss": 0.0})


def state_key(generator: Any) -> int:
    """63 bits that follow from a generator's state: its next draws, which are then taken back."""
    state = get_state(generator)
    try:
        if isinstance(generator, random.Random):
            drawn = str([generator.random(), generator.random()]).encode()
        elif isinstance(generator, torch.Generator):
            drawn = str(
                torch.randint(1 << 62, (2,), generator=generator, device=generator.device).tolist()
            ).encode()
        else:
            drawn = generator.bytes(16)
    finally:
        set_state(generator, state)
    return int.from_bytes(blake2b(drawn, digest_size=8).digest(), "little") >> 1


class HeldGenerators:
    """Seeds, saves and loads the generators among `held`, which has a walk's objects by path.

    Each one's seeds follow from its key, so two that start alike, as for an image and its mask, stay alike.
    A key comes from the generator's present state, unless `keys` has one for its path. Save `self.keys` with
    a state and pass them again, and generators that nobody seeded resume too.
    """

    def __init__(self, held: Mapping[str, Any], keys: Mapping[str, int] | None = None) -> None:
        self.generators = {path: value for path, value in held.items() if is_own_generator(value)}
        known = keys or {}
        self.keys = {
            path: known[path] if path in known else state_key(generator)
            for path, generator in self.generators.items()
        }

    def __bool__(self) -> bool:
        return bool(self.generators)

    def seed(self, key: int, number: int) -> None:
        """Start each on the stream that belongs to `number` under `key`."""
        for path, generator in self.generators.items():
            reseed(generator, derive(self.keys[path], key, number))

    def save(self) -> dict[str, Any]:
        return {path: get_state(generator) for path, generator in self.generators.items()}

    def load(self, states: Mapping[str, Any]) -> None:
        for path in states.keys() & self.generators.keys():
            set_state(self.generators[path], states[path])
