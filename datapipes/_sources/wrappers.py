"""Pipes made from Python objects: containers, datasets and iterables."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Set, Sized
from typing import Any, ClassVar, TypeVar, overload

from datapipes._core.base import has_method, label, unknown_length
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.datasets import CONTAINERS, View, has_index, identity_of, sample_digest, type_name
from datapipes._core.graph import walk_all
from datapipes._core.index import Index, gathering
from datapipes._core.map_stage import dataset_fetch
from datapipes._core.position import Position
from datapipes._core.replay import replay
from datapipes._core.traits import Kind, Level, Traits, amended
from datapipes._plan.sources import datasets_with
from datapipes._plan.telling import note_numbers
from datapipes._random.rng_streams import NO_STREAM, RngStream
from datapipes._samples import copying
from datapipes._samples.copying import copy_item
from datapipes._sources.gatherers import gatherer_of
from datapipes._sources.one_shot import OneShot
from datapipes._sources.selection.wrapped import SelectableWrapper
from datapipes._sources.self_managed import lane_copy, open_stateful, split_by_itself
from datapipes._sources.tables import TableRows, as_rows, is_instance
from datapipes._state.counted_passes import unless_it_counts
from datapipes._state.identity import Identity
from datapipes._state.pass_starts import PassStarts, Remembering
from datapipes._torch_shim import TorchIterDataPipe, derives

T_co = TypeVar("T_co", covariant=True)


def _check_is_one_split(source: Any) -> None:
    for name in "DatasetDict", "IterableDatasetDict":
        if is_instance(source, "datasets", name):
            raise TypeError(
                f"As a source, this {name} would give the names of its splits, not its rows. Pass one split, "
                'such as dataset["train"].'
            )


def _is_node(source: Any) -> bool:
    nodes = sys.modules.get("torchdata.nodes")
    return nodes is not None and isinstance(source, nodes.BaseNode)


class IterableWrapper(SelectableWrapper[T_co]):
    """A pipe over a container, a map-style dataset, the rows of a table, or any iterable.

    Containers and map-style datasets are read by index, so shuffling, sharding and resuming them is
    arithmetic. A loader reads any other iterable once, in the training process, and replays it on a resume.
    A pandas DataFrame or an Arrow table gives each row as a dict.

    Args:
        deepcopy: copy what the source still holds of each item, so that neither can change the other.
        sharded: the source splits itself by `get_worker_info()`, and is the pipeline's sharding point.
            A loader reads a fresh copy of it in each pass, and tells it the epoch through `set_epoch`.
        stateful: resume through the source's own `state_dict` and `load_state_dict`.

    >>> list(IterableWrapper(range(3)))
    [0, 1, 2]
    """

    _stage_name = "IterableWrapper"
    _input_names: ClassVar[tuple[str, ...]] = ("iterable",)
    _traits = Traits(Kind.SOURCE)
    _starts: PassStarts | None = None  # on a loader's private copy
    _home: int | None = None  # the process to which workers return what they cache

    @overload
    def __init__(
        self, iterable: Iterable[T_co], deepcopy: bool = ..., *, sharded: bool = ..., stateful: bool = ...
    ) -> None: ...

    @overload
    def __init__(
        self: IterableWrapper[Any],
        iterable: object,
        deepcopy: bool = ...,
        *,
        sharded: bool = ...,
        stateful: bool = ...,
    ) -> None: ...

    def __init__(
        self, iterable: Any, deepcopy: bool = True, *, sharded: bool = False, stateful: bool = False
    ) -> None:
        if not hasattr(type(iterable), "__getitem__") and not isinstance(iterable, Iterable):
            hint = " Call it, or wrap it in a class with __iter__." if callable(iterable) else ""
            raise TypeError(f"A source must be iterable or a map-style dataset, got {iterable!r:.100}.{hint}")
        _check_is_one_split(iterable)
        if stateful and not (_is_node(iterable) or hasattr(iterable, "load_state_dict")):
            raise TypeError(f"stateful=True needs load_state_dict(), which {type(iterable).__name__} lacks.")
        self.iterable = as_rows(iterable)
        self.deepcopy = deepcopy
        self._sharded = bool(sharded)
        self._stateful = stateful or _is_node(iterable)
        # These two are shared with the copies that loaders make.
        self._one_shot = OneShot()
        self._remembering: list[Remembering] = []
        note_numbers(datasets_with("set_epoch", [self.iterable]), only_new=True)

    @property
    def _by_index(self) -> bool:
        return not (self._stateful or self._sharded) and has_index(self.iterable)

    @property
    def _wraps_pipe(self) -> bool:
        return derives(self.iterable, TorchIterDataPipe) and not (self._stateful or self._sharded)

    @property
    def _is_container(self) -> bool:
        return isinstance(self.iterable, (*CONTAINERS, TableRows, Set, Mapping, MappingView))

    @property
    def _read_once(self) -> bool:
        return isinstance(self.iterable, Iterator) and not self._wraps_pipe

    def _declare(self) -> Traits:
        return amended(
            self._traits,
            user_code=not self._is_container,
            scans_index=True,
            replayed=not (self._by_index or self._stateful or self._wraps_pipe),
            read_once=self._read_once,
            endless=isinstance(self.iterable, itertools.count | itertools.cycle) or None,
            level=Level.BOTH if self._sharded else Level.NONE,
        )

    def _detail(self) -> str:
        return type_name(self.iterable)

    def _settings(self) -> list[Any]:
        return ["stateful"] * self._stateful + ["sharded"] * self._sharded

    def _wrapped(self) -> object:
        return self.iterable

    def _users_code(self) -> object:
        return self.iterable

    def _rewrap(self, data: object) -> None:
        self.iterable = data

    def _contents(self) -> tuple[int, int] | None:
        return (len(self.iterable), sample_digest(self.iterable)) if self._by_index else None

    def _identity(self) -> Identity | None:
        if not self._by_index:
            return None
        identity = identity_of(self.iterable)
        identity["length"] = len(self.iterable)
        return identity

    def _remember(self) -> PassStarts | None:
        if self._sharded or self._is_container or not self._declare().replayed:
            return None
        if not (self._remembering and self._remembering[0].source is self.iterable):
            self._remembering[:] = [Remembering(self.iterable)]
        self._starts = PassStarts(self._remembering[0])
        return self._starts

    def _caches(self) -> dict[str, Any]:
        """The map-style `in_memory_cache` stages that it reads, by the key of their reports."""
        found = [pipe for pipe in walk_all(self) if has_method(pipe, "_hear")]
        return {f"cache {number} of stage {self._stage_plan.node}": each for number, each in enumerate(found)}

    def _returned_to(self, listeners: dict[str, Callable[[Any], None]]) -> None:
        """In the training process: have workers that end with the epoch report what they have cached."""
        listeners.update({key: cache._hear for key, cache in self._caches().items()})
        self._home = os.getpid()

    def __len__(self) -> int:
        if not isinstance(self.iterable, Sized):
            raise unknown_length(self.iterable)
        return len(self.iterable)

    def _indexed(self, ctx: ReadContext) -> Index | None:
        if self._wraps_pipe:
            return ctx.index(self.iterable, holes=True)
        if not self._by_index:
            return None
        if self._home not in (None, os.getpid()) and ctx.links.report is not None:
            for key, cache in self._caches().items():
                cache._tell = functools.partial(ctx.links.report, key)
        name, data, user_code = label(self), self.iterable, not self._is_container
        # A container's items change only if somebody changes them, and a table makes each row anew.
        exposed = isinstance(data, CONTAINERS) and not self._stage_plan.copied_next
        copies = self.deepcopy and (user_code or exposed)
        return Index(
            len(data),
            lambda places: dataset_fetch(data, places.tolist(), name, user_code, copies),
            lambda place: (name, "index", place),
            user_code,
            gather=gathering(gatherer_of(data)),
        )

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        if self._wraps_pipe:
            return ctx.open(self.iterable, at, holes=True)
        if (index := self._indexed(ctx)) is not None:
            return ctx.scan(self, index, at)
        if _is_node(self.iterable) or (self._stateful and not ctx.plain):
            return open_stateful(ctx, self, at, functools.partial(self._loaded, ctx))
        rng = NO_STREAM if self._is_container else ctx.rng_stream(self)
        return replay(self, lambda: self._iterate(ctx, rng), rng, at, digests=True, checked=not ctx.plain)

    def _loaded(self, ctx: ReadContext, state: Any) -> tuple[Any, Iterator[Any]]:
        """A stateful source that has loaded `state`, and its items."""
        source = self.iterable
        if _is_node(source):
            source.reset(state)
            return source, self._items_of(ctx, source)
        if not self._read_once:  # a source may keep a loaded state, and start its later passes there too
            shared = ctx.reader.lanes_share_process
            source = lane_copy(source, label(self)) if shared else copying.everything(source)
        if state is not None:
            source.load_state_dict(state)
        return source, self._items_of(ctx, source)

    def _iterate(self, ctx: ReadContext, rng: RngStream) -> Iterator[Any]:
        source, previews = self.iterable, ctx.reader.previews
        if self._read_once and not self._one_shot.may_read_again(source, previews):
            return self._items_of(ctx, self._one_shot.open(source, label(self), rng, previews))
        if (twin := self._to_read(ctx)) is source:
            if self._starts is not None and not (ctx.plain or previews):
                self._starts.begin(ctx.seeds.lap_key)
            return self._items_of(ctx, source, self._one_shot)

        def again(numbers: dict[str, int]) -> Iterator[Any]:
            vars(other := self._to_read(ctx)).update(numbers)
            rng.seed(0)
            return self._items_of(ctx, other, OneShot())

        start = functools.partial(self._items_of, ctx, twin, OneShot())
        return start() if previews else unless_it_counts(twin, start, again)

    def _to_read(self, ctx: ReadContext) -> Any:
        """The user's own object where it is read once. A lane reads a copy, since it may be one of many."""
        source, reader = self.iterable, ctx.reader
        if reader.lanes_share_process or reader.previews:
            return lane_copy(source, None if reader.previews else label(self))
        in_lane = not ctx.plain and (self._sharded or ctx.links.open_head is not None)
        return (
            copying.copy_object(source, copying.orders, always=True) if in_lane and self.deepcopy else source
        )

    def _items_of(self, ctx: ReadContext, source: Any, passes: OneShot | None = None) -> Iterator[Any]:
        if self._sharded and not ctx.plain:
            return self._own_items(split_by_itself(ctx, self, source))
        return self._own_items(
            passes.again(source, label(self)) if passes and self._read_once else iter(source)
        )

    def _own_items(self, items: Iterator[Any]) -> Iterator[Any]:
        return map(copy_item, items) if self.deepcopy else items


