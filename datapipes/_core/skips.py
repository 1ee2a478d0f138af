"""The `on_error` policy: which failures are skipped, what is logged, and when enough is enough."""

from __future__ import annotations

import errno
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Literal

import torch

from datapipes._errors.errors import NEVER_SKIPPED, add_note

OnError = Literal["raise", "skip"] | Callable[[Exception], Any]

# So many failures in a row are a bug in the code, not bad data.
MAX_IN_A_ROW = 100
# A note that is always logged.
REST_SKIPPED = "It came in the middle of an item, so the rest of that item is lost."
_MISTAKES = (NameError, ImportError)
_EXHAUSTED = (MemoryError, torch.OutOfMemoryError)
# The machine or its network has failed, and any sample would have.
_OUTAGES = {"ENOSPC", "EDQUOT", "EMFILE", "ENFILE", "ENOMEM", "ESTALE"}
_OUTAGES |= {"ENOTCONN", "ENETDOWN", "ENETUNREACH", "EHOSTUNREACH"}
_log = logging.getLogger("datapipes")


def check_on_error(on_error: Any) -> OnError:
    """Return `on_error`, or raise if it is no policy."""
    if not callable(on_error) and on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise', 'skip' or a function of the error, got {on_error!r}.")
    return on_error


def check_skippable(error: Exception, on_error: OnError, user_code: bool) -> None:
    """Raise `error` unless it may be the fault of one sample. A function as `on_error` judges outages itself.

    Our own stages have retried a server, and know whether it is an outage. For users' code any failed
    connection or time-out is one.
    """
    misspelt = isinstance(error, AttributeError) and isinstance(error.obj, ModuleType)
    if misspelt or isinstance(error, _MISTAKES) or NEVER_SKIPPED in vars(error):
        add_note(error, "on_error skips only bad data, and this is no fault of one sample.")
        raise error
    outages = (*_EXHAUSTED, ConnectionError, TimeoutError) if user_code else _EXHAUSTED
    if on_error == "skip" and any(
        isinstance(cause, outages) or (isinstance(cause, OSError) and _code_of(cause) in _OUTAGES)
        for cause in _causes(error)
    ):
        add_note(
            error,
            "on_error='skip' skips only bad data, and this is an outage. Pass retries= to try again, or a "
            "function as on_error to skip such samples too.",
        )
        raise error


def _code_of(error: OSError) -> str | None:
    return errno.errorcode.get(error.errno) if isinstance(error.errno, int) else None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


class Skips:
    """Hears the outcomes of the stages that may skip, in stream order."""

    def __init__(self) -> None:
        self._in_a_row: dict[int, int] = {}
        self._total: Counter[int] = Counter()
        self.first: dict[int, BaseException] = {}  # each stage's first error
        self.last: tuple[Exception, Any] | None = None  # the last error that was skipped, and its item

    def passed(self, stage: int) -> None:
        self._in_a_row[stage] = 0

    def failed(self, stage: int, error: BaseException, counts: bool = True) -> None:
        """Without `counts`, the sample was another reader's, which reports it."""
        self._in_a_row[stage] = streak = self._in_a_row.get(stage, 0) + 1
        if streak >= MAX_IN_A_ROW:
            add_note(error, f"{streak} samples in a row failed here, so on_error stopped skipping them.")
            raise error
        self.first.setdefault(stage, error)
        self._total[stage] += counts
        total, notes = self._total[stage], getattr(error, "__notes__", ())
        if counts and (total <= 3 or str(total).rstrip("0") == "1" or REST_SKIPPED in notes):
            _log.warning(
                "Skipped a sample (%d so far): %s: %s %s", total, type(error).__name__, error, " ".join(notes)
            )
