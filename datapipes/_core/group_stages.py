"""Stages whose outputs come in groups.

One rule gives them a position: the input's position at the start of the current group, the group's
number, and how many of its outputs were given. A resume makes that group again and skips those.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from datapipes._core.cursor import END, HOLE, Cursor, Position
from datapipes._core.draws import NO_DRAWS, Draws
from datapipes._core.errors import Origin, blame, name_of
from datapipes._core.graph import Kind, label
from datapipes._core.pipe import Stage
from datapipes._core.run import Run
from datapipes._core.seeds import derive, generator
from datapipes._core.skips import OnError, check_on_error

T_co = TypeVar("T_co", covariant=True)


class Failure(NamedTuple):
    """Yielded by `expand` for one bad record, so that `on_error` can skip it and keep the rest."""

    error: Exception


def changed_data(pipe: Any) -> RuntimeError:
    return RuntimeError(
        f"Cannot resume: {label(pipe)} does not get the data that it got before the state was saved. "
        "Restore the data, or leave this epoch with loader.set_epoch(loader.epoch + 1)."
    )


class ExpandStage(Stage[T_co]):
    """Base of stages that turn each item into any number of outputs: define `expand(item)`.

    A resume expands only the current item again. With `on_error`, a failure skips the rest of that item.

    >>> class Words(ExpandStage):
    ...     def expand(self, item):
    ...         yield from item.split()
    >>> list(Words(["a b", "c"]))
    ['a', 'b', 'c']
    """

    _stage_kind = Kind.EXPAND
    _user_code = True
    _unit = "output"  # what error notes call the outputs of one item
    _first = 1  # and the number of the first
    on_error: OnError = "raise"

    def __init__(self, datapipe: Any, *, on_error: OnError = "raise") -> None:
        super().__init__(datapipe)
        self.on_error = check_on_error(on_error)

    def expand(self, item: Any) -> Iterable[T_co]:
        """Return or yield the outputs for one item."""
        raise NotImplementedError(f"{type(self).__name__} must define expand(item).")

    def _cursor(self, run: Run, at: Position) -> Cursor:
        mark, number, given = at or (None, 0, 0)
        source = run.open(self.datapipe, mark)
        user_code, skips = self._user_code, self.on_error != "raise"
        draws = run.draws(self) if user_code else NO_DRAWS
        name: str | None = None

        def outputs(item: Any) -> Iterator[Any]:
            try:
                draws.seed(number)
                yield from self.expand(item)
            except Exception as error:
                yield Failure(error)

        def items() -> Iterator[Any]:
            nonlocal mark, number, given, name
            for item in source.items:
                name = name_of(item)
                group = outputs(item)
                if given:
                    self._skip(group, given, source, item)
                for output in group:
                    given += 1
                    if type(output) is Failure:
                        run.failed(self, output.error, source.origin(), item)
                        output = HOLE
                    elif skips:
                        run.passed(self)
                    yield output
                    if user_code:
                        draws.enter()
                mark, number, given = source.position(), number + 1, 0
            if given:
                raise changed_data(self)

        def origin() -> Origin:
            return (name, self._unit, self._first + given - 1) if name else source.origin()

        return Cursor(items(), lambda: (mark, number, given), origin, skips)

    def _skip(self, group: Iterator[Any], count: int, source: Cursor, item: Any) -> None:
        for output in islice(group, count):
            count -= 1
            if type(output) is Failure and self.on_error == "raise":
                raise blame(output.error, label(self), source.origin(), item)
        if count:
            raise changed_data(self)


class Feed:
    """The input of a `GroupStage`: an iterator that can also look one item ahead."""

    def __init__(self, run: Run, stage: Any, source: Cursor, draws: Draws) -> None:
        self._run, self._stage, self._source, self._draws = run, stage, source, draws
        self._ahead: list[tuple[Any, Position]] = []  # the peeked item and the position before it
        self._taken = 0
        self._number = 0
        self._rng: np.random.Generator | None = None

    def __iter__(self) -> Feed:
        return self

    def __next__(self) -> Any:
        item = self._ahead.pop()[0] if self._ahead else next(self._source.items, END)
        self._draws.enter()
        if item is END:
            raise StopIteration
        self._taken += 1
        return item

    def take(self, count: int) -> list[Any]:
        """The next `count` items, or all that are left."""
        return list(islice(self, count))

    def peek(self, default: Any = None) -> Any:
        """The next item without taking it, or `default` at the end."""
        if not self._ahead:
            before = self._source.position()
            self._ahead.append((next(self._source.items, END), before))
            self._draws.enter()
        item = self._ahead[0][0]
        return default if item is END else item

    @property
    def rng(self) -> np.random.Generator:
        """A generator of this group's own."""
        if self._rng is None:
            self._rng = generator(self._run.key(self._stage), self._number)
        return self._rng

    @property
    def _key(self) -> int:
        """A key of this group's own, for the pinned `shuffled` order."""
        return derive(self._run.key(self._stage), self._number)

    def _begin(self, number: int) -> None:
        self._taken, self._number, self._rng = 0, number, None
        self._draws.seed(number)

    def _position(self) -> Position:
        return self._ahead[0][1] if self._ahead else self._source.position()


class GroupStage(Stage[T_co]):
    """Base of stages that turn a run of items into outputs: define `group(feed)`.

    `group` takes some items from `feed` and yields their outputs. It is called until the input is spent,
    and must carry nothing from one call to the next. `feed` is an iterator with `take(n)`, `peek(default)`
    and a NumPy generator `rng`.

    >>> class SortRuns(GroupStage):
    ...     def group(self, feed):
    ...         yield from sorted(feed.take(3))
    >>> list(SortRuns([3, 1, 2, 9, 8]))
    [1, 2, 3, 8, 9]
    """

    _stage_kind = Kind.GROUP
    _user_code = True

    def group(self, feed: Feed) -> Iterable[T_co]:
        """Take at least one item from `feed`, and return or yield the outputs."""
        raise NotImplementedError(f"{type(self).__name__} must define group(feed).")

    def _cursor(self, run: Run, at: Position) -> Cursor:
        mark, number, given = at or (None, 0, 0)
        source = run.open(self.datapipe, mark)
        draws = run.draws(self) if self._user_code else NO_DRAWS
        feed = Feed(run, self, source, draws)

        def items() -> Iterator[Any]:
            nonlocal mark, number, given
            while True:
                feed._begin(number)
                if feed.peek(END) is END:
                    break
                try:
                    group = iter(self.group(feed))
                    if given and sum(1 for _ in islice(group, given)) < given:
                        raise changed_data(self)
                    for output in group:
                        given += 1
                        yield output
                        draws.enter()
                except Exception as error:
                    raise blame(error, label(self), source.origin())  # noqa: B904
                if not feed._taken:
                    raise RuntimeError(f"{label(self)} took no item. group() must take one on every call.")
                mark, number, given = feed._position(), number + 1, 0
            if given:
                raise changed_data(self)

        return Cursor(items(), lambda: (mark, number, given))
