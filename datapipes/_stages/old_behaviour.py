"""Whether stages that are built from now on give torchdata 0.9's results where ours differ.

Only `dataloader2.compat.install()` switches it on. A stage reads it once, in its constructor, so a pipeline
keeps its meaning afterwards and in every worker.
"""

from __future__ import annotations

import linecache

from datapipes._errors.errors import users_frame

enabled = False


def applies() -> bool:
    """For a stage that is being built. Code that never names torchdata was written for our results."""
    if not enabled:
        return False
    frame = users_frame()[0]
    lines = linecache.getlines(frame.f_code.co_filename, frame.f_globals)
    return not lines or any("torchdata" in line for line in lines)
