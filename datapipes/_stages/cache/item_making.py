"""Reading the input of a `cache()`: without seeds, and with an eye on what each item is made from.

An item is kept with a *stamp*, `[subject, version]`, for each thing that was read to make it and that can
change under the same name: a local file that a source read or a stage was given, or a container's item.
"""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from datapipes._core.base import is_stage, kind_of, label, level_of, traits_of, wrapped_by
from datapipes._core.context import ReadContext
from datapipes._core.cursor import HOLE
from datapipes._core.graph import is_built_in, walk
from datapipes._core.index import Fetch, Index
from datapipes._core.item_stage import ItemStage
from datapipes._core.traits import Kind
from datapipes._random.held_generators import GENERATORS, HeldGenerators
from datapipes._random.permutation import Places
from datapipes._random.rng_streams import GlobalRngOwner
from datapipes._samples.holdings import Walk
from datapipes._stages.cache.item_codec import encode
from datapipes._stages.order.stability import varies
from datapipes._torch_shim import IterPipe

Stamp = list[Any]

# On threads a draw may be another's, and telling takes a second making. So many are spent on that in a pass.
_TRIALS_ON_THREADS = 8


class DrawError(ValueError):
    """A stage before a cache gives other items in each epoch."""


def _draws(what: str) -> DrawError:
    return DrawError(
        f"cache() cannot follow {what}, which draws anew in each epoch: all epochs would get the same draws. "
        "Keep only the steps without chance before cache(), and put the others after it."
    )


def check_input(root: IterPipe) -> None:
    """Refuse the stages that are known to give other items in another epoch or on another rank."""
    for stage in walk(root):
        if traits_of(stage).takes_rng or varies(stage):
            raise _draws(label(stage))
        if level_of(stage):
            raise ValueError(f"cache() is shared by all workers and ranks. Put it before {label(stage)}.")


