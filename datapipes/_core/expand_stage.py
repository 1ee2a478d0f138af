"""Stages that turn each item into any number of outputs.

The position is the input's before the current item, that item's number, and how many of its outputs were
given. A resume expands that item again and skips those.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from datapipes._core.base import changed_data, confirmed, holes_of, label
from datapipes._core.context import ReadContext
from datapipes._core.cursor import HOLE, Cursor
from datapipes._core.executor import lends
from datapipes._core.position import Position, checksum, seen_in, split_check, with_check
from datapipes._core.skips import REST_SKIPPED
from datapipes._core.stage import FallibleStage
from datapipes._core.trail import Trail
from datapipes._core.traits import Kind, Traits
from datapipes._errors.errors import Failure, Origin, add_note, blame, name_of
from datapipes._random.rng_streams import NO_STREAM
from datapipes._samples.copying import copy_item
from datapipes._state.identity import names_digest

T_co = TypeVar("T_co", covariant=True)


def ending_in_failure(start: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """The items of `start()`, and a `Failure` in place of the rest if they raise."""
    begun = False
    try:
        # Not `yield from`: an error in closing the inner generator would be answered by a yield.
        for item in start():
            begun = True
            yield item
    except Exception as error:
        if begun:
            add_note(error, REST_SKIPPED)
        yield Failure(error)


class ExpandStage(FallibleStage[T_co]):
    """Base of stages that turn each item into any number of outputs: define `expand(item)`.

    A resume expands only the current item again. With `on_error`, a failure skips the rest of that item.

    >>> class Words(ExpandStage):
    ...     def expand(self, item):
    ...         yield from item.split()
    >>> list(Words(["a b", "c"]))
    ['a', 'b', 'c']
    """

    _traits = Traits(Kind.EXPAND, user_code=True)
    _unit = "output"  # what error notes call the outputs of one item
    _first = 1  # and the number of the first

    def expand(self, item: Any) -> Iterable[T_co]:
        """Return or yield the outputs for one item."""
        raise NotImplementedError(f"{type(self).__name__} must define expand(item).")

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        trail = Trail.of(ctx, self, seen_in(at))
        at, check = split_check(at)
        mark, number, given = at or (None, 0, 0)
        source, meter, traits = ctx.open(self.datapipe, mark), ctx.meter(self), self._declare()
        user_code, skips = traits.user_code, traits.skips
        rng = ctx.rng_stream(self, runs=[self]) if user_code else NO_STREAM
        lists = traits.lists_files and not ctx.plain
        copies = lends(self)
        name: str | None = None

        def outputs(item: Any) -> Iterable[Any]:
            rng.seed(number)
            made = self.expand(item)
            return map(copy_item, made) if copies else made

        def items() -> Iterator[Any]:
            nonlocal mark, number, given, name, check
            for item in source.items:
                name = name_of(item)
                group = ending_in_failure(partial(outputs, item))
                if lists:
                    group = iter(names := list(group))
                    check = self._listed(check, names)
                elif not number:
                    check = confirmed(self, check, checksum(source.position()))
                if trail is not None:
                    group = trail.following(group)
                if given:
                    self._skip(group, given, source, item)
                    if trail is not None:
                        trail.confirm()
                for output in group:
                    given += 1
                    if type(output) is Failure:
                        meter.failed(self.on_error, output.error, source.origin(), item)
                        output = HOLE
                    elif skips:
                        meter.passed()
                    yield output
                    if user_code:
                        rng.enter()
                mark, number, given = source.position(), number + 1, 0
                check = (check[1], None) if lists else None
            if given:
                raise changed_data(self)

        def origin() -> Origin:
            return (name, self._unit, self._first + given - 1) if name else source.origin()

        def position() -> Position:
            return with_check((mark, number, given), check, None if trail is None else trail.seen)

        return Cursor(items(), position, origin, holes_of(self))

    def _listed(self, check: Position, names: list[Any]) -> Position:
        """A folder may have changed, so a lister's check is a digest of all names before it, and with it."""
        before, saved = check or (0, None)
        own = names_digest([name for name in names if isinstance(name, str)])
        return before, confirmed(self, saved, checksum((before, own)))

    def _skip(self, group: Iterator[Any], count: int, source: Cursor, item: Any) -> None:
        for output in islice(group, count):
            count -= 1
            if type(output) is Failure and self.on_error == "raise":
                raise blame(output.error, label(self), source.origin(), item)
        if count:
            raise changed_data(self)
