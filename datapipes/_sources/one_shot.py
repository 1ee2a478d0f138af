"""Iterators that can be read only once, such as generators."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from datapipes._random.rng_streams import RngStream
from datapipes._samples.copying import copy_item


class OneShot:
    """Gives an iterator to one pass. What a preview has read of it is kept for that pass."""

    def __init__(self) -> None:
        self._spent = False
        self._kept: list[Any] = []
        self._rng: RngStream | None = None  # of the first preview: the iterator's draws go on from there

    def open(self, source: Iterator[Any], name: str, rng: RngStream, previews: bool) -> Iterator[Any]:
        if self._spent:
            raise RuntimeError(
                f"{name} wraps a one-shot iterator that was already read. Pass a list, or an object whose "
                "__iter__ starts again."
            )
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
