"""A loader as a node of `torchdata.nodes`. For the other way, wrap a node in `IterableWrapper`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torchdata.nodes import BaseNode

from dataloader2.dataloader2 import DataLoader2

__all__ = ["LoaderNode"]


class LoaderNode(BaseNode):
    """Yields a loader's batches, one epoch for each `reset`, with the loader's state as its own.

    >>> from torchdata.nodes import Loader, Mapper
    >>> list(Loader(Mapper(LoaderNode(DataLoader2(range(3))), str)))
    ['0', '1', '2']
    """

    def __init__(self, loader: DataLoader2[Any]) -> None:
        super().__init__()
        self.loader = loader
        self._batches: Iterator[Any] = iter(())
        self._ended = False

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        """Start the next epoch, or continue from a state."""
        super().reset(initial_state)
        if initial_state is None:
            self.loader._driver.leave_used_pass()
        else:
            self.loader.load_state_dict(initial_state["loader"])
        # A node that is restored at its end must end again, though its loader is in the next epoch.
        self._ended = initial_state is not None and initial_state["ended"]
        self._batches = iter(() if self._ended else self.loader)

    def next(self) -> Any:
        """The next batch."""
        try:
            return next(self._batches)
        except StopIteration:
            self._ended = True
            raise

    def get_state(self) -> dict[str, Any]:
        """The loader's state, and whether this pass has ended."""
        return {"loader": self.loader.state_dict(), "ended": self._ended}
