"""Gives each piece of users' code global generators of its own.

The process has one set of global generators, and at any time it holds the state of one holder: the
training loop or one `RngStream`. States are swapped only when the holder changes, so a pipeline with one
function pays once per batch and one with none pays nothing.
"""

from __future__ import annotations

from typing import Any

from datapipes._util.global_rng import PublicState, state_access


class GlobalRngOwner:
    """Knows whose state the global generators hold. One thread uses it."""

    def __init__(self) -> None:
        self._access: PublicState | None = None
        self.holder: RngStream | None = None
        self._callers: Any = None

    @property
    def access(self) -> PublicState:
        """Made on first use: with workers there may be none."""
        if self._access is None:
            self._access = state_access()
        return self._access

    def hand_to(self, holder: RngStream) -> None:
        """Put away the present holder's state."""
        if self.holder is None:
            self._callers = self.access.save()
        elif self.holder.continues:
            self.holder.state = self.access.save()
        self.holder = holder

    def release(self) -> None:
        """Give the generators back to the caller, as it left them."""
        if (holder := self.holder) is not None:
            if holder.continues:
                holder.state = self.access.save()
            self.holder = None
            self.access.load(self._callers)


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
