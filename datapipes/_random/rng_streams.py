"""Gives each piece of users' code global generators of its own.

The process has one set of global generators, and at any time it holds the state of one holder: the
training loop or one `RngStream`. States are swapped only when the holder changes, so a pipeline with one
function pays once per batch and one with none pays nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from datapipes._errors.errors import warn
from datapipes._random.global_rng import PublicState, same_state, state_access
from datapipes._random.held_generators import GENERATORS as GENERATORS
from datapipes._random.held_generators import HeldGenerators

T = TypeVar("T")

# Declared code is checked on its first turns, and then on one in so many: a prime, which no pattern follows.
_FIRST_CHECKS, _CHECK_EVERY = 2, 127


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


class _WithHeld(PublicState):
    """The global generators, and after them the held ones."""

    def __init__(self, held: HeldGenerators) -> None:
        self._globals, self._held = state_access(), held

    def seed(self, key: int, number: int) -> None:
        self._globals.seed(key, number)
        self._held.seed(key, number)

    def save(self) -> Any:
        return *self._globals.save(), self._held.save()

    def load(self, state: Any) -> None:
        self._globals.load(state[:4])
        self._held.load(state[4])


class GlobalRngOwner:
    """Knows whose state the global generators hold. One thread uses it."""

    def __init__(self, held: HeldGenerators | None = None) -> None:
        self._access: PublicState | None = None
        self.held = held  # the generators of users' objects, which are treated like the global ones
        self.holder: RngStream | None = None
        self._callers: Any = None  # the caller's state, for as long as it is owed

    @property
    def access(self) -> PublicState:
        """Made on first use: with workers there may be none."""
        if self._access is None:
            self._access = _WithHeld(self.held) if self.held else state_access()
        return self._access

    def hold(self, held: HeldGenerators | None) -> None:
        """Take other held generators from now on."""
        self.release()
        self.held, self._access = held, None

    def drew_since(self, before: Any) -> bool:
        """Whether a global or a held generator has moved since `access.save()` gave `before`."""
        return not all(map(same_state, before, self.access.save()))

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


class DrawCheck:
    """Spot checks on code that is declared free of global draws. A turn is what one seeding would cover.

    A checked turn is seeded as usual, and so are all after one that drew. Code that always draws thus gets
    just the numbers that it would get undeclared.
    """

    def __init__(self, name: str) -> None:
        self._name, self._turns, self._drew = name, 0, False

    def due(self) -> bool:
        """Ask once for each turn. If true, seed it, and `compare` the states before and after."""
        self._turns += 1
        return self._turns <= _FIRST_CHECKS or not self._turns % _CHECK_EVERY or self._drew

    def compare(self, before: Any, after: Any) -> None:
        # No error, since the draw may have been another thread's.
        if not self._drew and not all(map(same_state, before[:3], after[:3])):
            self._drew = True
            warn(
                f"A global generator of random, NumPy or torch was used while {self._name} ran, which is "
                "declared with no_global_draws. Such draws may not repeat. Remove the declaration, unless "
                "the draw was another thread's."
            )


class DeclaredStream(RngStream):
    """For code that is declared free of global draws. It leaves the generators alone but for the checks."""

    __slots__ = ("_check", "_seeded")

    def __init__(self, owner: GlobalRngOwner, key: int, name: str) -> None:
        super().__init__(owner, key, continues=False)
        self._check = DrawCheck(name)
        self._seeded: Any = None  # the state that the present turn began with, if it is checked

    def seed(self, number: int) -> None:
        owner = self._owner
        assert owner is not None
        if self._seeded is not None:
            seeded, self._seeded, self.continues = self._seeded, None, False
            self._check.compare(seeded, owner.access.save() if owner.holder is self else self.state)
        if self._check.due():
            super().seed(number)
            self._seeded = self.state = owner.access.save()
            self.continues = True

    def enter(self) -> None:
        if self._seeded is not None:
            super().enter()
