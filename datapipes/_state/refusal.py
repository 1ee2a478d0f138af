"""The error for a state that cannot be continued."""

from __future__ import annotations

from datapipes._errors.errors import LEAVE


class StateRefused(ValueError):
    """`text` names the difference and ends in a fix. A loader that has not taken the state sets `way_on`."""

    way_on = LEAVE

    def __init__(self, text: str, details: str = "") -> None:
        super().__init__(text, details)

    def __str__(self) -> str:
        return f"{self.args[0]}, {self.way_on}.{self.args[1]}"


def inexact(difference: str, fix: str = "Restore it") -> StateRefused:
    return StateRefused(f"The state cannot be continued exactly: {difference}. {fix}")
