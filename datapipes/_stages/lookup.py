"""Stages of map-style pipes. Each passes a list of indices on to its input's `__getitems__`."""

from __future__ import annotations

import pickle
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Sized
from contextlib import suppress
from itertools import accumulate, islice
from operator import itemgetter
from typing import Any, TypeVar

from datapipes._core.chains import Concatenation
from datapipes._core.map_stage import MapStage, in_range
from datapipes._errors.checks import at_least, check_callable
from datapipes._samples.copying import copy_item
from datapipes._samples.gathering import Gatherer, end_to_end, side_by_side
from datapipes._sources.lookup import check_lookup
from datapipes._sources.wrappers import MapToIterConverter
from datapipes._stages.combine.branching import kept_columns
from datapipes._stages.order import shuffling
from datapipes._torch_shim import DataChunk

T_co = TypeVar("T_co", covariant=True)


def unchanged(item: Any) -> Any:
    return item


def _sized(datapipes: tuple[Any, ...]) -> tuple[Any, ...]:
    if not datapipes:
        raise ValueError("At least one pipe is needed.")
    datapipes = tuple(map(check_lookup, datapipes))
    for pipe in datapipes:
        if not isinstance(pipe, Sized):
            raise TypeError(f"{type(pipe).__name__} has no length. Give it __len__.")
    return datapipes


class Mapper(MapStage[T_co]):
    """Apply `fn` to each item when it is looked up. Nothing is remembered.

    >>> Mapper(["a", "b"], str.upper)[1]
    'B'
    """

    def __init__(self, datapipe: Any, fn: Callable[[Any], T_co] = unchanged) -> None:
        self.datapipe = check_lookup(datapipe)
        self.fn = check_callable("fn", fn)
        self._follow(datapipe)

    def _items(self, indices: Sequence[Any]) -> Iterable[T_co]:
        return (copy_item(self.fn(item)) for item in self._look_up(self.datapipe, indices))


class Batcher(MapStage[Any]):
    """Make item i the list of the i-th `batch_size` items. The last may be short, unless `drop_last`.

    >>> Batcher(range(5), 2)[-1]
    [4]
    """

    def __init__(
        self, datapipe: Any, batch_size: int, drop_last: bool = False, wrapper_class: Any = DataChunk
    ) -> None:
        (self.datapipe,) = _sized((datapipe,))
        self.batch_size = at_least(1, "batch_size", batch_size)
        self.drop_last, self.wrapper_class = drop_last, wrapper_class
        self._follow(datapipe)

    def __len__(self) -> int:
        full, rest = divmod(len(self.datapipe), self.batch_size)
        return full + bool(rest and not self.drop_last)

    def _items(self, indices: Sequence[Any]) -> list[Any]:
        rows, size, length = range(len(self.datapipe)), self.batch_size, len(self)
        spans = [rows[in_range(index, length) * size :][:size] for index in indices]
        items = self._look_up(self.datapipe, [row for span in spans for row in span])
        return [self.wrapper_class(list(islice(items, len(span)))) for span in spans]


class Concater(Concatenation, MapStage[T_co]):
    """Put pipes end to end. Negative indices count from the end of the last.

    >>> Concater("ab", "c")[2]
    'c'
    """

    def __init__(self, *datapipes: Any) -> None:
        self.datapipes = _sized(datapipes)
        self._follow(*datapipes)
        self._count_nesting()
        self._measured: tuple[Sequence[Any], list[int]] | None = None

    def _measure(self) -> tuple[Sequence[Any], list[int]]:
        """The parts, and where each starts. A long chain keeps them until it is next asked for its length."""
        parts = self._parts()
        measured = parts, [0, *accumulate(map(len, parts))]
        self._measured = measured if self._is_long else None
        return measured

    def __len__(self) -> int:
        return self._measure()[1][-1]

    def _gatherer(self, of: Callable[[Any], Gatherer | None]) -> Gatherer | None:
        parts = self._parts()
        return end_to_end(list(map(of, parts)), list(map(len, parts)))

    def _items(self, indices: Sequence[Any]) -> Iterable[T_co]:
        sources, starts = self._measured or self._measure()
        wanted: dict[int, list[int]] = defaultdict(list)
        parts = []
        for index in indices:
            index = in_range(index, starts[-1])
            parts.append(part := bisect_right(starts, index) - 1)
            wanted[part].append(index - starts[part])
        loaded = {part: self._look_up(sources[part], local) for part, local in wanted.items()}
        return (next(loaded[part]) for part in parts)


