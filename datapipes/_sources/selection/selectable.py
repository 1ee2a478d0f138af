"""`source[i]`, `column`, `select`, `where` and `split_by`, for every source that has an index.

A *selection* is a shallow copy of a source that also holds the places of its items in the *whole* data. So it
has the source's class, methods and files, and any number of selections in a row cost one look-up.
"""

from __future__ import annotations

import copy
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from datapipes._core.base import label
from datapipes._core.context import ReadContext
from datapipes._core.cursor import HOLE
from datapipes._core.index import Index
from datapipes._core.lookahead import Lookahead
from datapipes._core.pipe import IterDataPipe
from datapipes._errors.checks import at_least, require
from datapipes._random.permutation import Places
from datapipes._samples.copying import shallow_copy
from datapipes._sources.selection import fields
from datapipes._sources.selection.conditions import Condition
from datapipes._sources.selection.parts import check_weights, parts_of
from datapipes._sources.selection.stored import packed, stored_array, unpacked
from datapipes._state.identity import Identity
from datapipes._store.chunk_cache import ChunkCache
from datapipes._store.progress import progress_bar

T_co = TypeVar("T_co", covariant=True)
S = TypeVar("S", bound="Selectable[Any]")

# The number of the first of some items among those that were asked for, and a table of their fields.
Block = tuple[int, Any]

_LOADED_TOGETHER = 256  # items, which may be large
_SHARED_FROM = 1 << 20  # bytes


class Chosen:
    """The places in the whole data of a selection's items."""

    def __init__(self, places: Places) -> None:
        self.places = places
        self.digest = hashlib.sha256(np.ascontiguousarray(places, "<i8").data).hexdigest()
        self.ascending = bool((places[1:] > places[:-1]).all())
        self.by_chunk: tuple[Places, Places | None] | None = None  # what `shuffle(chunks=)` has worked out

    def __getstate__(self) -> Any:
        return {**vars(self), "by_chunk": None}

    def __setstate__(self, state: Any) -> None:
        """Workers that were not forked give up their own copies for one that they share."""
        vars(self).update(state)
        if self.places.nbytes >= _SHARED_FROM:
            self.places = stored_array(ChunkCache(), self.digest, lambda: state["places"])


