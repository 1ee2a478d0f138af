"""Recognises calls from Accelerate, which has no hook for the loaders and optimizers that it is given."""

from __future__ import annotations

import sys
from types import FrameType

from datapipes._errors.errors import warn


def caller_in(module: str, *functions: str) -> FrameType | None:
    """The frame of one of `module`'s `functions`, if it is among the nearest callers."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(5):  # enough for our own frames, a wrapper's and a comprehension's
        if frame is None:
            break
        if frame.f_globals.get("__name__") == module and frame.f_code.co_name in functions:
            return frame
        frame = frame.f_back
    return None


def report_rebuilding(fatal: bool) -> None:
    """Tell the fix, if Accelerate is reading a loader's arguments in order to build torch's from them."""
    if caller_in("accelerate.data_loader", "prepare_data_loader", "skip_first_batches") is None:
        return
    message = (
        "Accelerate's prepare() and skip_first_batches() replace this loader with torch's, which neither "
        "resumes exactly nor outlives its workers. Call dataloader2.accelerate.prepare(accelerator, loader), "
        "after which load_state() needs no skipping, or train with dataloader2.transformers.Trainer."
    )
    if fatal:
        raise TypeError(message)
    warn(message)
