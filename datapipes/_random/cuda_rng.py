"""Keeps the CUDA generators of a worker process in step with its torch CPU generator.

`GENERATORS` is empty until a worker's own code initialises CUDA, and always in the training process. So
seeding costs nothing where CUDA is unused, never initialises it, and leaves the training loop's draws alone.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

GENERATORS: list[torch.Generator] = []


def adopt() -> None:
    """Called once in a worker process: from the moment that CUDA starts there, its generators are ours."""
    # torch runs these at that moment. Only the second comes after an earlier `torch.manual_seed` of the
    # script's, and only the first is kept if the user's code calls that again.
    with _no_tracebacks():
        torch.cuda._lazy_call(_take_over)
        torch.cuda._lazy_call(_take_over, seed_all=True)


@contextmanager
def _no_tracebacks() -> Iterator[None]:
    """torch keeps the stack of each such call as text, for which it would read every file in that stack."""
    limit, sys.tracebacklimit = getattr(sys, "tracebacklimit", None), 0
    try:
        yield
    finally:
        if limit is None:
            del sys.tracebacklimit
        else:
            sys.tracebacklimit = limit


def _take_over() -> None:
    GENERATORS[:] = torch.cuda.default_generators
    seed()


def seed() -> None:
    """Start each device's generator from the CPU generator's seed."""
    for generator in GENERATORS:
        generator.manual_seed(torch.initial_seed())


def save() -> list[torch.Tensor]:
    return [generator.get_state() for generator in GENERATORS]


def load(states: list[torch.Tensor] | None) -> None:
    """Call it after loading the CPU generator. A state from before CUDA started has drawn nothing there."""
    if not states:
        return seed()
    for generator, state in zip(GENERATORS, states):
        generator.set_state(state)