class Zipper(MapStage[tuple[Any, ...]]):
    """Make item i the tuple of every pipe's item i. The length is that of the shortest.

    >>> Zipper("ab", range(5))[-1]
    ('b', 1)
    """

    def __init__(self, *datapipes: Any) -> None:
        self.datapipes = _sized(datapipes)
        self._follow(*datapipes)

    def __len__(self) -> int:
        return min(map(len, self.datapipes))

    def _gatherer(self, of: Callable[[Any], Gatherer | None]) -> Gatherer | None:
        return side_by_side(list(map(of, self.datapipes)))

    def _items(self, indices: Sequence[Any]) -> Iterable[tuple[Any, ...]]:
        # Each pipe would count a negative index from its own end.
        indices = [in_range(i, len(self)) if isinstance(i, int) and i < 0 else i for i in indices]
        return zip(*(self._look_up(pipe, indices) for pipe in self.datapipes))


class _Column(Mapper[Any]):
    """One of the pipes that `unzip` returns, with the attributes that it had in torchdata."""

    def __init__(self, datapipe: Any, column: int) -> None:
        super().__init__(datapipe, itemgetter(column))
        self.instance_id = column

    @property
    def main_datapipe(self) -> Any:
        return self.datapipe


class UnZipper:
    """Return one pipe for each of the items' first `sequence_length` columns, except `columns_to_skip`.

    Each pipe looks up the whole item, so put `in_memory_cache()` first if that is slow or random.

    >>> numbers, letters = UnZipper([(1, "a"), (2, "b")], 2)
    >>> letters[1]
    'b'
    """

    def __new__(
        cls, source_datapipe: Any, sequence_length: int, columns_to_skip: Sequence[int] | None = None
    ) -> Any:
        columns = kept_columns(sequence_length, columns_to_skip)
        return [_Column(source_datapipe, column) for column in columns]


class InMemoryCacheHolder(MapStage[T_co]):
    """Remember each item that is looked up, and give copies of it. It outlasts an epoch's workers.

    >>> InMemoryCacheHolder(Mapper(["a"], str.upper))[0]
    'A'
    """

    _tell: Callable[[bytes], None] | None = None  # in a worker, reaches `_hear` in the training process

    def __init__(self, source_dp: Any) -> None:
        self.datapipe = check_lookup(source_dp)
        self.cache: dict[Any, T_co] = {}
        self._follow(source_dp)

    def _items(self, indices: Sequence[Any]) -> list[T_co]:
        if missing := [index for index in dict.fromkeys(indices) if index not in self.cache]:
            self.cache.update(new := dict(zip(missing, self._look_up(self.datapipe, missing))))
            if self._tell is not None:
                with suppress(Exception):  # what cannot be pickled is made again in the next epoch
                    self._tell(pickle.dumps(new, pickle.HIGHEST_PROTOCOL))
        return [copy_item(self.cache[index]) for index in indices]

    def _hear(self, told: bytes) -> None:
        self.cache.update(pickle.loads(told))


class Shuffler(shuffling.Shuffler[T_co]):
    """An iterable pipe over the items at `indices`, by default all, in a new order in each epoch.

    It stays indexed, so sharding and resuming it load no item that is not needed.

    >>> sorted(Shuffler({"a": 1, "b": 2, "c": 3}, indices=["a", "c"]))
    [1, 3]
    """

    _stage_name = "shuffle"

    def __init__(self, datapipe: Any, *, indices: Iterable[Any] | None = None) -> None:
        super().__init__(MapToIterConverter(check_lookup(datapipe), indices))
