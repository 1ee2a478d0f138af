"""Changes that a loader makes to its private copy of a pipeline."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from datapipes._core.base import kind_of
from datapipes._core.graph import clone, walk, walk_all
from datapipes._core.traits import Kind
from datapipes.iter import Shuffler

__all__ = ["Adapter", "CacheTimeout", "Shuffle"]


class Adapter(ABC):
    """A pipe-to-pipe function for `DataLoader2`'s second argument."""

    @abstractmethod
    def __call__(self, datapipe: Any) -> Any:
        """Return the pipe to read, which may be `datapipe`, changed in place."""


def _having(datapipe: Any, method: str) -> list[Any]:
    return [pipe for pipe in walk_all(datapipe) if hasattr(type(pipe), method)]


class Shuffle(Adapter):
    """Switch all shuffling stages on or off; None leaves them.

    Where there is none, True adds one before the pipeline's only sharding point, or else at its end.

    >>> from dataloader2 import DataLoader2
    >>> list(DataLoader2(Shuffler(range(4)), Shuffle(False)))
    [0, 1, 2, 3]
    """

    def __init__(self, enable: bool | None = True) -> None:
        self.enable = enable

    def __call__(self, datapipe: Any) -> Any:
        if self.enable is None:
            return datapipe
        stages = _having(datapipe, "set_shuffle")
        for stage in stages:
            stage.set_shuffle(self.enable)
        if stages or not self.enable:
            return datapipe
        points = [pipe for pipe in walk(datapipe) if kind_of(pipe) is Kind.SHARD]
        return clone(datapipe, _shuffled_before) if len(points) == 1 else Shuffler(datapipe)


def _shuffled_before(pipe: Any) -> Any:
    if kind_of(pipe) is Kind.SHARD:
        pipe.datapipe = Shuffler(pipe.datapipe)
    return pipe


class CacheTimeout(Adapter):
    """Set how many seconds every disk cache waits for another writer of the same entry."""

    def __init__(self, timeout: float | None = None) -> None:
        if timeout is None or timeout < 0:
            raise ValueError(
                f"CacheTimeout needs a number of seconds, such as CacheTimeout(600), got {timeout!r}."
            )
        self.timeout = timeout

    def __call__(self, datapipe: Any) -> Any:
        for stage in _having(datapipe, "set_timeout"):
            stage.set_timeout(self.timeout)
        return datapipe


class ShuffleSpec(ABC):  # noqa: B024
    """An empty base class, kept so that old imports work."""
