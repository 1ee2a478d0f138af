"""Stages whose inputs have names, and may come and go in the middle of an epoch.

The stages of a *named input* are numbered from its name, and the stages after it do not count them. So
adding or removing one shifts no other stage's seeds. A state holds it to its past only once it has been read.
Which input is read for which item is the stage's *schedule*, and that may change for the items still to come.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from datapipes._torch_shim import AnyPipe, IterPipe


class Scheduled:
    """For an indexed stage with named inputs. It reports the items it has given to `Count.reach`.

    `stored` is what `_stored_schedule` returned in the saved run, and `given` how many items had been
    given, or None if they may be any.
    """

    def _named_inputs(self) -> Mapping[str, IterPipe]:
        """All its inputs. No stage is part of two of them, or is read by any other pipe."""
        raise NotImplementedError

    def _stored_schedule(self) -> Any:
        """The schedule as JSON values."""
        raise NotImplementedError

    def _follow(self, stored: Any) -> None:
        """Have this private copy give the items of the saved run."""
        raise NotImplementedError

    def _inputs_read(self, stored: Any, given: int | None) -> set[str]:
        raise NotImplementedError

    def _departure(self, stored: Any, given: int | None) -> tuple[str, str] | None:
        """In words, how the present schedule would have given other items, and the fix. None if it agrees."""
        raise NotImplementedError


def named_inputs(pipe: AnyPipe) -> Mapping[str, IterPipe]:
    return pipe._named_inputs() if isinstance(pipe, Scheduled) else {}
