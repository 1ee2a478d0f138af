"""The `on_error` policy: which failures are skipped, what is logged, and when enough is enough."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal

from datapipes._errors.errors import add_note

OnError = Literal["raise", "skip"] | Callable[[Exception], Any]

# So many failures in a row are a bug in the code, not bad data.
MAX_IN_A_ROW = 100
_log = logging.getLogger("datapipes")


def check_on_error(on_error: Any) -> OnError:
    """Return `on_error`, or raise if it is no policy."""
    if not callable(on_error) and on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise', 'skip' or a function of the error, got {on_error!r}.")
    return on_error


class Skips:
    """Hears the outcomes of the stages that may skip, in stream order."""

    def __init__(self) -> None:
        self._in_a_row: dict[int, int] = {}
        self._total: Counter[int] = Counter()

    def passed(self, stage: int) -> None:
        self._in_a_row[stage] = 0

    def failed(self, stage: int, error: BaseException) -> None:
        self._in_a_row[stage] = streak = self._in_a_row.get(stage, 0) + 1
        if streak >= MAX_IN_A_ROW:
            add_note(error, f"{streak} samples in a row failed here, so on_error stopped skipping them.")
            raise error
        self._total[stage] += 1
        total = self._total[stage]
        if total <= 3 or str(total).rstrip("0") == "1":
            notes = " ".join(getattr(error, "__notes__", ()))
            _log.warning("Skipped a sample (%d so far): %s: %s %s", total, type(error).__name__, error, notes)
