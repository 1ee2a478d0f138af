"""Drawing items from several pipes at random, by weight."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from numbers import Real
from typing import Any, Literal, TypeVar

from datapipes._core.base import label, length_of, unknown_length
from datapipes._core.context import ReadContext
from datapipes._core.cursor import END, Cursor, verify_together
from datapipes._core.graph import walk
from datapipes._core.pipe import IterDataPipe
from datapipes._core.position import Position
from datapipes._core.seeded import Seeded
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._random.seeds import derive, generator
from datapipes._stages.combine.combining import Combiner
from datapipes._torch_shim import IterPipe

T_co = TypeVar("T_co", covariant=True)
Stop = Literal["first", "all", "never"]

# Choices that come from one generator. Saved states depend on it.
_DRAWN = 1024


class _Part:
    """One input of a mix, in its current lap. With `again`, it starts over when it ends."""

    lap: int
    taken: int  # in this lap

    def __init__(self, ctx: ReadContext, pipe: IterPipe, at: Position, again: bool) -> None:
        self._ctx, self._pipe, self._again = ctx, pipe, again
        self.lap, self.taken, inner = at or (0, 0, None)
        self.cursor = (ctx.lap(self.lap, endless=True) if again else ctx).open(pipe, inner)

    def position(self) -> Position:
        return self.lap, self.taken, self.cursor.position()

    def _next(self, load: bool) -> Any:
        if load or self.cursor.skip is None:
            return next(self.cursor.items, END)
        return None if self.cursor.skip() else END

    def take(self, load: bool) -> Any:
        item = self._next(load)
        if item is END and self._again and self.taken:
            self.lap, self.taken = self.lap + 1, 0
            self.cursor = self._ctx.lap(self.lap, endless=True).open(self._pipe)
            item = self._next(load)
        self.taken += item is not END
        return item


class Mixer(Seeded, Combiner[T_co]):
    """The stage that `mix` returns."""

    _stage_name = "mix"
    _traits = Traits(Kind.GROUP, resumes_in_place=True)
    seed: int | None = None

    def __init__(self, weights: Mapping[Any, float], stop: Stop) -> None:
        if not isinstance(weights, Mapping):
            raise TypeError(f"Pass a dict of pipes and their weights, got {type(weights).__name__}.")
        for weight in weights.values():
            if not isinstance(weight, Real) or not 0 < float(weight) < math.inf:
                raise ValueError(f"A weight must be a positive number, got {weight!r}. Leave that pipe out.")
        if stop not in ("first", "all", "never"):
            raise ValueError(f"stop must be 'first', 'all' or 'never', got {stop!r}.")
        super().__init__(*weights)
        self.weights = [float(weight) for weight in weights.values()]
        self.stop = stop

    def _declare(self) -> Traits:
        return replace(self._traits, endless=True) if self.stop == "never" else self._traits

    def _detail(self) -> str:
        return self.stop

    def _settings(self) -> list[Any]:
        return [self.stop, self.seed]

    def _tunables(self) -> dict[str, Any]:
        total = sum(self.weights)
        return {"weights": [round(weight / total, 12) for weight in self.weights]}

    def _empty_input(self, place: int, lanes: int) -> ValueError:
        where = f" in one of the {lanes} lanes" * (lanes > 1)
        fix = "Use blend(), or no more lanes than it has files or items" if lanes > 1 else "Leave it out"
        source = label(walk(self.datapipes[place])[0])
        return ValueError(
            f"Pipe {place + 1} of {label(self)}, from {source}, is empty{where}, so the weights "
            f"cannot hold. {fix}."
        )

    def __len__(self) -> int:
        if self.stop == "never":
            raise TypeError("mix(stop='never') is endless and has no length. Add header(n) to end it.")
        if self.stop == "first":
            raise unknown_length(self)
        return sum(map(length_of, self.datapipes))

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        """The position: the choices made, the inputs that are still in the mix, and each input's own."""
        step, live, marks = at or (0, range(len(self.datapipes)), [None] * len(self.datapipes))
        live = tuple(live)
        parts = [_Part(ctx, pipe, mark, self.stop == "never") for pipe, mark in zip(self.datapipes, marks)]
        cursors = verify_together([part.cursor for part in parts], [mark and mark[2] for mark in marks])
        for part, cursor in zip(parts, cursors):
            part.cursor = cursor
        key = ctx.key(self) if self.seed is None else derive(self.seed, *ctx.seeds.salt)
        last, load = 0, True

        def items() -> Iterator[Any]:
            nonlocal step, live, last
            bounds = list(accumulate(self.weights[place] for place in live))
            while live:
                for draw in generator(key, step // _DRAWN).random(_DRAWN)[step % _DRAWN :].tolist():
                    last = live[bisect_right(bounds, draw * bounds[-1], hi=len(live) - 1)]
                    item = parts[last].take(load)
                    step += 1
                    if item is not END:
                        yield item
                        continue
                    if self.stop == "never":
                        raise self._empty_input(last, ctx.reader.lanes)
                    live = () if self.stop == "first" else tuple(place for place in live if place != last)
                    bounds = list(accumulate(self.weights[place] for place in live))
                    break

        stream = items()

        def skip() -> bool:
            nonlocal load
            load = False
            found, load = next(stream, END) is not END, True
            return found

        return Cursor(
            stream,
            lambda: (step, live, [part.position() for part in parts]),
            lambda: parts[last].cursor.origin(),
            skip=skip if all(cursor.skip for cursor in cursors) else None,
        )


def mix(weights: Mapping[Any, float], stop: Stop = "all") -> IterDataPipe[Any]:
    """Draw each item from one of several pipes, with a chance in proportion to its weight.

    `stop` says what happens when a chosen pipe has ended. "first": the mix ends. "all": the others go on, so
    every item comes once. "never": the pipe starts again, with new shuffles, and an empty one is an error.
    The loader seeds the choices. For weights that hold on any number of ranks and workers, use `blend`.

    >>> from datapipes.iter import IterableWrapper
    >>> sorted(mix({IterableWrapper("ab"): 3, IterableWrapper("xy"): 1}, stop="all"))
    ['a', 'b', 'x', 'y']
    """
    return Mixer(weights, stop)


class SampleMultiplexer(Mixer[T_co]):
    """`mix(pipes_to_weights_dict, stop="all")`. With a `seed`, every epoch makes the same choices.

    >>> from datapipes.iter import IterableWrapper
    >>> sorted(SampleMultiplexer({IterableWrapper("ab"): 3, IterableWrapper("x"): 1}, seed=0))
    ['a', 'b', 'x']
    """

    _stage_name = "SampleMultiplexer"

    def __init__(self, pipes_to_weights_dict: Mapping[Any, float], seed: int | None = None) -> None:
        super().__init__(pipes_to_weights_dict, "all")
        self.seed = None if seed is None else at_least(-(2**63), "seed", seed)
