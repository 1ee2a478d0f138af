"""Refuses a source that counts its passes where each reads a fresh copy, which forgets the count."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from datapipes._state.digest import fingerprint

_COMPARED = 8  # items


def unless_it_counts(
    twin: Any, start: Callable[[], Iterator[Any]], again: Callable[[dict[str, int]], Iterator[Any]]
) -> Iterator[Any]:
    """The items of `start()`, which reads `twin`. `again(numbers)` reads a new copy that has those numbers.

    An integer that a pass has raised by one may be a count of passes. It is, if it changes the first items.
    """
    if hasattr(type(twin), "set_epoch") or hasattr(type(twin), "set_seed"):
        yield from start()
        return
    layers = [*map(vars, reversed(type(twin).__mro__)), _own(twin)]
    before = {name: value for layer in layers for name, value in layer.items() if type(value) is int}
    items, first = start(), []
    for item in islice(items, _COMPARED):
        first.append(fingerprint(item))
        yield item
    if len(first) == _COMPARED:
        yield from items
    now = _own(twin)
    raised = {
        name: old + 1 for name, old in before.items() if type(now.get(name)) is int and now[name] == old + 1
    }
    later = list(map(fingerprint, islice(again(raised), _COMPARED))) if raised and len(first) > 1 else first
    if later != first and len(later) == len(first):
        raise RuntimeError(
            f"{type(twin).__name__}.{next(iter(raised))} counts passes, but a loader reads a fresh copy of "
            "this source in each, so all epochs would be alike. Give it a set_epoch(epoch) method instead."
        )


def _own(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})