class _Keyed(View):
    """The items of a map-style pipe at chosen keys."""

    def __init__(self, datapipe: Any, keys: Sequence[Any]) -> None:
        self._datapipe, self._keys = datapipe, keys

    def _parts(self) -> Sequence[object]:
        return [self._keys]

    def _type_name(self) -> str:
        return type(self._datapipe).__name__

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, position: int) -> Any:
        return self._datapipe[self._keys[position]]


class MapToIterConverter(IterableWrapper[T_co]):
    """Yield the items of a map-style pipe at `indices`, by default all of them in order.

    >>> list(MapToIterConverter({"a": 1, "b": 2}, indices=["b"]))
    [2]
    """

    _stage_name = "to_iter_datapipe"
    _input_names = ("iterable", "datapipe")

    def __init__(self, datapipe: Any, indices: Iterable[Any] | None = None) -> None:
        if indices is None and not isinstance(datapipe, Sized):
            raise TypeError(f"{type(datapipe).__name__} has no length. Give it __len__, or pass indices=.")
        if indices is None and isinstance(datapipe, Mapping):
            indices = datapipe.keys()
        if indices is not None:
            super().__init__(_Keyed(datapipe, indices if isinstance(indices, range) else list(indices)))
            self.datapipe = datapipe  # so that graph functions find it
        else:
            super().__init__(datapipe)
