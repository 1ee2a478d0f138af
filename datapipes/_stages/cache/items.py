"""`cache()`: the items of an indexed pipe are made once for each machine, then read from a mapped file."""

from __future__ import annotations

import glob
import os
import secrets
import weakref
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import numpy as np

from datapipes._core.base import label, length_of, traits_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import HOLE, Cursor
from datapipes._core.graph import walk
from datapipes._core.index import Fetch, Index
from datapipes._core.lazy_fetch import LazyFetch
from datapipes._core.position import Position
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.errors import warn
from datapipes._random.permutation import Places
from datapipes._stages.cache.item_codec import decode, encode
from datapipes._stages.cache.item_file import PART, ItemFile
from datapipes._stages.cache.item_making import DrawError, Maker, check_input
from datapipes._stages.cache.item_names import name_of_items, users_settings
from datapipes._store.chunk_cache import FOLDER_VARIABLE, SIZE_VARIABLE, ChunkCache, entry_name

T_co = TypeVar("T_co", covariant=True)

_MISSING = object()


def _remove_files(pattern: str, pid: int) -> None:
    for path in glob.glob(pattern) if pid == os.getpid() else ():
        with suppress(OSError):
            os.unlink(path)


class _Lease:
    """What a pipe object shares with its copies. Items that nothing but its token vouches for go with it."""

    def __init__(self) -> None:
        self.token, self.cache, self.warned = secrets.token_hex(8), ChunkCache(), False
        self.file: ItemFile | None = None  # held, so that it is not evicted between two epochs
        self.take(self.token)

    def take(self, token: str) -> None:
        self.token = token
        pattern = os.path.join(glob.escape(self.cache.folder), PART, f"*-{token}")
        weakref.finalize(self, _remove_files, pattern, os.getpid())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "file": None}

    def warn(self, what: str, error: OSError) -> None:
        if not self.warned:
            self.warned = True
            warn(
                f"cache() keeps {what} in {self.cache.folder}: {error.strerror}. The rest is made again in "
                f"each epoch. Raise {SIZE_VARIABLE}, or set {FOLDER_VARIABLE} to a larger local disk."
            )


class CacheHolder(Stage[T_co]):
    """Keep the items of an indexed pipe in the machine's cache, where all workers and ranks share them.

    The first epoch fills the cache, and what does not fit is made again. The pipe stays indexed, so put
    `shuffle()`, `sharding_filter()` and all that draws after it. An item is made again when a file that it
    came from has changed.

    Args:
        key: names the version of your functions before this stage, so that their items last between runs,
            as those of built-in stages do. Change it whenever they change. Without it they last as long as
            this pipe object.

    >>> from datapipes.iter import IterableWrapper
    >>> calls = []
    >>> pipe = CacheHolder(IterableWrapper(["a", "b"]).map(lambda word: calls.append(word) or word.upper()))
    >>> list(pipe), list(pipe), calls
    (['A', 'B'], ['A', 'B'], ['a', 'b'])
    """

    _stage_name = "cache"
    _traits = Traits(Kind.GROUP, resumes_in_place=True)
    _name: tuple[str, bool] | None = None  # only on a loader's private copy

    def __init__(self, datapipe: Any, key: str | int | None = None) -> None:
        super().__init__(datapipe)
        if not isinstance(key, str | int | None):
            raise TypeError(f"key must be a text or a number that names a version, got {key!r:.100}.")
        check_input(self.datapipe)
        self.key = key
        self._users = None if key is None else users_settings(self.datapipe)
        self._lease = _Lease()

    def __len__(self) -> int:
        return length_of(self.datapipe)

    def _pin(self) -> None:
        check_input(self.datapipe)
        self._name = name_of_items(self.datapipe)
        self._open(self._maker(ReadContext()).length)

    def _proposal(self) -> str | None:
        return self._lease.token

    def _adopt(self, value: str) -> None:
        if value != self._lease.token:
            self._lease.take(value)
            self._open(self._maker(ReadContext()).length)

    def _maker(self, ctx: ReadContext) -> Maker:
        return Maker(ctx, self.datapipe, self._lease.token if self.key is None else repr(self.key))

    def _open(self, length: int) -> ItemFile | None:
        lease, (digest, complete) = self._lease, self._name or name_of_items(self.datapipe)
        name = entry_name(digest, self.key, self._users, length)
        if not complete and self.key is None:
            name += f"-{lease.token}"
        try:
            file = ItemFile(lease.cache, name, length, ".".join(map(label, walk(self.datapipe))))
        except OSError as error:
            file = None
            lease.warn("no items", error)
        lease.file = file
        return file

    def _indexed(self, ctx: ReadContext) -> Index:
        reader = _Reader(self, ctx)
        source = reader.maker.index
        return Index(source.length, reader.select, source.origin, True, source.holes, trace=source.traced)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        return ctx.scan(self, self._indexed(ctx), at)


class _Reader:
    """One thread's pass over a cache."""

    def __init__(self, stage: CacheHolder[Any], ctx: ReadContext) -> None:
        self._stage, self._count, self.maker = stage, ctx.meter(stage).count, stage._maker(ctx)
        self._skipping = [ctx.meter(each) for each in walk(stage.datapipe) if traits_of(each).skips]
        self._skips, self._opened = ctx.meters.skips, False
        self._file: ItemFile | None = None

    def select(self, places: Places) -> Fetch:
        if not self._opened:  # plans make many indexes, and read none
            self._opened, self._file = True, self._stage._open(self.maker.length)
        file, numbers = self._file, places.tolist()
        # The input hears only of what is missing, since it may fetch ahead whatever it is told.
        missing = [number for number in numbers if file is None or not file.has(number)]
        turns = {number: turn for turn, number in enumerate(missing)}
        expected = self.maker.index.select(np.array(missing, np.int64)) if missing else None

        def samples(start: int, stop: int) -> Iterator[Any]:
            for number in numbers[start:stop]:
                if (item := self._kept(number)) is _MISSING:
                    with nullcontext() if file is None or file.refusal else file.claimed(number):
                        if (item := self._kept(number)) is _MISSING:
                            item = self._made(number, expected, turns.get(number))
                yield item

        return LazyFetch(samples, lent=False)

    def _kept(self, number: int) -> Any:
        if self._file is not None and (record := self._file.read(number)) is not None:
            with suppress(LookupError):  # a class of the user's has changed
                stamps, item = decode(record)
                if self.maker.still_hold(stamps):
                    self.maker.pass_on(stamps)
                    self._count.hits += 1
                    for meter in self._skipping:  # or they would see nothing but their failures
                        meter.passed()
                    return item
        return _MISSING

    def _made(self, number: int, fetch: Fetch | None, turn: int | None) -> Any:
        if fetch is None or turn is None:
            fetch, turn = self.maker.index.select(np.array([number], np.int64)), 0
        file, last_skip = self._file, self._skips.last
        try:
            item, stamps = self.maker.make(fetch, turn)
        except DrawError:
            if file is not None:  # earlier items may hold draws too
                _remove_files(glob.escape(file.path), os.getpid())
            raise
        if item is HOLE:
            return item
        record = encode((stamps, item))
        if file is not None and not file.refusal and self._skips.last is last_skip:  # or it may lack a part
            file.write(number, record)
            if file.refusal:
                self._stage._lease.warn("only some items", file.refusal)
        return decode(record)[1]  # exactly what a hit gives
