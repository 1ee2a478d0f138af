"""Gives each piece of users' code global generators of its own.

The process has one set of global generators, and at any time it holds the state of one owner: the
training loop or one `Draws`. States are swapped only when the owner changes, so a pipeline with one
function pays once per batch and one with none pays nothing.
"""

from __future__ import annotations

from typing import Any

from datapipes._core.global_state import PublicState, state_access


class Turn:
    """Knows whose state the global generators hold. One thread uses it."""

    def __init__(self) -> None:
        self._access: PublicState | None = None
        self.owner: Draws | None = None
        self._callers: Any = None

    @property
    def access(self) -> PublicState:
        """Made on first use: with workers there may be none."""
        if self._access is None:
            self._access = state_access()
        return self._access

    def hand_to(self, owner: Draws) -> None:
        """Put away the present owner's state."""
        if self.owner is None:
            self._callers = self.access.save()
        elif self.owner.continues:
            self.owner.state = self.access.save()
        self.owner = owner

    def release(self) -> None:
        """Give the generators back to the caller, as it left them."""
        if (owner := self.owner) is not None:
            if owner.continues:
                owner.state = self.access.save()
            self.owner = None
            self.access.load(self._callers)


class Draws:
    """One private stream of global draws. Without a turn (threads, plain loops) it does nothing.

    `continues` says that `enter` may follow, so the state must be kept while others draw.
    """

    __slots__ = ("_key", "_turn", "continues", "state")

    def __init__(self, turn: Turn | None, key: int, continues: bool) -> None:
        self._turn = turn
        self._key = key
        self.continues = continues
        self.state: Any = None

    def seed(self, number: int) -> None:
        """Start the draws that belong to position `number`."""
        turn = self._turn
        if turn is not None:
            if turn.owner is not self:
                turn.hand_to(self)
            turn.access.seed(self._key, number)

    def enter(self) -> None:
        """Go on with the draws since the last `seed`."""
        turn = self._turn
        if turn is not None and turn.owner is not self:
            turn.hand_to(self)
            turn.access.load(self.state)


NO_DRAWS = Draws(None, 0, False)
