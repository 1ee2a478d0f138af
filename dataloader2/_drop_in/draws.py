"""The draws that a sampler or an `IterableDataset` makes from the global generators.

As under torch's loader, these come from the very generators that the training loop uses. So a replay needs
their states at each draw that someone else's came before, and a resumed loader must go on from the saved
states without setting the loop's generators.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from datapipes._random.global_rng import same_state, state_access
from datapipes._state.memory import Snapshot, generator_state, set_generator_state

T = TypeVar("T")
Entries = list[tuple[int, Snapshot]]  # a read's number, and the states that it began with
Latest = list[tuple[int, Snapshot, int]]  # the same, and the digest of the reads before it

# In the order of `PublicState.save`.
_GLOBALS: dict[str, Any] = {
    "random": random.seed.__self__,  # type: ignore[attr-defined]
    "numpy": np.random.random_sample.__self__,  # type: ignore[attr-defined]
    "torch": torch.default_generator,
}
NAMES = tuple(_GLOBALS)
ALL, TORCH_ONLY = (0, 1, 2), (2,)
_FIRST_ENTRIES, _LATEST_ENTRIES = 64, 16  # of 7 KB each


def _set(states: Snapshot) -> None:
    for name, text in states.items():
        set_generator_state(_GLOBALS[name], text)


class GlobalGenerators:
    """The global generators as one loader sees them. In a worker they are `private`: no loop shares them.

    After `restore`, a saved state *stands in* for each generator, until the program itself seeds, restores
    or draws from that one.
    """

    def __init__(self, private: bool = False) -> None:
        self.access, self.private = state_access(), private
        self._stand_ins: dict[int, tuple[Any, Any]] = {}  # the real state that it hides, and its own

    def texts(self, states: Sequence[Any], which: Sequence[int]) -> Snapshot:
        """Some of the result of `access.save()`, in a form that any machine can load."""
        real = self.access.save()
        self.access.load(states)
        try:
            return {NAMES[n]: generator_state(_GLOBALS[NAMES[n]]) for n in which}
        finally:
            self.access.load(real)

    def snapshot(self, which: Sequence[int]) -> Snapshot:
        return self.texts(self._as_seen(self.access.save()), which)

    def restore(self, snapshot: Snapshot) -> None:
        real = self.access.save()
        _set(snapshot)
        if not self.private:
            saved = self.access.save()
            self.access.load(real)
            self._stand_ins = {n: (real[n], saved[n]) for n in ALL if not same_state(real[n], saved[n])}

    def _as_seen(self, real: Sequence[Any]) -> list[Any]:
        self._stand_ins = {n: pair for n, pair in self._stand_ins.items() if same_state(pair[0], real[n])}
        return [self._stand_ins[n][1] if n in self._stand_ins else state for n, state in enumerate(real)]

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Run code that may draw."""
        if not self._stand_ins:
            return function(*args)
        real = self.access.save()
        self.access.load(self._as_seen(real))
        try:
            return function(*args)
        finally:
            after = self.access.save()
            self._stand_ins = {n: (real[n], after[n]) for n in self._stand_ins}
            self.access.load([real[n] if n in self._stand_ins else state for n, state in enumerate(after)])


class DrawLog:
    """The states that the reads of one pass began with, where the read before does not tell them.

    A sampler that takes turns with the loop at one generator would need one for every step. So only the first
    and the latest are kept. The reads in between are replayed with other draws, which is right if no batch
    depends on the earlier ones. The digest of the latest reads shows whether that is so.
    """

    def __init__(
        self, generators: GlobalGenerators, entries: Entries, tail: Latest, latest: int | None
    ) -> None:
        self._generators, self._save = generators, generators.access.save
        self.entries, self.tail = entries, tail  # never changed in place
        self.latest = latest  # the number of the last read that drew
        self._left: dict[int, Any] = {}  # each generator as that read left it
        self._replaying = False

    @property
    def after_gap(self) -> tuple[int, Snapshot, int] | None:
        """The first of the latest entries, if some before it may be gone."""
        return self.tail[0] if len(self.tail) == _LATEST_ENTRIES else None

    def read(self, number: int, function: Callable[[], T], digest: int = 0) -> T:
        """`digest` is that of the reads so far."""
        if not self._replaying:
            return self._generators.call(self._logged, number, function, digest)
        for logged, states in (*self.entries, *(entry[:2] for entry in self.tail)):
            if logged == number:
                _set(states)
        return function()

    def _logged(self, number: int, function: Callable[[], T], digest: int) -> T:
        before = self._save()
        try:
            return function()
        finally:
            after = self._save()
            if drawn := [n for n in ALL if not same_state(before[n], after[n])]:
                moved = [n for n in drawn if n not in self._left or not same_state(self._left[n], before[n])]
                self._left.update({n: after[n] for n in drawn})
                self.latest = number
                if moved and len(self.entries) < _FIRST_ENTRIES:
                    self.entries = [*self.entries, (number, self._generators.texts(before, moved))]
                elif moved and not self._generators.private:  # there a replay repeats the others' draws too
                    entry = number, self._generators.texts(before, list(self._left)), digest
                    self.tail = [*self.tail, entry][-_LATEST_ENTRIES:]

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Inside, each read draws what it drew before."""
        real, self._replaying = self._save(), True
        try:
            yield
        finally:
            self._replaying = False
            if not self._generators.private:
                self._generators.access.load(real)
