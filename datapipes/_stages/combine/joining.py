"""Stages that interleave pipes, or pair their items by position or by key."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np

from datapipes._core.base import changed_data, confirmed, function_name, label, length_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import END, Cursor, verify_together
from datapipes._core.index import Index, joined
from datapipes._core.item_stage import ItemStage
from datapipes._core.position import Position, checksum, split_check, with_check
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least, check_callable
from datapipes._errors.errors import blame
from datapipes._random.permutation import Places
from datapipes._samples.copying import copy_item
from datapipes._stages.combine.combining import Combiner, Pairing
from datapipes._torch_shim import TorchIterDataPipe

T_co = TypeVar("T_co", covariant=True)


class Multiplexer(Combiner[T_co]):
    """Yield one item from each pipe in turn, in whole rounds, until the shortest ends.

    >>> list(Multiplexer("abc", range(2)))
    ['a', 0, 'b', 1]
    """

    _stage_name = "mux"

    def __len__(self) -> int:
        return len(self.datapipes) * min(map(length_of, self.datapipes))

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        at, check = split_check(at)
        marks, given = at or (None, 0)
        sources = self._open_all(ctx, marks)

        def items() -> Iterator[Any]:
            nonlocal marks, given, check
            for row in zip(*sources):
                if marks is None:
                    check = confirmed(self, check, checksum([source.position() for source in sources]))
                for item in row[given:]:
                    given = (given + 1) % len(row)
                    if not given:
                        marks, check = [source.position() for source in sources], None
                    yield item
            if given:
                raise changed_data(self)

        return Cursor(items(), lambda: with_check((marks, given), check), lambda: sources[given - 1].origin())

    def _indexed(self, ctx: ReadContext) -> Index | None:
        if (sources := self._index_all(ctx)) is None:
            return None
        rounds = min((source.length for source in sources if source.length is not None), default=None)

        def locate(positions: Places) -> tuple[Places, Places]:
            local, which = np.divmod(positions, len(sources))
            return which, local

        length = None if rounds is None else rounds * len(sources)
        return joined(length, locate, sources.__getitem__, sources)


class MultiplexerLongest(Combiner[T_co]):
    """Yield one item from each pipe in turn, passing over those that have ended.

    >>> list(MultiplexerLongest("abc", range(1)))
    ['a', 0, 'b', 'c']
    """

    _stage_name = "mux_longest"
    _traits = Traits(Kind.GROUP, resumes_in_place=True)

    def __len__(self) -> int:
        return sum(map(length_of, self.datapipes))

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        marks, last = at or (None, -1)
        sources = verify_together(self._open_all(ctx, marks), marks or ())

        def items() -> Iterator[Any]:
            nonlocal last
            live = [(last + 1 + step) % len(sources) for step in range(len(sources))]
            while live:
                for place in tuple(live):
                    if (item := next(sources[place].items, END)) is END:
                        live.remove(place)
                    else:
                        last = place
                        yield item

        return Cursor(
            items(), lambda: ([source.position() for source in sources], last), lambda: sources[last].origin()
        )


class ZipperLongest(Pairing):
    """Yield tuples of one item from each pipe, with `fill_value` for those that have ended.

    >>> list(ZipperLongest("ab", range(1)))
    [('a', 0), ('b', None)]
    """

    _stage_name = "zip_longest"

    def __init__(self, *datapipes: Any, fill_value: Any = None) -> None:
        super().__init__(*datapipes)
        self.fill_value = fill_value

    def __len__(self) -> int:
        return max(map(length_of, self.datapipes))

    def _rows(self, *sources: Iterator[Any]) -> Iterator[tuple[Any, ...]]:
        return zip_longest(*sources, fillvalue=self.fill_value)


def _merged(stage: MapKeyZipper | IterKeyZipper, key: Any, item: Any, match: Any) -> Any:
    output = (item, match) if stage.merge_fn is None else stage.merge_fn(item, match)
    return (key, output) if stage.keep_key else output


class MapKeyZipper(ItemStage[Any]):
    """Pair each item with `map_datapipe[key_fn(item)]`, or yield `merge_fn` of the two.

    A dict or a map-style dataset serves as well as a map pipe. It is never sharded.

    >>> list(MapKeyZipper(["ab", "b"], {1: "one", 2: "two"}, len))
    [('ab', 'two'), ('b', 'one')]
    """

    _stage_name = "zip_with_map"
    _traits = Traits(Kind.ITEM, user_code=True, lends=True)
    _input_names = ("datapipe", "map_datapipe")

    def __init__(
        self,
        source_iterdatapipe: Any,
        map_datapipe: Any,
        key_fn: Callable[[Any], Any],
        merge_fn: Callable[[Any, Any], Any] | None = None,
        keep_key: bool = False,
    ) -> None:
        super().__init__(source_iterdatapipe)
        if isinstance(map_datapipe, TorchIterDataPipe) or not hasattr(type(map_datapipe), "__getitem__"):
            raise TypeError(
                f"map_datapipe must be looked up by key, got {type(map_datapipe).__name__}. "
                "Call to_map_datapipe() on it, or use zip_with_iter()."
            )
        self.map_datapipe = map_datapipe
        self.key_fn = check_callable("key_fn", key_fn)
        self.merge_fn = None if merge_fn is None else check_callable("merge_fn", merge_fn)
        self.keep_key = keep_key

    def _detail(self) -> str:
        return function_name(self.key_fn)

    def process(self, item: Any) -> Any:
        key = self.key_fn(item)
        try:
            match = self.map_datapipe[key]
        except LookupError as error:
            raise KeyError(f"key_fn gave {key!r:.100}, which map_datapipe does not have.") from error
        return _merged(self, key, item, match if self.merge_fn is None else copy_item(match))


class IterKeyZipper(Combiner[Any]):
    """Pair each item with the item of `ref_datapipe` that has the same key, or yield `merge_fn` of the two.

    Each reference is used once. Those read early wait in a buffer, and past `buffer_size` the oldest is
    dropped, and an item that needs it raises. A resume replays from where the buffer was last empty.

    >>> list(IterKeyZipper(["a1", "b1"], ["b2", "a2"], lambda text: text[0]))
    [('a1', 'a2'), ('b1', 'b2')]
    """

    _stage_name = "zip_with_iter"
    _traits = Traits(Kind.GROUP, user_code=True, replayed=True)

    def __init__(
        self,
        source_datapipe: Any,
        ref_datapipe: Any,
        key_fn: Callable[[Any], Any],
        ref_key_fn: Callable[[Any], Any] | None = None,
        keep_key: bool = False,
        buffer_size: int | None = 10000,
        merge_fn: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        super().__init__(source_datapipe, ref_datapipe)
        self.key_fn = check_callable("key_fn", key_fn)
        self.ref_key_fn = key_fn if ref_key_fn is None else check_callable("ref_key_fn", ref_key_fn)
        self.keep_key = keep_key
        self.buffer_size = None if buffer_size is None else at_least(1, "buffer_size", buffer_size)
        self.merge_fn = None if merge_fn is None else check_callable("merge_fn", merge_fn)

    def _detail(self) -> str:
        return function_name(self.key_fn)

    def _settings(self) -> list[Any]:
        return [self.buffer_size]

    def __len__(self) -> int:
        return length_of(self.datapipes[0])

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        """The position: both inputs' when the buffer was last empty, and the outputs until then and now."""
        at, check = split_check(at)
        marks, marked, given = at or (None, 0, 0)
        source, references = self._open_all(ctx, marks)
        rng = ctx.rng_stream(self)
        waiting: OrderedDict[Any, Any] = OrderedDict()

        def find(key: Any) -> Any:
            while key not in waiting:
                if (reference := next(references.items, END)) is END:
                    raise BufferError(
                        f"No item of ref_datapipe is left with the key {key!r:.100}. Check that both pipes "
                        f"have it and are sharded alike, or raise buffer_size ({self.buffer_size})."
                    )
                rng.enter()
                if (its_key := self.ref_key_fn(reference)) in waiting:
                    raise ValueError(f"ref_datapipe has the key {its_key!r:.100} twice. Keys must be unique.")
                if its_key != key and len(waiting) == self.buffer_size:
                    ctx.meter(self).drop(1)
                    waiting.popitem(last=False)
                waiting[its_key] = reference
            return waiting.pop(key)

        def items() -> Iterator[Any]:
            nonlocal marks, marked, given, check
            for number, item in enumerate(source.items, marked):
                try:
                    rng.seed(number)
                    match = find(key := self.key_fn(item))
                    if marks is None and number >= given - 1:
                        read = checksum([source.position(), references.position()])
                        check = confirmed(self, check if number < given else None, read)
                    if number < given:
                        continue
                    output = _merged(self, key, item, match)
                    output = output if self.merge_fn is None else copy_item(output)
                except Exception as error:
                    raise blame(error, label(self), source.origin(), item)  # noqa: B904
                given += 1
                if not waiting:
                    marks, marked, check = [source.position(), references.position()], given, None
                yield output

        return Cursor(items(), lambda: with_check((marks, marked, given), check), source.origin)
