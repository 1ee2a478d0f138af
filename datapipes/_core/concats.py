"""Chains of `concat`, iterable or map-style, that are read as one list of parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

# A shorter chain is read as it is nested, which decides the order of calls to datasets and so their draws.
_NESTED_UP_TO = 256
# Where a part is: its place in the concat that holds it, and that concat's path. None at the top.
Path = tuple[int, Any] | None


class Concatenation:
    """Base of the two `Concater` classes. A user's subclass of one is a part like any other."""

    datapipes: tuple[Any, ...]
    _nesting = 1  # the most concats in a row that end in this one

    def _count_nesting(self) -> None:
        self._nesting = 1 + max(each._nesting if self._joins(each) else 0 for each in self.datapipes)

    def _joins(self, pipe: object) -> bool:
        return type(pipe) is type(self) and type(self).__module__.startswith("datapipes.")

    @property
    def _is_long(self) -> bool:
        return self._nesting > _NESTED_UP_TO

    def _leaves(self, pipes: tuple[Any, ...]) -> list[tuple[Any, Path]]:
        """`pipes`, with each concat replaced by all that it joins."""
        leaves: list[tuple[Any, Path]] = []
        waiting: list[tuple[Any, Path]] = [(pipe, (place, None)) for place, pipe in enumerate(pipes)]
        waiting.reverse()
        while waiting:
            pipe, path = waiting.pop()
            if self._joins(pipe):
                waiting += [(part, (place, path)) for place, part in enumerate(pipe.datapipes)][::-1]
            else:
                leaves.append((pipe, path))
        return leaves

    def _parts(self) -> Sequence[Any]:
        return [pipe for pipe, _ in self._leaves(self.datapipes)] if self._is_long else self.datapipes