def _file_version(path: str) -> list[int] | None:
    """None for what is no file. Unlike the time of a modification, that of a change cannot be set back."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None


def _file_stamps(item: Any) -> Iterator[Stamp]:
    """A stamp for each local file that an item names."""
    if isinstance(item, str | os.PathLike):
        if version := _file_version(path := os.fsdecode(item)):
            yield [path, version]
    elif isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            if type(part) not in (int, float):
                yield from _file_stamps(part)


def _files(index: Index, place: int) -> list[str | None]:
    return [location.file for sample in index.traced(place) for location in sample]


def _item_version(item: Any, otherwise: str) -> str:
    try:
        return hashlib.sha256(encode(item).data).hexdigest()[:24]
    except TypeError:
        return otherwise


def _noting(index: Index, note: Callable[[int, Any], None]) -> Index:
    def select(places: Places) -> Fetch:
        fetch = index.select(places)

        def noted(start: int, stop: int) -> list[Any]:
            items = fetch(start, stop)
            for place, item in zip(places[start:stop].tolist(), items):
                note(place, item)
            return items

        return noted

    return replace(index, select=select, gather=None)


@dataclass(frozen=True, slots=True)
class _Watching(ReadContext):
    """The context of the stages before a cache. It has no seeds, and adds to `stamps` what they read."""

    version: str = ""
    stamps: list[Stamp] = field(default_factory=list)
    containers: tuple[IterPipe, ...] = ()

    def key(self, pipe: IterPipe) -> NoReturn:
        raise _draws(label(pipe))

    def index(self, pipe: IterPipe, holes: bool = False) -> Index | None:
        if kind_of(pipe) is Kind.ITEM and isinstance(pipe, ItemStage) and not traits_of(pipe).filters:
            if (source := self.index(pipe.datapipe, holes=True)) is None:
                return None
            source = _noting(source, lambda place, item: self.stamps.extend(_file_stamps(item)))
            # Also with `on_error`, which costs a stage its index elsewhere, as released orders depend on.
            made = pipe._index_over(self, source)
            return made if holes or not made.holes else None
        index = ReadContext.index(self, pipe, holes)
        if index is None or kind_of(pipe) is not Kind.SOURCE:
            return index
        number = next((n for n, container in enumerate(self.containers) if container is pipe), None)
        if number is None:
            return _noting(index, lambda place, item: self.stamps.extend(_file_stamps(_files(index, place))))
        return _noting(
            index,
            lambda place, item: self.stamps.append([[number, place], _item_version(item, self.version)]),
        )


class Maker:
    """Makes the items of `root` one at a time, each with its stamps, and says whether stamps still hold.

    A container's item that cannot be compared holds for one `version`: the user's key, or one pipe object.
    """

    def __init__(self, ctx: ReadContext, root: IterPipe, version: str) -> None:
        self._ctx, stages = ctx, walk(root)
        containers = [
            each for each in stages if wrapped_by(each) is not None and not traits_of(each).user_code
        ]
        self._watching = _Watching(
            ctx.seeds, ctx.reader, ctx.meters, ctx.links, version, [], tuple(containers)
        )
        index = self._watching.index(root, holes=True)
        if index is None or index.length is None:
            blocker = next((each for each in stages if self._watching.index(each, holes=True) is None), root)
            raise TypeError(
                f"cache() needs a finite input that is read by index, and from {label(blocker)} on it is "
                "not. Start from a list or a source such as JsonlSource, and filter with where() or after "
                "cache(). For a stream, use in_memory_cache() or on_disk_cache()."
            )
        self.index, self.length = index, index.length
        self._users = [stage for stage in stages if traits_of(stage).user_code]
        self._generators: GlobalRngOwner | None = None
        self._trials = _TRIALS_ON_THREADS if ctx.seeds.owner is None and not ctx.plain else index.length
        self._containers = [ReadContext().index(each) for each in containers]

    def _current(self, subject: Any) -> Any:
        if type(subject) is str:
            return _file_version(subject)
        number, place = subject
        index = self._containers[number]
        if index is None or place >= (index.length or 0):
            return False
        return _item_version(index.select(np.array([place]))(0, 1)[0], self._watching.version)

    def still_hold(self, stamps: list[Stamp]) -> bool:
        return all(self._current(subject) == version for subject, version in stamps)

    def pass_on(self, stamps: list[Stamp]) -> None:
        """If a later cache is reading this one, its item is made from the same things."""
        if isinstance(outer := self._ctx, _Watching):
            numbers = {id(each): number for number, each in enumerate(outer.containers)}
            for subject, version in stamps:
                if type(subject) is list:
                    subject = [numbers[id(self._watching.containers[subject[0]])], subject[1]]
                outer.stamps.append([subject, version])

    def make(self, fetch: Fetch, turn: int) -> tuple[Any, list[Stamp]]:
        self._watching.stamps.clear()
        item = self._without_draws(fetch, turn) if self._users and self._trials else fetch(turn, turn + 1)[0]
        stamps = list({repr(stamp): stamp for stamp in self._watching.stamps}.values())
        self.pass_on(stamps)
        return item, stamps

    def _without_draws(self, fetch: Fetch, turn: int) -> Any:
        """A draw that does not come again, as when a model is built at its first use, does no harm."""
        if (generators := self._generators) is None:
            code = [
                each._users_code() if is_stage(each) and is_built_in(each) else each for each in self._users
            ]
            held = HeldGenerators(Walk(GENERATORS).through(code, "code"))
            generators = self._generators = GlobalRngOwner(held)
        before, is_ours = generators.access.save(), self._ctx.seeds.owner is not None
        (item,) = fetch(turn, turn + 1)
        if item is not HOLE and generators.drew_since(before):
            self._trials -= 1
            between = generators.access.save()
            (again,) = fetch(turn, turn + 1)
            if generators.drew_since(between) and (
                is_ours or _item_version(again, "") != _item_version(item, "")
            ):
                raise _draws(" or ".join(map(label, self._users)))
        if is_ours:  # later stages draw the same after a miss as after a hit
            generators.access.load(before)
        return item
