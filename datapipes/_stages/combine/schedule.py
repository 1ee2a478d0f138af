"""The arithmetic of `blend`: which source gives item i, and how many it gave before. States depend on it.

A phase is cut into blocks. How many items each source has had after n items of a phase comes from dividing n
in two by weight, rounding, and dividing each part again, down a Huffman tree. No count ever falls as n
grows, and they add up to n. Each rounding errs by at most 1/2, of which a source bears its share. Weights
up a Huffman tree grow at least as Fibonacci's numbers do, so a count is within 1.68 of its exact share.
"""

from __future__ import annotations

import functools
import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import numpy as np

from datapipes._errors.checks import at_least
from datapipes._random.permutation import Places, splitmix
from datapipes._random.seeds import derive

BLOCK = 64
Weights = Mapping[str, float] | Mapping[int, Mapping[str, float]]


class Phase:
    """Weights that hold from item `start` on. Sources that rest are left out."""

    def __init__(self, start: int, weights: Mapping[str, float]) -> None:
        self.start = start
        self.weights = {name: float(weights[name]) for name in sorted(weights) if weights[name]}
        total = math.fsum(self.weights.values())
        # Rounded, so that 4 and 1 are the same as 0.8 and 0.2.
        self.shares = {name: float(f"{weight / total:.14g}") for name, weight in self.weights.items()}
        heap = [(share, node) for node, share in enumerate(self.shares.values())]
        heapq.heapify(heap)
        self._splits: list[tuple[int, int, float]] = []  # each inner node's children, and the first's part
        while len(heap) > 1:
            (light, first), (heavy, second) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (light + heavy, len(self.shares) + len(self._splits)))
            self._splits.append((first, second, light / (light + heavy)))

    @functools.cached_property
    def _levels(self) -> list[list[Any]]:
        """From the root down, the inner nodes of each depth, their two children and the first's parts."""
        depths, levels = defaultdict[int, int](int), defaultdict(list)
        for node, (first, second, part) in reversed(list(enumerate(self._splits, len(self.shares)))):
            depths[first] = depths[second] = depths[node] + 1
            levels[depths[node]].append((node, first, second, part))
        return [list(map(np.array, zip(*levels[depth]))) for depth in sorted(levels)]

    def _counts(self, items: Places) -> Places:
        """For each of these numbers of items, how many each source gives."""
        nodes = np.empty((len(self.shares) + len(self._splits), len(items)), np.int64)
        nodes[-1] = items
        for parents, firsts, seconds, parts in self._levels:
            nodes[firsts] = np.floor(nodes[parents] * parts[:, None] + 0.5)
            nodes[seconds] = nodes[parents] - nodes[firsts]
        return nodes[: len(self.shares)].T

    def _blocks(self, blocks: Places, key: int) -> tuple[Places, Places]:
        """For each block, what each source gave before it, and the source of each of its items."""
        before = self._counts(blocks * BLOCK)
        inside = self._counts((blocks + 1) * BLOCK) - before
        sources = np.tile(np.arange(len(self.shares)), len(blocks)).repeat(inside.ravel()).reshape(-1, BLOCK)
        items = (blocks[:, None] * BLOCK + np.arange(BLOCK)).astype(np.uint64)
        order = np.argsort(splitmix(items, np.uint64(derive(key, self.start))))
        return before, np.take_along_axis(sources, order, 1)

    def find(self, items: Places, key: int) -> tuple[Places, Places]:
        """For items counted from the phase's start: their sources, and how many those gave in it before."""
        blocks, turns = np.unique(items // BLOCK, return_inverse=True)
        before, sources = self._blocks(blocks, key)
        slots = items % BLOCK
        which = sources[turns, slots]
        earlier = (sources[turns] == which[:, None]) & (np.arange(BLOCK) < slots[:, None])
        return which, before[turns, which] + earlier.sum(1)

    def given(self, items: int, key: int) -> Places:
        """How many of the phase's first `items` each source gives."""
        before, sources = self._blocks(np.array([items // BLOCK], np.int64), key)
        return before[0] + np.bincount(sources[0, : items % BLOCK], minlength=len(self.shares))


class Schedule:
    """The phases of a blend, and its length. None is endless."""

    def __init__(self, phases: Mapping[int, Mapping[str, float]], length: int | None) -> None:
        self.length = length
        self.phases: list[Phase] = []
        for start in sorted(phases):
            phase = Phase(start, phases[start])
            if not self.phases or self.phases[-1].shares != phase.shares:
                self.phases.append(phase)

    @classmethod
    def checked(cls, weights: Weights, names: Collection[str], length: int | None) -> Schedule:
        """From a user's arguments."""
        if not isinstance(weights, Mapping) or not weights:
            raise TypeError(
                "weights must be a dict such as {'web': 0.8, 'code': 0.2}, or a dict of those by first item, "
                f"got {weights!r:.100}."
            )
        given: Mapping[Any, Any] = weights
        phases = given if all(isinstance(each, Mapping) for each in given.values()) else {0: given}
        phases = {at_least(0, "A phase's first item", start): each for start, each in phases.items()}
        if 0 not in phases:
            raise ValueError(f"The first phase must begin at item 0, and begins at {min(phases):,}.")
        for start, each in phases.items():
            where = f" from item {start:,}" * (len(phases) > 1)
            for name, weight in each.items():
                if name not in names:
                    raise ValueError(
                        f"The weights{where} name {name!r}, and the sources are {sorted(names)}."
                    )
                if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
                    raise ValueError(
                        f"The weight of {name!r}{where} must be a finite number, 0 or more, got {weight!r}."
                    )
            if not any(each.values()):
                raise ValueError(f"The weights{where} are all 0. Give at least one source a weight.")
        return cls(phases, None if length is None else at_least(0, "length", length))

    def to_json(self) -> dict[str, Any]:
        return {"phases": [[phase.start, phase.weights] for phase in self.phases], "length": self.length}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Schedule:
        return cls(dict(stored["phases"]), stored["length"])

    def phases_before(self, item: int | None) -> list[Phase]:
        """Those that give any of the first so many items. None stands for all."""
        end = min(each for each in (item, self.length, math.inf) if each is not None)
        return [phase for phase in self.phases if phase.start < end]

    def weights_at(self, item: int) -> dict[str, float]:
        return [phase for phase in self.phases if phase.start <= item][-1].weights


class Finder:
    """A schedule with the key of its shuffles. Sources are numbered by their places in `names`."""

    def __init__(self, schedule: Schedule, names: list[str], key: int) -> None:
        self._phases, self._key = schedule.phases_before(None), key
        self._starts = np.array([phase.start for phase in self._phases], np.int64)
        numbers = {name: number for number, name in enumerate(names)}
        self._numbers = [np.array([numbers[name] for name in phase.shares]) for phase in self._phases]
        self._before = [np.zeros(len(names), np.int64)]  # each phase, what each source has given

    def find(self, items: Places) -> tuple[Places, Places]:
        """The source of each item, and how many that source gave before it."""
        phases = self._starts.searchsorted(items, "right") - 1
        which, places = np.empty(len(items), np.int64), np.empty(len(items), np.int64)
        for number in np.unique(phases).tolist():
            phase, mine = self._phases[number], phases == number
            sources, earlier = phase.find(items[mine] - phase.start, self._key)
            which[mine] = sources = self._numbers[number][sources]
            places[mine] = self._given_before(number)[sources] + earlier
        return which, places

    def _given_before(self, number: int) -> Places:
        while (last := len(self._before) - 1) < number:
            phase, counts = self._phases[last], self._before[last].copy()
            counts[self._numbers[last]] += phase.given(self._phases[last + 1].start - phase.start, self._key)
            self._before.append(counts)
        return self._before[number]
