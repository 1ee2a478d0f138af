"""Notes that say where an error happened, without changing its type or arguments, and warnings."""

from __future__ import annotations

import os
import sys
import warnings
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from datapipes._errors.masking import mask, mask_error

E = TypeVar("E", bound=BaseException)

# Where an item came from: a file or source, a unit ("line", "index"; "" for none) and a number.
Origin = tuple[str, str, int] | None

# The way on from a state that cannot be continued. A loader that has not taken the state spells it out.
LEAVE = "or leave this epoch with loader.set_epoch(loader.epoch + 1)"

NEVER_SKIPPED = "_never_skipped"
_STAGE_NOTE = "Raised in the pipeline stage "
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_OURS = tuple(os.path.join(_ROOT, name, "") for name in ("datapipes", "reading_service", "dataloader2"))


class Failure(NamedTuple):
    """Yielded in place of one bad record, so that `on_error` can skip it and keep the rest."""

    error: Exception


class ChangedDataError(RuntimeError):
    """A resumed pass has found other data than the saved one had read."""


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note(note)`, also on Python 3.10."""
    vars(error).setdefault("__notes__", []).append(mask(note))


def never_skipped(error: E) -> E:
    """Mark a mistake in the program, or an outage, so that no `on_error` takes it for bad data."""
    vars(error)[NEVER_SKIPPED] = True
    return error


def blame(error: Exception, stage: str, origin: Origin = None, item: Any = None) -> Exception:
    """Return `error` with a note on its stage and sample. The first, innermost note is the one that stays.

    The secrets of URLs are masked in it.
    A `StopIteration` comes back as a `RuntimeError`, so that no loop takes it for the end of the data.
    """
    if isinstance(error, StopIteration):
        cause, error = error, RuntimeError(f"{stage} raised StopIteration. To end a stream, use header().")
        error.__cause__ = cause
    if not any(note.startswith(_STAGE_NOTE) for note in getattr(error, "__notes__", ())):
        places = [_spell(origin)] if origin else []
        if (name := name_of(item)) and not (origin and origin[0] == name):
            places.append(repr(name))
        add_note(error, _STAGE_NOTE + stage + (f", on {': '.join(places)}" if places else "") + ".")
    mask_error(error)
    return error


def _spell(origin: tuple[str, str, int]) -> str:
    place, unit, number = origin
    return f"{unit} {number} of {place}" if unit else place


def name_of(item: Any) -> str | None:
    """The path or key that an item carries: a path, `(path, data)` or a sample with `__key__`."""
    if isinstance(item, dict):
        item = item.get("__key__")
    elif isinstance(item, tuple) and len(item) == 2:
        item = item[0]
    return mask(str(item))[:300] if isinstance(item, str | os.PathLike) else None


def users_frame() -> tuple[FrameType, int]:
    """The innermost frame outside this library, and its `stacklevel` as the caller counts."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OURS):
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first line outside this library."""
    warnings.warn(mask(message), category, stacklevel=users_frame()[1])
