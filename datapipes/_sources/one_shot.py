"""Iterators as sources. A generator can be read only once, and a user's iterator if it starts over."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from datapipes._random.rng_streams import RngStream
from datapipes._samples.copying import copy_item, everything
from datapipes._state.digest import fingerprint


class OneShot:
    """Gives an iterator to one pass. What a preview has read of it is kept for that pass."""

    def __init__(self) -> None:
        self._spent = False
        self._kept: list[Any] = []
        self._rng: RngStream | None = None  # of the first preview: the iterator's draws go on from there
        self._first: int | None = None  # for `again`: a digest of the latest pass's first item
        self._ended = True  # and whether that pass came to its end

    def may_read_again(self, source: Iterator[Any], previews: bool) -> bool:
        """Whether its `__iter__` is Python code, which may start over. A preview then needs a whole copy."""
        method = type(source).__iter__
        if type(method) is not FunctionType or method is Iterator.__iter__ or self._rng is not None:
            return False
        return not previews or everything(source) is not source

    def open(self, source: Iterator[Any], name: str, rng: RngStream, previews: bool) -> Iterator[Any]:
        if self._spent:
            raise _already_read(name)
        self._spent = not previews
        if self._rng is None and not previews:
            return source
        self._rng = self._rng or rng
        return self._continued(source, self._rng, previews)

    def _continued(self, source: Iterator[Any], rng: RngStream, previews: bool) -> Iterator[Any]:
        yield from map(copy_item, self._kept)
        if not previews:
            self._kept, self._rng = [], None
        rng.enter()
        for item in source:
            if previews:
                self._kept.append(copy_item(item))
            yield item
            rng.enter()

    def again(self, source: Iterator[Any], name: str) -> Iterator[Any]:
        """A pass over an iterator that may start over, and an error if it turns out not to."""
        before = list(getattr(source, "__dict__", {}).values())
        iterator = iter(source)
        after = list(getattr(source, "__dict__", {}).values())
        reset = (
            iterator is not source or len(before) != len(after) or any(map(operator.is_not, before, after))
        )
        try:
            item = next(iterator)
        except StopIteration:
            if self._first is None or reset:
                return
            raise _already_read(name) from None
        # To go on after an unfinished pass would lose the items that the loader had read ahead.
        if not (reset or self._ended or self._first == fingerprint(item)):
            raise _already_read(name)
        self._first, self._ended = fingerprint(item), False
        try:
            while True:  # a `for` would call `__iter__` again
                yield item
                item = next(iterator)
        except StopIteration:
            self._ended = True


def _already_read(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} wraps a one-shot iterator that was already read. Pass a list, or an object whose "
        "__iter__ starts again."
    )
