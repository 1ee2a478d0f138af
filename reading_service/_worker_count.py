"""Arguments that the services with workers share."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, Literal

from datapipes._errors.checks import at_least

WorkerCount = int | Literal["auto"]

DEFAULT_TIMEOUT = 1800.0  # seconds; as long as torch.distributed waits
DEFAULT_PREFETCH_BYTES = 1 << 26
_MOST_AUTOMATIC = 32  # beyond this, memory runs out before speed is gained


def check_timeout(timeout: Any, name: str = "timeout") -> float | None:
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise ValueError(
            f"{name} must be a positive number of seconds, or None for no limit, got {timeout!r}."
        )
    return timeout


def worker_count(num_workers: Any) -> int:
    """A number as it is, or for "auto" this rank's share of the processors that the job may use."""
    if num_workers != "auto":
        return at_least(0, 'num_workers (or "auto")', num_workers)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # A launcher may have pinned this rank to its own processors; then they are not shared again.
    pinned = allowed * local_ranks <= (os.cpu_count() or 1)
    share = min(allowed if pinned else allowed / local_ranks, cgroup_quota() / local_ranks)
    return max(1, min(int(share), _MOST_AUTOMATIC))


def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU quota, in processors, of this process's control group and its parents."""
    quota = math.inf
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / controllers / group
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            values = " ".join(_read(folder / name) for name in files).split()
            if len(values) == 2 and values[0].isdigit():
                quota = min(quota, int(values[0]) / int(values[1]))
    return quota


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