class Selectable(IterDataPipe[T_co]):
    """A subclass defines `_whole_index`, and gives its length and identity to the `_chosen_` methods."""

    _chosen: Chosen | None = None
    _type_fix = "Compare each column with a value of its type."

    def __getitem__(self, index: Any) -> T_co:
        """The item with this number. A damaged one is an error, whatever `on_error` says."""
        if not hasattr(index, "__index__") or np.ndim(index):
            fix = "column(name)" if isinstance(index, str) else "select(indices)"
            raise TypeError(f"A source is looked up by one item's number, got {index!r:.100}. Use {fix}.")
        return self.__getitems__([index.__index__()])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[T_co]:
        """The items with these numbers, loaded together."""
        source = self
        if getattr(self, "on_error", "raise") != "raise":
            vars(source := shallow_copy(self))["on_error"] = "raise"
        index = source._own_index()
        places = _in_range(self, np.asarray(indices), index.length or 0)
        return index.select(places)(0, len(places)) if len(places) else []

    def column(self, name: str | int) -> NDArray[Any]:
        """One field of all items, as a read-only NumPy array.

        A dotted name reaches into a nested field, as `"json.width"` does into a tar sample's `.json`, and a
        number into a tuple. Where an item has no value, or `on_error` skips it, a column of numbers has NaN,
        which makes integers floats, and any other None. A built-in source reads a column once for each
        machine, and keeps it among the indexes.

        >>> from datapipes.iter import IterableWrapper
        >>> IterableWrapper([{"clip": {"seconds": 1.5}}, {"clip": {"seconds": 4}}]).column("clip.seconds")
        array([1.5, 4. ])
        """

        def make() -> NDArray[Any]:
            places, turns = self._distinct()
            tables = [table for _, table in self._blocks([str(name)], places, None)]
            column = require("pyarrow", "parquet").concat_tables(tables).column(0)
            return packed(column if turns is None else column.take(turns))

        return unpacked(self._kept(["column", str(name)], make))

    def fields(self) -> dict[str, str]:
        """The name of each field's type: from a table's schema, or else from the first item.

        >>> from datapipes.iter import IterableWrapper
        >>> IterableWrapper([{"text": "a", "score": 1.5}]).fields()
        {'text': 'str', 'score': 'float'}
        """
        return fields.field_types(self[0]) if self._count() else {}

    def select(self: S, indices: Any) -> S:
        """A source of the items with these numbers, in this order, or of those where a mask is true.

        >>> from datapipes.iter import IterableWrapper
        >>> letters = IterableWrapper(["a", "b", "c"])
        >>> list(letters.select([2, 0, 2])), list(letters.select([False, True, True]))
        (['c', 'a', 'c'], ['b', 'c'])
        """
        length = self._count()
        if isinstance(indices, slice):
            indices = range(length)[indices]
        if isinstance(indices, range):
            indices = np.arange(indices.start, indices.stop, indices.step)
        given = np.asarray(list(indices) if isinstance(indices, Iterator) else indices)
        if given.dtype == bool and given.ndim == 1:
            if len(given) != length:
                raise ValueError(f"The mask has {len(given):,} values, and {label(self)} {length:,} items.")
            given = np.flatnonzero(given)
        if not given.size:
            raise ValueError(f"select() leaves none of the {length:,} items of {label(self)}.")
        return self._with_places(self._in_whole(_in_range(self, given, length)))

    def where(self: S, filters: Any) -> S:
        """A source of the items that pass `filters`, in their order.

        As in pyarrow, an item with no value passes no test but `not in`.

        Args:
            filters: in pyarrow's spelling, a list of `(column, operator, value)` tests that must all hold,
                a list of such lists of which one must, or a `pyarrow.compute.Expression`. The operators are
                `==`, `!=`, `<`, `<=`, `>`, `>=`, `in` and `not in`. Columns are named as for `column`.

        >>> from datapipes.iter import IterableWrapper
        >>> rows = IterableWrapper([{"lang": "en", "score": 4}, {"lang": "en", "score": 2}])
        >>> list(rows.where([("lang", "==", "en"), ("score", ">", 3)]))
        [{'lang': 'en', 'score': 4}]
        """
        condition = Condition(filters)

        def explain() -> str:
            return f"{label(self)} has the columns {list(dict.fromkeys(self._field_names()))!r:.1000}."

        def make() -> Places:
            places, turns = self._distinct()
            blocks = self._blocks(condition.names(self._field_names), places, condition)
            found = [at + condition.passing(table, explain, self._type_fix) for at, table in blocks]
            passed = np.concatenate([np.zeros(0, np.int64), *found])
            if not len(passed):
                raise ValueError(f"None of the {self._count():,} items passes {condition}. {explain()}")
            return self._in_whole(passed if turns is None else np.flatnonzero(np.isin(turns, passed)))

        return self._with_places(self._kept(["where", condition.key], make))

    def split_by(self: S, column: str | int, weights: Mapping[Any, float], seed: int) -> list[S]:
        """Divide the items by their value in `column`, into one source for each of `weights`, in that order.

        A value's part follows from it, `weights` and `seed` alone. So one speaker is in one part, and more
        files move no item. The weights are shares of the distinct values, and are met only by many of those.

        >>> from datapipes.iter import IterableWrapper
        >>> rows = IterableWrapper([{"speaker": number % 10} for number in range(100)])
        >>> train, valid = rows.split_by("speaker", {"train": 0.8, "valid": 0.2}, seed=0)
        >>> len(train) + len(valid), set(train.column("speaker")) & set(valid.column("speaker"))
        (100, set())
        """
        shares, seed = list(map(float, check_weights(weights))), at_least(-(2**63), "seed", seed)

        @functools.cache
        def parts() -> NDArray[Any]:
            places, turns = self._distinct()
            blocks = self._blocks([str(column)], places, None)
            found = np.concatenate([parts_of(table.column(0), shares, seed) for _, table in blocks])
            return found if turns is None else found[turns]

        def make(number: int, name: Any) -> Places:
            if not len(mine := np.flatnonzero(parts() == number)) and shares[number]:
                raise ValueError(
                    f"No value of {column!r} in {label(self)} falls into the part {name!r}. Give it more "
                    "weight, split by a column with more distinct values, or try another seed."
                )
            return self._in_whole(mine)

        key = ["split_by", str(column), shares, seed]
        return [
            self._with_places(self._kept([*key, number], functools.partial(make, number, name)))
            for number, name in enumerate(weights)
        ]

    # What a source decides

    def _whole_index(self, ctx: ReadContext) -> Index:
        raise NotImplementedError

    def _stored_under(self) -> tuple[ChunkCache, Any] | None:
        """A cache, and all that decides the whole data's items. None if users' code has a say."""
        return None

    def _field_names(self) -> Iterator[str]:
        """For messages, and to match with an expression. It need not be complete."""
        index = self._own_index()
        count = min(index.length or 0, _LOADED_TOGETHER)
        for item in index.select(np.arange(count))(0, count):
            yield from fields.field_names(item)

    def _blocks(
        self, names: list[str], places: Places | None, condition: Condition | None
    ) -> Iterator[Block]:
        """These fields of the whole data's items at `places`, which ascend. None stands for all.

        All tables have one schema. Blocks in which no item can pass `condition` may be left out.
        """
        ctx = ReadContext()
        index = self._narrowed(names, ctx)._whole_index(ctx)
        count = (index.length or 0) if places is None else len(places)

        def wanted(start: int, stop: int) -> Places:
            return np.arange(start, min(stop, count)) if places is None else places[start:stop]

        def loaded() -> Iterator[list[Any]]:
            ahead = Lookahead(ctx, self, index, wanted, count)
            with progress_bar("Reading columns", count, "items") as report_of:
                for start in range(0, count, _LOADED_TOGETHER):
                    ahead.reach(start, start + len(block := wanted(start, start + _LOADED_TOGETHER)))
                    yield [None if item is HOLE else item for item in index.select(block)(0, len(block))]
                    report_of(len(block))(1)

        try:
            yield 0, fields.table_of(label(self), loaded(), names, self._field_names)
        finally:
            ctx.close()

    def _narrowed(self: S, names: list[str], ctx: ReadContext) -> S:
        """A source whose items have these fields, and are quicker to load in `ctx` for lacking others."""
        return self

    def _with_places(self: S, places: Places) -> S:
        twin = shallow_copy(self)
        twin._chosen = Chosen(places)
        return twin

    # What all sources share

    def _indexed(self, ctx: ReadContext) -> Any:
        whole = self._whole_index(ctx)
        if self._chosen is None:
            return whole
        index = whole.through(len(self._chosen.places), self._in_whole)
        index.only_moves = False  # nobody else times the source
        return index

    def _own_index(self) -> Index:
        index = self._indexed(ReadContext())
        assert index is not None
        return index

    def _count(self) -> int:
        """`len()`, with the items that `on_error` may skip."""
        return self._own_index().length or 0

    def _in_whole(self, places: Places) -> Places:
        return places if self._chosen is None else self._chosen.places[places]

    def _of_chosen(self, values: NDArray[Any]) -> NDArray[Any]:
        """Of one value for each item of the whole data, those of this source's items."""
        return values if self._chosen is None else values[self._chosen.places]

    def _chosen_length(self, whole: int) -> int:
        return whole if self._chosen is None else len(self._chosen.places)

    def _chosen_identity(self, whole: Identity) -> Identity:
        if self._chosen is None:
            return whole
        identity = copy.copy(whole)  # its class may know the files' names
        identity["length"] = len(self._chosen.places)
        identity["items"] = crc32(f"{whole.get('items')} {self._chosen.digest}".encode())
        return identity

    def _distinct(self) -> tuple[Places | None, Places | None]:
        """The places to read, ascending, and each item's turn among them if that is not its number."""
        if self._chosen is None or self._chosen.ascending:
            return None if self._chosen is None else self._chosen.places, None
        return np.unique(self._chosen.places, return_inverse=True)

    def _kept(self, what: list[Any], make: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        if (under := self._stored_under()) is None:
            return make()
        return stored_array(under[0], [self._items_key(), what], make)

    def _items_key(self) -> Any:
        """Tells this source's items from all others on the machine, if it has `_stored_under`."""
        return [(self._stored_under() or [None])[-1], self._chosen and self._chosen.digest]


def _in_range(source: Selectable[Any], given: NDArray[Any], length: int) -> Places:
    """A copy of `given`, counted from the start."""
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise TypeError(f"Expected a list of item numbers, or of True and False, got {given!r:.100}.")
    low, high = int(given.min(initial=0)), int(given.max(initial=-1 if given.dtype.kind == "i" else 0))
    if given.size and (low < -length or high >= length):
        wrong = high if high >= length else low
        raise IndexError(f"Index {wrong:,} is out of range for the {length:,} items of {label(source)}.")
    places = given.astype(np.int64)
    return places % length if low < 0 else places
