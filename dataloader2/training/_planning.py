"""Choosing a batch size: the shapes that the bounds allow, their cost in time, and their worth.

Everything here is arithmetic on Python numbers. Goodput is from Pollux (Qiao et al., 2021).
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# A change must promise this much more goodput, so that noise in the estimates does not cause one.
_HYSTERESIS = 1.05
# Shapes this close to the best count as tied, and the largest micro-batch wins: the cost of a pass is
# never really 0, even when the timings so far cannot tell.
_TIE = 0.99
# Neighbouring candidates differ by 9 %. Goodput is flat around its peak, so finer steps gain nothing.
_SIZES_PER_DOUBLING = 8
# Each new timing leaves older ones this share of their weight, so the model follows a changing machine.
_AGEING = 0.8
# A timing is dropped below this weight, after about 30 newer ones.
_LEAST_WEIGHT = 1e-3
# Far below that, so that the prior settles only what the timings leave open.
_PRIOR_WEIGHT = 1e-5
# The share of a step assumed for its fixed cost, its micro-batches and its samples. Calling half of it
# overhead is optimistic, which is what makes a larger size get tried and measured.
_PRIOR = np.array([0.5, 0.0, 0.5])


@dataclass(frozen=True)
class BatchPlan:
    """How an optimizer step is made up.

    Attributes:
        micro_batch_size: The samples in one forward pass on one rank.
        accumulation_steps: The forward passes on each rank per optimizer step, at least 1.
        batch_size: The samples per optimizer step over all ranks.
        lr_factor: What the learning rate is multiplied by during ``optimizer.step()``.
    """

    micro_batch_size: int
    accumulation_steps: int
    batch_size: int
    lr_factor: float


class Shape(NamedTuple):
    """One rank's part of a step: ``passes`` micro-batches of ``micro`` samples."""

    micro: int
    passes: int


def gain(batch_size: int, base: int, noise_scale: float | None) -> float:
    """Return how many steps of size ``base`` one step of ``batch_size`` is worth; 1 with no estimate."""
    if noise_scale == math.inf:
        return batch_size / base
    noise_scale = noise_scale or 0.0
    return (1 + noise_scale / base) / (1 + noise_scale / batch_size)


# Each takes the ratio of the batch size to the base size, and the gain.
LR_RULES: dict[str, Callable[[float, float], float]] = {
    "adascale": lambda ratio, gain: gain,
    "adamscale": lambda ratio, gain: math.sqrt(gain),
    "sqrt": lambda ratio, gain: math.sqrt(ratio),
    "linear": lambda ratio, gain: ratio,
    "none": lambda ratio, gain: 1.0,
}


