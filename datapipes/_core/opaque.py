"""Reading users' own iterables and pipes, whose position is only a count of outputs.

Under a loader a user's pipe runs on a private copy whose inputs lead back into the run. So its buffers
belong to one lane and one pass, and the stages before it are still seeded and sharded.
"""

from __future__ import annotations

import copy
import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from datapipes._core.copying import copy_buffers
from datapipes._core.cursor import Cursor, Position
from datapipes._core.digest import digest, next_sample
from datapipes._core.draws import Draws
from datapipes._core.graph import (
    Kind,
    all_inputs,
    input_fields,
    inputs,
    kind_of,
    label,
    replace_inputs,
    shallow_copy,
    walk,
)
from datapipes._core.head import Head, level_of, narrow
from datapipes._core.pipe import IterDataPipe, length_of
from datapipes._core.run import Run
from datapipes._core.torch_shim import SHARDING_PRIORITIES, TorchIterDataPipe, unhooked_iter

_SHARE = ("groups", "num_of_instances", "instance_id")  # what `apply_sharding` sets


def replay(pipe: Any, start: Callable[[], Iterator[Any]], draws: Draws, at: Position, check: bool) -> Cursor:
    """A cursor over `start()` that resumes by skipping. With `check`, the skipped items must be the same."""
    resume_at, expected = at or (0, 0)
    given = seen = 0
    name = label(pipe)

    def items() -> Iterator[Any]:
        nonlocal given, seen
        sample = 0 if check else -1
        draws.seed(0)
        for item in start():
            if given == sample:
                seen, sample = digest((seen, digest(item))), next_sample(sample)
            given += 1
            if given > resume_at:
                yield item
                draws.enter()
            elif given == resume_at and seen != expected:
                break
        else:
            if given >= resume_at:
                return
        raise RuntimeError(
            f"Cannot resume: {name} does not repeat the {resume_at} items that it gave before the state was "
            "saved. Give it a fixed order, wrap it with stateful=True if it has a state_dict, or leave this "
            "epoch with loader.set_epoch(loader.epoch + 1)."
        )

    return Cursor(
        items(), lambda: at if given < resume_at else (given, seen), lambda: (name, "item", given - 1)
    )


def open_opaque(run: Run, pipe: Any, at: Position) -> Cursor:
    """A cursor over a pipe with an `__iter__` of its own."""
    draws = run.draws(pipe)

    def start() -> Iterator[Any]:
        if run.plain:
            return iter(pipe)
        twin = _private_copy(run, pipe, draws)
        items = unhooked_iter(twin) if isinstance(twin, IterDataPipe) else iter(twin)
        if run.lanes > 1 and any(map(level_of, walk(pipe)[:-1])):
            return chain.from_iterable(_from_own_share(twin, items))
        return items

    return replay(pipe, start, draws, at, check=not inputs(pipe))


def _from_own_share(twin: Any, items: Iterator[Any]) -> Iterator[Any]:
    """The items in two parts, and an error at the end if they did not come from the sharded inputs."""
    sources = [found for found in inputs(twin) if isinstance(found, _Input)]
    first = list(islice(items, 1))
    yield first
    yield items
    if first and not twin._inherited_passes and not any(source._used for source in sources):
        raise RuntimeError(
            f"{label(twin)} gave items without reading the sharded pipe in its attributes, so every worker "
            "gave the same ones. Read it as self.<attribute>, not through a closure or another object."
        )


def open_inherited(twin: Any) -> Iterator[Any]:
    """`super().__iter__()` in the private copy of a user's subclass of a built-in stage."""
    original = shallow_copy(twin)
    replace_inputs(original, lambda found: found._pipe if isinstance(found, _Input) else found)
    vars(original).update(twin._share_before)  # a built-in sharding point takes its lane's share by itself
    passes = twin._inherited_passes
    vars(twin)["_inherited_passes"] += 1
    for item in original._cursor(twin._bound.lap(passes), None).without_holes():
        twin._bound_draws.enter()
        yield item


def has_method(pipe: Any, name: str) -> bool:
    return callable(getattr(type(pipe), name, None))


def _private_copy(run: Run, pipe: Any, draws: Draws) -> Any:
    twin = shallow_copy(pipe)
    fields = input_fields(pipe)
    keep = {id(found): found for found in (twin, *all_inputs(pipe))}
    for name, value in list(vars(twin).items()):
        if name in fields:
            continue
        draws_itself = isinstance(value, random.Random | np.random.RandomState)
        vars(twin)[name] = copy.copy(value) if draws_itself else copy_buffers(value)
        if run.crowded or isinstance(value, np.random.Generator | torch.Generator):
            with suppress(Exception):  # what cannot be copied, such as a lock, is meant to be shared
                vars(twin)[name] = copy.deepcopy(value, dict(keep))
    upstream, level = run, level_of(pipe)
    if level is not None:
        index, count, upstream = narrow(run, level)
        takes_group = len(inspect.signature(twin.apply_sharding).parameters) > 2
        if getattr(twin, "groups", None):  # torch's own filter, which already holds a share
            vars(twin)["groups"] = {
                SHARDING_PRIORITIES.DISTRIBUTED: (twin.num_of_instances, twin.instance_id)
            }
        group = getattr(twin, "sharding_group_filter", None) or SHARDING_PRIORITIES.MULTIPROCESSING
        twin.apply_sharding(count, index, *[group] * takes_group)
    if has_method(twin, "set_seed"):
        # A stage that shards must shuffle as all its copies do.
        twin.set_seed(upstream.key(pipe) >> 1)
    if has_method(twin, "set_epoch"):
        twin.set_epoch(run.epoch)

    def bind(found: Any) -> Any:
        return (
            _Input(upstream, found, draws, level is not None)
            if isinstance(found, TorchIterDataPipe)
            else found
        )

    replace_inputs(twin, bind)
    share = {name: value for name, value in vars(pipe).items() if level and name in _SHARE}
    vars(twin).update(_bound=run, _bound_draws=draws, _inherited_passes=0, _share_before=share)
    return twin


class _Input(IterDataPipe[Any]):
    """Stands for an input of a user's pipe, and reads it within the run."""

    def __init__(self, run: Run, pipe: Any, draws: Draws, is_head: bool) -> None:
        vars(self).update(_run=run, _pipe=pipe, _draws=draws, _is_head=is_head, _passes=0, _used=False)

    def _items(self) -> Iterator[Any]:
        run = self._run.lap(self._passes)
        vars(self).update(_passes=self._passes + 1, _used=True)
        for item in Head(run, self._pipe, None) if self._is_head else run.open(self._pipe):
            self._draws.enter()
            yield item
        self._draws.enter()

    def _target(self) -> Any:
        """What attributes go to. torch's `fork` children talk to their common parent this way."""
        if kind_of(self._pipe) is not Kind.OPAQUE:
            return self._pipe
        vars(self)["_used"] = True
        key = ("copy", id(self._pipe), self._run.laps)
        if key not in self._run.shared:
            self._run.shared[key] = _private_copy(self._run, self._pipe, self._draws)
        return self._run.shared[key]

    def __len__(self) -> int:
        return length_of(self._pipe)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target(), name, value)

    def _cursor(self, run: Run, at: Position) -> Cursor:
        return Cursor(self._items(), lambda: None)


_Input._stage_kind = Kind.SOURCE
