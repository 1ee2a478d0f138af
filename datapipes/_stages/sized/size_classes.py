"""Plans batches from the sizes of the samples. Saved states depend on the result.

The samples are sorted by size and cut into *classes*, each of a whole number of batches. The classes hold for
every epoch, and the epoch's shuffle deals each class's samples into its batches. A wider class mixes better
and pads more, so the classes are made as wide as a limit on the padding allows.
"""

from __future__ import annotations

import hashlib
import math
from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipes._random.permutation import Places, splitmix

# The share of padding if every batch held the largest sample of its class. The true share is a little lower.
_PADDING = 0.018
# With fewer batches in a class their members could not change. With more, mixing gains nothing worth padding.
_FEWEST, _ENOUGH = 2, 32
# Sizes that differ by this share may always be in one class. It bounds the number of classes.
_ALIKE = 0.01
# The allowances that are tried, as shares of the largest size: four for each doubling, from 2**-20 to 2**6.
_ALLOWANCES = [math.ldexp(4 + step % 4, step // 4 - 22) for step in range(104)]

# Batches are sorted by cost within so many. It is a power of two, as the number of ranks mostly is.
_WINDOW = 64
# From this share of the budget on, costs count as equal, so that full batches stay in a random order.
_FULL = 0.9


@dataclass(frozen=True)
class SizeClasses:
    of_samples: NDArray[Any]  # the class of each, in the order of the base
    samples: Places  # how many each class has
    batches: Places
    fill: NDArray[np.float64]  # of each class, the share of the budget that one sample takes with its padding
    digest: str

    def dealt(self, key: int) -> tuple[Places, Places]:
        """The batches in an order that follows from `key`: each one's first slot, and its number of samples.

        A slot is a place among all samples, sorted by class and then in the epoch's order. Each class is
        spread evenly over the epoch, so a batch's samples are from about its own part of the shuffle. That
        keeps what `shuffle(chunks=)` gains.
        """
        batches, samples = self.batches.repeat(self.batches), self.samples.repeat(self.batches)
        numbers = np.arange(len(batches))
        turns = numbers - (self.batches.cumsum() - self.batches).repeat(self.batches)
        counts = (turns + 1) * samples // batches - turns * samples // batches
        draws = splitmix(numbers.astype(np.uint64), np.uint64(key))
        order = np.argsort((turns + draws / 2.0**64) / batches, kind="stable")
        costs = counts * self.fill.repeat(self.batches)
        order = order[_by_cost(costs[order], draws)]
        return (counts.cumsum() - counts)[order], counts[order]


def _by_cost(costs: NDArray[np.float64], draws: NDArray[np.uint64]) -> Places:
    """An order in which the batches of a step cost about the same, whatever the number of ranks.

    Each window is sorted by cost. Then its halves change places or not, by chance, and so do their halves.
    """
    places = np.arange(len(costs))
    windows = places // _WINDOW
    order = np.argsort(windows - np.minimum(costs, _FULL), kind="stable")
    # The last window may be short. It is a few blocks whose sizes are the bits of its length.
    blocks = np.minimum(_WINDOW, 1 << (np.frexp(places ^ len(costs))[1].astype(np.int64) - 1))
    return order[places ^ (draws[windows] % np.uint64(_WINDOW)).astype(np.int64) & (blocks - 1)]


def size_classes(
    sizes: NDArray[np.float64], groups: NDArray[Any] | None, budget: float, most: int
) -> SizeClasses:
    """For batches of up to `most` samples. `groups` numbers each sample's group, from 0 and without gaps."""
    # The first 16 bits of a float32 make bins that are at most 0.4% wide, and NumPy sorts those by radix.
    bins = ~(sizes.astype(np.float32).view(np.uint32) >> 15).astype(np.uint16)
    largest = np.zeros(1 << 16)
    np.maximum.at(largest, bins, sizes)
    order, ends = np.argsort(bins, kind="stable"), [len(sizes)]
    if groups is not None:
        order, ends = order[np.argsort(groups[order], kind="stable")], np.bincount(groups).cumsum().tolist()
    ceilings, total, scale = largest[bins[order]], sizes.sum(), largest.max()

    def cut(allowance: float) -> list[tuple[int, int, float]]:
        spans = pairwise([0, *ends])
        return [each for a, b in spans for each in _cut(ceilings[a:b], budget, most, allowance * scale)]

    def pads_too_much(allowance: float) -> bool:
        return bool(sum(count * size for count, _, size in cut(allowance)) * (1 - _PADDING) > total)

    classes = np.array(cut(_ALLOWANCES[bisect_left(_ALLOWANCES, True, 1, key=pads_too_much) - 1]))
    samples, batches, tops = classes.reshape(-1, 3).T
    samples, batches = samples.astype("<i8"), batches.astype("<i8")
    of_samples = np.empty(len(sizes), np.min_scalar_type(len(samples)).newbyteorder("<"))
    of_samples[order] = np.arange(len(samples), dtype=of_samples.dtype).repeat(samples)
    digest = hashlib.sha256(of_samples.data)
    digest.update(batches.tobytes() + tops.astype("<f8").tobytes())
    return SizeClasses(of_samples, samples, batches, tops / budget, digest.hexdigest()[:24])


def _cut(
    sizes: NDArray[np.float64], budget: float, most: int, allowance: float
) -> list[tuple[int, int, float]]:
    """For each class of one group's descending `sizes`: its samples, its batches and its largest size."""
    classes = []
    while len(sizes):
        top = sizes.item(0)
        count = int(min(most, budget // top)) if top else most
        batches = _batches_in_class(sizes, count, allowance)
        classes.append((min(batches * count, len(sizes)), batches, top))
        sizes = sizes[batches * count :]
    return classes


def _batches_in_class(sizes: NDArray[np.float64], count: int, allowance: float) -> int:
    """How many batches of `count` the first class takes. It grows until it would pad too much."""
    top, left = sizes.item(0), -(-len(sizes) // count)

    def too_wide(batches: int) -> bool:
        gap = top - sizes.item(min(batches * count, len(sizes)) - 1)
        return gap > _ALIKE * top and (batches > _ENOUGH or batches * gap > allowance)

    return min(left, max(_FEWEST, bisect_left(range(1, left + 1), True, key=too_wide)))
