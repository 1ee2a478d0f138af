"""Warnings about what users' objects hold, where workers would give other data than a plain loop."""

from __future__ import annotations

import dis
import io
import mmap
import random
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import suppress
from itertools import pairwise
from multiprocessing.pool import Pool

import numpy as np
import torch

from datapipes._core.base import has_method, kind_of, level_of, plan_of, traits_of, wrapped_by
from datapipes._core.context import is_indexed
from datapipes._core.datasets import counts_its_passes
from datapipes._core.graph import walk
from datapipes._core.traits import Kind
from datapipes._plan.plan import Plan
from datapipes._random.rng_streams import GENERATORS
from datapipes._samples.attributes import Attribute, code_of, is_a, own_attributes, reachable, uses_of

_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_GLOBAL_GENERATORS = (random.seed.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
_SEEDING = {"seed", "manual_seed", "default_rng", "Random", "RandomState", "Generator"}


def hazards(plan: Plan, workers: int, lanes: int, hooked: bool) -> list[str]:
    """`workers` and `lanes` are this rank's. With `hooked`, a worker hook may give each worker its own."""
    threads = workers > 1 and plan.setting.threads
    processes = workers > 1 and not plan.setting.threads
    lanes_together = plan.body.lanes and lanes > (workers if processes else 1)
    parts, found = plan.parts(), []
    for stage in walk(plan.for_workers().root):
        if not traits_of(stage).user_code:
            continue
        held = list(reachable(stage))
        iterates = kind_of(stage) in (Kind.SOURCE, Kind.OPAQUE) and not is_indexed(stage)
        at_once = lanes_together if iterates else threads and not any(is_a(a.value, _LOCKS) for a in held)
        for file in held:
            forked = processes and not hooked and _is_read(file) and _shares_position_after_fork(file)
            if forked or (at_once and (_is_read(file) or (not iterates and _is_sought(file)))):
                found.append(
                    f"{file.path} is an open file, and several readers would share its position and get each "
                    "other's data. Open it in the method that reads it, or read it with os.pread."
                )
        if workers and not plan.setting.threads and not hooked:
            found += (
                f"{pool.path} is a pool of the training process, and would never answer a worker process. "
                "Make it in the function that uses it, or use ThreadedReadingService."
                for pool in held
                if _is_running_pool(pool.value)
            )
        # Every worker reads all of a head that has no index, and there they should draw alike.
        divided = parts[plan_of(stage).node] != "head" or level_of(stage) or is_indexed(stage)
        if processes and divided and not hooked:
            found += _generator_warnings(held)
        if lanes_together and level_of(stage) and counts_its_passes(source := wrapped_by(stage)):
            found.append(_forgets_passes(source))
    return list(dict.fromkeys(found))


def _is_read(found: Attribute) -> bool:
    if is_a(found.value, mmap.mmap):
        return any("seek" in names for names in uses_of(found))
    with suppress(ValueError, OSError):  # it is closed
        if is_a(found.value, io.IOBase) and found.value.readable() and found.value.seekable():
            return any({"write", "fileno"}.isdisjoint(names) for names in uses_of(found))
    return False


def _is_sought(found: Attribute) -> bool:
    """Whether its holder seeks in this, which is a descriptor, or a file that is opened on first use."""
    if found.value is not None and type(found.value) is not int:
        return False
    for code in code_of(found.holder):
        steps = [step.argval for step in dis.get_instructions(code) if step.opcode in dis.hasname]
        if {(found.name, "seek"), ("lseek", found.name)} & set(pairwise(steps)):
            return True
    return False


def _is_running_pool(value: object) -> bool:
    """An executor starts its threads or processes on first use, so an unused one works in a worker."""
    started = is_a(value, Executor) and any(map(own_attributes(value).get, ("_threads", "_processes")))
    return started or is_a(value, Pool)


def _shares_position_after_fork(file: Attribute) -> bool:
    """On Linux, workers get a position of their own in each file that is open for reading only."""
    if is_a(file.value, io.BytesIO | io.StringIO | mmap.mmap):
        return False
    return sys.platform != "linux" or file.value.writable()


def _generator_warnings(held: list[Attribute]) -> Iterator[str]:
    for found in held:
        if not is_a(found.value, GENERATORS) or is_a(found.value, random.SystemRandom):
            continue
        if any(found.value is each for each in _GLOBAL_GENERATORS) or has_method(found.holder, "set_seed"):
            continue
        if (uses := uses_of(found)) and all(map(_SEEDING.isdisjoint, uses)):
            yield (
                f"{found.path} is a random generator, and each worker has a copy of it, so all workers draw "
                "the same numbers. Use random_map(fn), which gives each sample a generator of its own, or "
                "draw from the global generators."
            )


def _forgets_passes(source: object) -> str:
    return (
        f"{type(source).__name__}.{counts_its_passes(source)} changes in each pass, but lanes that share a "
        "process read fresh copies, so every epoch starts from its first value. Give the class a "
        "set_epoch(epoch) method, and make the order from that."
    )
