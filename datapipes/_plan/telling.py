"""Tells a pipeline's sources the epoch, and refuses to overrule a program that has told them another."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any

import torch

from datapipes._plan.sources import epoch_takers, tell_epoch
from datapipes._torch_shim import IterPipe

# By id, the numbers in each object with a `set_epoch`, when a pipe or a loader last had to do with it.
_seen: dict[int, dict[str, Any]] = {}


def _numbers(taker: Any) -> dict[str, Any]:
    return {
        name: value.item() if isinstance(value, torch.Tensor) else value
        for name, value in getattr(taker, "__dict__", {}).items()
        if type(value) in (int, float) or (type(value) is torch.Tensor and value.is_cpu and not value.ndim)
    }


def note_numbers(takers: list[Any], only_new: bool = False) -> None:
    """From here to the next `tell`, a change of these objects is the program's."""
    for taker in takers:
        if id(taker) in _seen:
            _seen[id(taker)] = _seen[id(taker)] if only_new else _numbers(taker)
            continue
        with suppress(TypeError):  # it has slots, and so no numbers that we would see
            weakref.finalize(taker, _seen.pop, id(taker), None)
            _seen[id(taker)] = _numbers(taker)


def tell(root: IterPipe, epoch: int) -> None:
    """As `forward_epoch` does in a worker, but in the training process."""
    takers = epoch_takers(root)
    found = list(map(_numbers, takers))
    earlier = [_seen.get(id(taker), numbers) for taker, numbers in zip(takers, found)]
    for taker in takers:
        tell_epoch(taker, epoch)
    note_numbers(takers)
    for taker, then, before in zip(takers, earlier, found):
        now = _numbers(taker)
        undone = [name for name, value in before.items() if then.get(name) != value != now.get(name)]
        if undone and any(_in_next_epoch(taker, epoch).get(name) != now.get(name) for name in undone):
            raise RuntimeError(
                f"The program has called {type(taker).__name__}.set_epoch() with another epoch than the "
                f"loader's, which is {epoch}. Call loader.set_epoch(epoch) instead: it tells the sources too."
            )


def _in_next_epoch(taker: Any, epoch: int) -> dict[str, Any]:
    """A number that `set_epoch` only resets, such as a position, is the same in every epoch."""
    tell_epoch(taker, epoch + 1)
    numbers = _numbers(taker)
    tell_epoch(taker, epoch)
    return numbers
