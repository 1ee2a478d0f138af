"""A progress bar for work on many files, which appears only if the work is slow."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from datapipes._threads.watchdog import progress

# Hears which fraction of one file is done.
Report = Callable[[float], None]

QUIET_SECONDS = 2.0
# A log file keeps every update, so it gets few.
_SECONDS_BETWEEN = {True: 0.2, False: 30.0}


@functools.cache
def _bar_class() -> Any:
    from tqdm import tqdm

    # tqdm's own lock would fix the start method of multiprocessing, and its monitor thread would be forked.
    return type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})


@contextmanager
def progress_bar(title: str, total: int, unit: str = "B") -> Iterator[Callable[[int], Report]]:
    """Gives a function that makes the `Report` of a file of some size. Any thread may call either."""
    lock = threading.Lock()
    on_screen = sys.stderr is not None and sys.stderr.isatty()
    options = {"unit": unit, "unit_scale": True, "delay": QUIET_SECONDS, "mininterval": 0.2}
    with _bar_class()(desc=title, total=total, disable=sys.stderr is None, **options) as bar:

        def report_of(size: int) -> Report:
            done = 0

            def report(fraction: float) -> None:
                nonlocal done
                before, done = done, int(size * fraction)
                progress()
                with lock:
                    if bar.update(done - before):
                        bar.mininterval = _SECONDS_BETWEEN[on_screen]

            return report

        yield report_of
