"""Seed derivation. Saved states depend on every value here, so golden tests pin them."""

from __future__ import annotations

from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from numpy.random.bit_generator import ISpawnableSeedSequence


def derive(*parts: int) -> int:
    """A 64-bit key that depends on every part and on their order."""
    return int.from_bytes(blake2b(",".join(map(str, parts)).encode(), digest_size=8).digest(), "little")


def draw_seed() -> int:
    """A fresh seed from torch's global generator."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_().item())


def generator(key: int, number: int) -> np.random.Generator:
    """The NumPy generator of sample `number` of the stage with `key`."""
    return np.random.Generator(np.random.PCG64(_Hashed(key, number)))  # type: ignore[arg-type]


class _Hashed(ISpawnableSeedSequence):
    """Seeds a bit generator from one hash: a third of the cost of NumPy's `SeedSequence`."""

    def __init__(self, key: int, number: int) -> None:
        self._entropy = (key, number)
        self._parent: np.random.SeedSequence | None = None

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.frombuffer(blake2b(b"%d,%d" % self._entropy).digest(), dtype, n_words)

    def spawn(self, n_children: int) -> Any:
        self._parent = self._parent or np.random.SeedSequence(self._entropy)
        return self._parent.spawn(n_children)
