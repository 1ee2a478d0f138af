"""Trying again after a failure, with pauses that grow and that differ from one process to the next."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# The pause before a retry doubles from the first value up to the second, in seconds.
FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
# It has no state, so a retry moves no generator, and workers that are seeded alike still pause differently.
_JITTER = random.SystemRandom()


def retry(
    action: Callable[[], T],
    retries: int,
    wait_after: Callable[[Exception], float | None] = lambda error: 0,
    *,
    pauses: tuple[float, float] | None = None,
    sleep: Callable[[float], object] | None = None,
) -> T:
    """Return `action()`, calling it up to `retries` more times while it raises. The last error is raised.

    `wait_after(error)` gives the least seconds to wait, or None if trying again cannot help. To that comes
    a pause, which doubles from the first of `pauses` to the second, less a random part of up to half.

    >>> answers = iter(["busy", "7"])
    >>> retry(lambda: int(next(answers)), 1, pauses=(0, 0))
    7
    """
    pause, longest = pauses or (FIRST_PAUSE, _LONGEST_PAUSE)
    for _ in range(retries):
        try:
            return action()
        except Exception as error:
            if (least := wait_after(error)) is None:
                raise
        (sleep or time.sleep)(least + _JITTER.uniform(pause / 2, pause))
        pause = min(2 * pause, longest)
    return action()
