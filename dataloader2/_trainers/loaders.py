"""The few things that a trainer must do in one way for `DataLoader2`, and in another for `DataLoader`."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

from dataloader2._drop_in.loader import DataLoader
from dataloader2.dataloader2 import DataLoader2

Loader = DataLoader2[Any] | DataLoader[Any]
LOADERS = (DataLoader2, DataLoader)


def length_of(loader: Sized) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


class Bookmark:
    """A loader's state, taken before a batch is read ahead. Only saving it fails if it cannot be saved."""

    def __init__(self, loader: Any) -> None:
        self._state: dict[str, Any] | TypeError
        try:
            self._state = loader.state_dict()
        except TypeError as error:
            self._state = error

    def state(self) -> dict[str, Any]:
        if isinstance(self._state, TypeError):
            raise self._state
        return dict(self._state)


def use_programs_generators(loader: object) -> None:
    """Have a resumed loader draw from the global generators as they are, since the trainer restored them.

    Its own copies are older than the trainer's by the step that followed the reading ahead.
    """
    if isinstance(loader, DataLoader):
        loader._run._generators.restore({})


def abandon_loaded_pass(loader: object) -> None:
    """Make the next `iter` start a new pass, as it would have in the run that saved the state."""
    if isinstance(loader, DataLoader2):
        loader.abandon_pass()
    elif isinstance(loader, DataLoader) and loader.step:
        loader._run.leave(loader, loader.epoch + 1)
