"""Gives each piece of users' code global generators of its own.

The process has one set of global generators, and at any time it holds the state of one holder: the
training loop or one `RngStream`. States are swapped only when the holder changes, so a pipeline with one
function pays once per batch and one with none pays nothing.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from datapipes._util.global_rng import PublicState, state_access

T = TypeVar("T")

# The generators that users' objects may keep for themselves.
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def surely_followed(work: Callable[[], T], restore: Callable[[], None]) -> T:
    """`work()`, and then `restore()`, which is called again if Ctrl-C lands in it. A `finally` would not."""
    try:
        try:
            return work()
        finally:
            restore()
    except BaseException:
        restore()
        raise


class GlobalRngOwner:
    """Knows whose state the global generators hold. One thread uses it."""

    def __init__(self) -> None:
        self._access: PublicState | None = None
        self.holder: RngStream | None = None
        self._callers: Any = None  # the caller's state, for as long as it is owed

    @property
    def access(self) -> PublicState:
        """Made on first use: with workers there may be none."""
        if self._access is None:
            self._access = state_access()
        return self._access

    def hand_to(self, holder: RngStream) -> None:
        """Put away the present holder's state."""
        if self._callers is None:
            self._callers = self.access.save()
        elif self.holder is not None and self.holder.continues:
            self.holder.state = self.access.save()
        self.holder = holder

    def release(self) -> None:
        """Give the generators back to the caller, as it left them. If Ctrl-C cuts this short, call again."""
        if self._callers is not None:
            holder, self.holder = self.holder, None
            if holder is not None and holder.continues:
                holder.state = self.access.save()
            self.access.load(self._callers)
            self._callers = None


class RngStream:
    """One private stream of global draws. Without an owner (threads, plain loops) it does nothing.

    `continues` says that `enter` may follow, so the state must be kept while others draw.
    """

    __slots__ = ("_key", "_owner", "continues", "state")

    def __init__(self, owner: GlobalRngOwner | None, key: int, continues: bool) -> None:
        self._owner = owner
        self._key = key
        self.continues = continues
        self.state: Any = None

    def seed(self, number: int) -> None:
        """Start the draws that belong to position `number`."""
        owner = self._owner
        if owner is not None:
            if owner.holder is not self:
                owner.hand_to(self)
            owner.access.seed(self._key, number)

    def enter(self) -> None:
        """Go on with the draws since the last `seed`."""
        owner = self._owner
        if owner is not None and owner.holder is not self:
            owner.hand_to(self)
            owner.access.load(self.state)


NO_STREAM = RngStream(None, 0, False)
