"""What a pipeline's datasets and functions hold: generators to seed, and files that workers cannot share."""

from __future__ import annotations

import io
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from multiprocessing.pool import Pool
from typing import Any

from datapipes._core.base import kind_of, label, plan_of, traits_of
from datapipes._core.context import is_indexed
from datapipes._core.graph import walk
from datapipes._core.traits import Kind
from datapipes._errors.errors import warn
from datapipes._random.held_generators import GENERATORS, HeldGenerators
from datapipes._samples.holdings import Walk, own_attributes
from datapipes._torch_shim import IterPipe

_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Semaphore)
_POOLS = (Executor, Pool)
Found = dict[str, Any]  # by path


class Holdings:
    """Keep one for a loader's life: its walks pass over long lists that the first found nothing in."""

    def __init__(self) -> None:
        self._walk = Walk((*GENERATORS, *_LOCKS, *_POOLS, io.IOBase))
        self.keys: dict[str, int] = {}  # of the generators so far, from the first state of each
        self._unchecked: dict[int, Found] = {}  # by node, what `generators` has found since the last `check`

    def __reduce__(self) -> tuple[Any, ...]:
        return Holdings, ()

    def _by_stage(self, root: IterPipe, known: Mapping[int, Found]) -> Iterator[tuple[IterPipe, Found]]:
        pipes = walk(root)
        for stage in pipes:
            if traits_of(stage).user_code:
                found = known.get(plan_of(stage).node)
                yield stage, self._walk.through(stage, label(stage), pipes) if found is None else found

    def generators(self, root: IterPipe, keys: Mapping[str, int] | None = None) -> HeldGenerators:
        """Those of map-style datasets and functions. `keys` are a saved state's, or the training process's.

        An iterable's own generator decides its order, so it is left to go on as in a plain loop.
        """
        stages = list(self._by_stage(root, {}))
        self._unchecked = {plan_of(stage).node: held for stage, held in stages}
        left = {id(value) for stage, held in stages if _iterates(stage) for value in held.values()}
        found = {
            f"{plan_of(stage).number} {path}": value
            for stage, held in stages
            for path, value in held.items()
            if id(value) not in left
        }
        held = HeldGenerators(found, {**self.keys, **(keys or {})})
        self.keys |= held.keys
        return held

    def check(self, body: IterPipe, workers: int, on_threads: bool, lanes: int, hooked: bool) -> None:
        """`workers` and `lanes` are this rank's; an item pipeline has no lanes.

        With `hooked`, a worker hook may open each worker's own file.
        """
        known, self._unchecked = self._unchecked, {}
        threads = workers > 1 and on_threads
        forked = workers > 0 and not on_threads and not hooked
        lanes_together = lanes > (1 if on_threads else max(1, workers))
        if not (threads or forked or lanes_together):
            return
        for stage, held in self._by_stage(body, known):
            locked = any(issubclass(type(value), _LOCKS) for value in held.values())
            at_once = lanes_together if _iterates(stage) else threads and not locked
            for path, value in held.items():
                if _has_position(value) and (at_once or (forked and workers > 1 and _stays_shared(value))):
                    raise ValueError(_shared_file(path, at_once and not _iterates(stage), at_once))
                if forked and _is_running_pool(value):
                    warn(
                        f"{path} is a pool of the training process, and would never answer a worker process. "
                        "Make it in the function that uses it, or use ThreadedReadingService."
                    )


def _iterates(stage: IterPipe) -> bool:
    return kind_of(stage) in (Kind.SOURCE, Kind.OPAQUE) and not is_indexed(stage)


def _has_position(value: Any) -> bool:
    """Whether this is an open file in which readers seek."""
    with suppress(ValueError, OSError):  # it is closed
        return issubclass(type(value), io.IOBase) and value.readable() and value.seekable()
    return False


def _stays_shared(file: Any) -> bool:
    """On Linux, a forked worker gets a position of its own in each file that is open for reading only."""
    return not isinstance(file, io.BytesIO | io.StringIO) and (sys.platform != "linux" or file.writable())


def _shared_file(path: str, lock_helps: bool, one_process: bool) -> str:
    if lock_helps:
        other_ways = ", keep a threading.Lock beside it and read under that, or use worker processes"
    else:
        other_ways = "" if one_process or sys.platform != "linux" else ", or open it for reading only"
    return (
        f"{path} is an open file, and several readers would share its position and get each other's data. "
        f"Open it in the method that reads it{other_ways}."
    )


def _is_running_pool(value: object) -> bool:
    """An executor starts its threads or processes on first use, so an unused one works in a worker."""
    if issubclass(type(value), Executor):
        state = own_attributes(value)
        return any(map(state.get, ("_threads", "_processes"))) and not state.get("_shutdown")
    return issubclass(type(value), Pool)
