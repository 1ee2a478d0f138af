"""A digest of the outputs that a resume would make again and pass over.

Users' code may give others the second time: it has been changed, or it draws from the global generators on
a thread, where nothing seeds them. Passing over those would lose some samples and repeat others.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from datapipes._core.base import label, traits_of
from datapipes._core.context import ReadContext
from datapipes._core.graph import walk
from datapipes._errors.errors import LEAVE, ChangedDataError
from datapipes._state.digest import fingerprint, folded
from datapipes._torch_shim import IterPipe

_KNOWN_BY_NUMBERS = 16  # outputs of one item or group, at most


class Trail:
    """`saved` is the `seen` of the position that `stage` resumes from."""

    def __init__(self, stage: IterPipe, saved: int | None) -> None:
        self._stage, self._saved = stage, saved
        self._total: int | None = None

    @classmethod
    def of(cls, ctx: ReadContext, stage: IterPipe, saved: int | None) -> Trail | None:
        """None where nothing is resumed, or where only our own stages have made the items."""
        return (
            None
            if ctx.plain or not any(traits_of(each).user_code for each in walk(stage))
            else cls(stage, saved)
        )

    def following(self, outputs: Iterator[Any]) -> Iterator[Any]:
        """The outputs of one item or group.

        Floats may hold harmless noise, so they count only where nothing else tells two outputs apart.
        """
        total = last = by_numbers = 0
        for output in outputs:
            total = folded(total, value := fingerprint(output))
            if value == last and by_numbers < _KNOWN_BY_NUMBERS:
                total, by_numbers = folded(total, fingerprint(_rounded(output))), by_numbers + 1
            self._total, last = total, value
            yield output
        self._total = None

    @property
    def seen(self) -> int | None:
        return self._total if self._saved is None else self._saved

    def confirm(self) -> None:
        """Call it when the outputs from before the resume have been added again."""
        if self._saved not in (None, self._total):
            raise not_repeated(self._stage)
        self._saved = None


def not_repeated(stage: IterPipe) -> ChangedDataError:
    return ChangedDataError(
        f"Cannot resume: {label(stage)} does not give what it gave before the state was saved. Either its "
        "data or a function has changed, or a function draws from the global generators on a thread or "
        "before prefetch(), where those draws do not repeat; those of random_map() and of worker processes "
        f"do. Restore what has changed, {LEAVE}."
    )


def _rounded(value: Any, depth: int = 3) -> str:
    """A few of a sample's numbers, without the last bits, in which machines differ."""
    if isinstance(value, float | np.floating):
        return f"{value:.3e}"
    if type(value) is torch.Tensor and value.layout is torch.strided and value.is_cpu and not value.is_nested:
        flat = value.detach().reshape(-1)
        return _rounded(flat[:: len(flat) // 8 + 1].tolist())
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return _rounded(value.flat[:: value.size // 8 + 1].tolist())
    if depth and isinstance(value, dict):
        return " ".join(sorted(_rounded(part, depth - 1) for part in value.values()))
    if depth and isinstance(value, list | tuple):
        return " ".join(_rounded(part, depth - 1) for part in value[:8])
    return str(value) if isinstance(value, int) else ""
