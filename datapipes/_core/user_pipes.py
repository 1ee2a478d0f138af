"""Reading pipes that have an `__iter__` of their own: users' and torch's.

Under a loader a user's pipe runs on a private copy whose inputs lead back into the pass. So its buffers
belong to one lane and one pass, and the stages before it are still seeded and sharded.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from datapipes._core.base import has_method, kind_of, label, length_of, level_of, plan_of, traits_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.graph import all_inputs, input_fields, inputs, replace_inputs, walk
from datapipes._core.pipe import IterDataPipe
from datapipes._core.position import Position
from datapipes._core.replay import replay
from datapipes._core.sharding import HeadReader, narrow
from datapipes._core.traits import Kind, Traits
from datapipes._random.held_generators import GENERATORS
from datapipes._random.rng_streams import RngStream
from datapipes._samples import copying
from datapipes._samples.copying import shallow_copy
from datapipes._state.counted_passes import unless_it_counts
from datapipes._torch_shim import (
    SHARDING_PRIORITIES,
    AnyPipe,
    IterPipe,
    TorchIterDataPipe,
    unhooked_iter,
)

_SHARD_FIELDS = ("groups", "num_of_instances", "instance_id")  # what `apply_sharding` sets


def open_copy(ctx: ReadContext, pipe: IterPipe, at: Position) -> Cursor:
    """A cursor over a pipe with an `__iter__` of its own."""
    rng, earlier = ctx.rng_stream(pipe), walk(pipe)[:-1]

    def again(numbers: dict[str, int]) -> Iterator[Any]:
        vars(twin := _private_copy(ctx, pipe, rng)[0]).update(numbers)
        rng.seed(0)
        return _items_of(twin)

    def start() -> Iterator[Any]:
        twin, inherited = _private_copy(ctx, pipe, rng)
        if not earlier:
            return unless_it_counts(twin, lambda: _items_of(twin), again)
        items = _items_of(twin)
        if ctx.reader.lanes > 1 and any(map(level_of, earlier)):
            return chain.from_iterable(_from_own_shard(twin, inherited, items))
        return items

    # Its inputs start again too, so only its outputs can show that one of them has changed.
    digests = not earlier or any(map(may_differ_on_replay, earlier))
    return replay(pipe, start, rng, at, digests, checked=True)


def _items_of(twin: IterPipe) -> Iterator[Any]:
    return map(copying.copy_item, unhooked_iter(twin) if isinstance(twin, IterDataPipe) else iter(twin))


def may_differ_on_replay(pipe: IterPipe) -> bool:
    """Whether this is a source of which only reading can tell if it has changed."""
    traits = traits_of(pipe)
    return traits.lists_files or (traits.replayed and not inputs(pipe))


def _from_own_shard(twin: IterPipe, inherited: _Inherited, items: Iterator[Any]) -> Iterator[Any]:
    """The items in two parts, and an error at the end if they did not come from the sharded inputs."""
    sources = [found for found in inputs(twin) if isinstance(found, _Input)]
    first = list(islice(items, 1))
    yield first
    yield items
    if first and not inherited.passes and not any(source._link.used for source in sources):
        raise RuntimeError(
            f"{label(twin)} gave items without reading the sharded pipe in its attributes, so every worker "
            "gave the same ones. Read it as self.<attribute>, not through a closure or another object."
        )


@dataclass
class _Inherited:
    """What `super().__iter__()` does in the private copy of a user's subclass of a built-in stage."""

    ctx: ReadContext
    rng: RngStream
    shard_before: dict[str, Any]  # a built-in sharding point takes its lane's share by itself
    passes: int = 0

    def __call__(self, twin: IterDataPipe[Any]) -> Iterator[Any]:
        original = shallow_copy(twin)
        replace_inputs(original, lambda found: found._pipe if isinstance(found, _Input) else found)
        vars(original).update(self.shard_before)
        ctx = self.ctx.lap(self.passes)
        self.passes += 1
        for item in original._cursor(ctx, None).without_holes():
            self.rng.enter()
            yield item


def _private_copy(ctx: ReadContext, pipe: IterPipe, rng: RngStream) -> tuple[IterPipe, _Inherited]:
    twin: Any = shallow_copy(pipe)
    fields = input_fields(pipe)
    shared = [twin, plan_of(pipe), *all_inputs(pipe)]
    for name, value in list(vars(twin).items()):
        if name in fields:
            continue
        own = value
        if ctx.reader.lanes_share_process or isinstance(value, GENERATORS):
            own = copying.everything(value, shared)  # what cannot be copied, such as a lock, stays shared
        vars(twin)[name] = copying.collections(value) if own is value else own
    upstream, level = ctx, level_of(pipe)
    if level:
        index, count, upstream = narrow(ctx, level)
        _apply_sharding(twin, index, count)
    if has_method(twin, "set_seed"):
        twin.set_seed(upstream.key(pipe) >> 1)  # a stage that shards must shuffle as all its copies do
    if has_method(twin, "set_epoch"):
        twin.set_epoch(ctx.seeds.epoch)

    def bind(found: AnyPipe) -> AnyPipe:
        return (
            _Input(found, _Link(upstream, rng, bool(level)))
            if isinstance(found, TorchIterDataPipe)
            else found
        )

    replace_inputs(twin, bind)
    inherited = _Inherited(ctx, rng, {name: vars(pipe)[name] for name in _SHARD_FIELDS if name in vars(pipe)})
    object.__setattr__(twin, "_inherited_iter", inherited)
    return twin, inherited


def _apply_sharding(twin: Any, index: int, count: int) -> None:
    takes_group = len(inspect.signature(twin.apply_sharding).parameters) > 2
    if getattr(twin, "groups", None):  # torch's own filter, which already holds a share
        twin.groups = {SHARDING_PRIORITIES.DISTRIBUTED: (twin.num_of_instances, twin.instance_id)}
    group = getattr(twin, "sharding_group_filter", None) or SHARDING_PRIORITIES.MULTIPROCESSING
    twin.apply_sharding(count, index, *[group] * takes_group)


@dataclass
class _Link:
    """How a user's pipe reads one of its inputs."""

    ctx: ReadContext
    rng: RngStream
    is_head: bool
    passes: int = 0
    used: bool = False


class _Input(IterDataPipe[Any]):
    """Stands for an input of a user's pipe, and reads it within the loader's pass."""

    _traits = Traits(Kind.SOURCE)
    _input_names = ("_pipe",)
    _pipe: IterPipe
    _link: _Link

    def __init__(self, pipe: IterPipe, link: _Link) -> None:
        object.__setattr__(self, "_pipe", pipe)
        object.__setattr__(self, "_link", link)

    def _items(self) -> Iterator[Any]:
        link = self._link
        ctx = link.ctx.lap(link.passes)
        link.passes, link.used = link.passes + 1, True
        for item in HeadReader(ctx, self._pipe, None) if link.is_head else ctx.open(self._pipe):
            link.rng.enter()
            yield item
        link.rng.enter()

    def _target(self) -> IterPipe:
        """What attributes go to. torch's `fork` children talk to their common parent this way."""
        if kind_of(self._pipe) is not Kind.OPAQUE:
            return self._pipe
        link = self._link
        link.used = True
        key, shared = ("copy", id(self._pipe), link.ctx.seeds.laps), link.ctx.links.shared
        if key not in shared:
            shared[key] = _private_copy(link.ctx, self._pipe, link.rng)[0]
        return shared[key]

    def __len__(self) -> int:
        return length_of(self._pipe)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target(), name, value)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        return Cursor(self._items(), lambda: None)