@dataclass(frozen=True)
class Layout:
    """The shapes that meet every bound, for one chunk size and number of ranks.

    With ``split``, a step above the smallest size has at least two micro-batches. A lone process needs
    that for an unbiased noise scale.
    """

    chunk: int
    replicas: int
    micro_range: tuple[int, int]
    smallest: int
    largest: int
    split: bool

    def size(self, shape: Shape) -> int:
        """Return the samples per step over all ranks."""
        return self.replicas * shape.micro * shape.passes

    def nearest(self, size: int, split: bool) -> Shape:
        """Return the shape closest to ``size``, with the fewest micro-batches (but two, to ``split``)."""
        return min(
            self._around(size), key=lambda s: (abs(self.size(s) - size), split and s.passes == 1, s.passes)
        )

    @property
    def feasible(self) -> bool:
        """Whether any shape meets the bounds."""
        return any(self._around(self.smallest))

    @functools.cached_property
    def candidates(self) -> list[Shape]:
        """The shapes worth comparing, from the smallest size to the largest."""
        first = self.nearest(self.smallest, split=False)
        count = 2 + int(_SIZES_PER_DOUBLING * math.log2(self.largest / self.smallest))
        targets = {round(size) for size in np.geomspace(self.smallest, self.largest, count).tolist()}
        shapes = {shape for size in targets for shape in self._around(size)}
        best = {self.size(first): first}
        for shape in sorted(shapes, key=lambda s: s.passes):  # At one size, more passes are never faster.
            if shape.passes > 1 or not self.split:
                best.setdefault(self.size(shape), shape)
        return [best[size] for size in sorted(best)]

    def _around(self, size: int) -> Iterator[Shape]:
        """Yield, for each micro-batch size, the allowed shapes just below and just above ``size``."""
        low, high = self.micro_range
        high = min(high, self.largest // self.replicas)
        for micro in range(-(-low // self.chunk) * self.chunk, high + 1, self.chunk):
            row = self.replicas * micro
            fewest, most = -(-self.smallest // row), self.largest // row
            if fewest <= most:
                for passes in (size // row, -(-size // row)):
                    yield Shape(micro, min(max(passes, fewest), most))


class StepTimes:
    """The model ``seconds = fixed + passes * (per_pass + per_sample * micro)``, fitted to timings."""

    def __init__(self, rows: Iterable[tuple[int, int, float, float]] = ()) -> None:
        self._timings = {Shape(micro, passes): (seconds, weight) for micro, passes, seconds, weight in rows}

    def rows(self) -> tuple[tuple[int, int, float, float], ...]:
        """Return the timings in the form that the constructor takes."""
        return tuple((s.micro, s.passes, *timing) for s, timing in self._timings.items())

    def add(self, shape: Shape, seconds: float) -> None:
        """Record the typical time of a step since the last decision, and age the other timings."""
        aged = {s: (time, weight * _AGEING) for s, (time, weight) in self._timings.items()}
        self._timings = {s: timing for s, timing in aged.items() if timing[1] >= _LEAST_WEIGHT}
        old, weight = self._timings.get(shape, (0.0, 0.0))
        self._timings[shape] = (old * weight + seconds) / (weight + 1), weight + 1

    def fit(self, present: Shape) -> Callable[[Shape], float]:
        """Fit relative errors by non-negative least squares. ``present`` must have been timed."""
        # In these units each unknown is its term's share of the present step.
        unit = self._timings[present][0] / _terms(present)
        roots = np.sqrt([weight for _, weight in self._timings.values()])
        timed = np.array([_terms(shape) * unit / time for shape, (time, _) in self._timings.items()])
        matrix = np.vstack([timed * roots[:, None], math.sqrt(_PRIOR_WEIGHT) * np.eye(3)])
        target = np.concatenate([roots, math.sqrt(_PRIOR_WEIGHT) * _PRIOR])
        # The optimum is the plain solution for some subset of the unknowns, and there are only seven.
        solutions = []
        for free in itertools.product((0.0, 1.0), repeat=3):
            if any(free):
                solutions.append(np.linalg.lstsq(matrix * free, target, rcond=None)[0].clip(min=0))
        shares = min(solutions, key=lambda x: float(np.sum((matrix @ x - target) ** 2)))
        fixed, per_pass, per_sample = (shares * unit).tolist()
        return lambda shape: float(fixed + shape.passes * (per_pass + per_sample * shape.micro))


def _terms(shape: Shape) -> np.ndarray:
    return np.array([1.0, shape.passes, shape.passes * shape.micro])


def search(layout: Layout, present: Shape, seconds: Callable[[Shape], float], noise_scale: float) -> Shape:
    """Return the next shape on the way to the best goodput, growing by at most a doubling.

    Where the bounds leave no shape within a doubling, the next larger one is taken.
    """

    def goodput(shape: Shape) -> float:
        return gain(layout.size(shape), layout.smallest, noise_scale) / seconds(shape)

    def pick(shapes: list[Shape]) -> Shape:
        enough = _TIE * max(map(goodput, shapes))
        return max((s for s in shapes if goodput(s) >= enough), key=lambda s: (s.micro, goodput(s)))

    best = pick(layout.candidates)
    if goodput(best) <= _HYSTERESIS * goodput(present):
        return present
    size = layout.size(present)
    if layout.size(best) <= 2 * size:
        return best
    larger = [shape for shape in layout.candidates if layout.size(shape) > size]
    return pick([shape for shape in larger if layout.size(shape) <= 2 * size] or larger[:1])
