"""Stages with several outputs. Each reads its input once in a pass, and buffers for the branches that lag."""

from __future__ import annotations

import copy as copying
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypeVar

from datapipes._core.base import function_name, label, length_of, unknown_length
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.pipe import IterDataPipe, as_pipe
from datapipes._core.position import Position
from datapipes._core.sharding import shard_size
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least, check_callable
from datapipes._samples.copying import copy_item
from datapipes._stages.combine.hub import BranchReader, Hubs, Junction, Routed

T_co = TypeVar("T_co", covariant=True)

_COPIES: dict[str | None, Any] = {None: copy_item, "shallow": copying.copy, "deep": copying.deepcopy}


class Branch(Stage[T_co]):
    """One of the pipes that `fork`, `demux`, `round_robin_demux` and `unzip` return."""

    _stage_name = "branch"
    _traits = Traits(Kind.GROUP)
    datapipe: Junction

    def __init__(self, junction: Junction, number: int) -> None:
        super().__init__(junction)
        self.number = number

    @property
    def main_datapipe(self) -> Junction:
        """What this branch shares with its siblings, under its name in torchdata."""
        return self.datapipe

    @property
    def instance_id(self) -> int:
        """`number`, under its name in torchdata."""
        return self.number

    def _detail(self) -> str:
        return f"{self.number} of {label(self.datapipe)}"

    def _settings(self) -> list[Any]:
        return [self.number]

    def __len__(self) -> int:
        return self.datapipe._length(self.number)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        junction, reader = self.datapipe, BranchReader(ctx, self.number, at)
        if ctx.plain:
            junction._plain_hubs.join_plain(junction, reader)
        else:
            ctx.links.shared.setdefault(("hubs", id(junction)), Hubs()).join_planned(junction, reader)
        return reader.cursor()


def _branches(junction: Junction) -> list[IterDataPipe[Any]]:
    return [Branch(junction, number) for number in junction._present]


class _Fork(Junction):
    _stage_name = "fork"
    _aligned = True

    def __init__(self, datapipe: Any, count: int, buffer_size: int, copy: str | None) -> None:
        super().__init__(datapipe, range(count), buffer_size)
        self._copy = _COPIES[copy]

    def _route(self, item: Any, number: int, wanted: Collection[int]) -> Routed:
        return [(branch, self._copy(item) if place else item) for place, branch in enumerate(wanted)]


class _Demux(Junction):
    _stage_name = "demux"
    _traits = Traits(Kind.GROUP, user_code=True)

    def __init__(self, datapipe: Any, count: int, fn: Any, drop_none: bool, buffer_size: int) -> None:
        super().__init__(datapipe, range(count), buffer_size)
        self.num_instances, self.classifier_fn, self.drop_none = count, fn, drop_none

    def _detail(self) -> str:
        return function_name(self.classifier_fn)

    def _length(self, branch: int) -> int:
        raise unknown_length(self)

    def _route(self, item: Any, number: int, wanted: Collection[int]) -> Routed:
        branch = self.classifier_fn(item)
        if branch is None and self.drop_none:
            return ()
        if branch not in range(self.num_instances):
            hint = " Pass drop_none=True to drop such items." if branch is None else ""
            raise ValueError(
                f"classifier_fn must return 0 to {self.num_instances - 1}, got {branch!r}.{hint}"
            )
        return ((int(branch), item),)


class _RoundRobin(Junction):
    _stage_name = "round_robin_demux"

    def __init__(self, datapipe: Any, count: int, buffer_size: int) -> None:
        super().__init__(datapipe, range(count), buffer_size)
        self.num_instances = count

    def _settings(self) -> list[Any]:
        return [self.num_instances]

    def _length(self, branch: int) -> int:
        return shard_size(length_of(self.datapipe), branch, self.num_instances)

    def _route(self, item: Any, number: int, wanted: Collection[int]) -> Routed:
        return ((number % self.num_instances, item),)


class _Unzip(Junction):
    _stage_name = "unzip"
    _aligned = True

    def _route(self, item: Any, number: int, wanted: Collection[int]) -> Routed:
        return [(branch, item[branch]) for branch in wanted]


def kept_columns(sequence_length: int, columns_to_skip: Sequence[int] | None) -> list[int]:
    """The columns that an `unzip` gives."""
    columns, skipped = range(at_least(1, "sequence_length", sequence_length)), set(columns_to_skip or ())
    if not skipped < set(columns):
        raise ValueError(f"columns_to_skip must be within {columns} and leave one, got {columns_to_skip!r}.")
    return [column for column in columns if column not in skipped]


class Forker:
    """Return `num_instances` pipes that each give every item; for 1, the pipe itself.

    A branch that lags more than `buffer_size` items (-1: no limit) raises `BufferError`. Each branch gets
    its own copy of a sample. `copy` may ask for that of `copy.copy` ("shallow") or `copy.deepcopy` ("deep").

    >>> a, b = Forker(iter("xy"), 2)
    >>> list(zip(a, b))
    [('x', 'x'), ('y', 'y')]
    """

    def __new__(
        cls,
        datapipe: Any,
        num_instances: int,
        buffer_size: int = 1000,
        copy: Literal["shallow", "deep"] | None = None,
    ) -> Any:
        if copy not in _COPIES:
            raise ValueError(f"copy must be None, 'shallow' or 'deep', got {copy!r}.")
        if at_least(1, "num_instances", num_instances) == 1:
            return as_pipe(datapipe)
        return _branches(_Fork(datapipe, num_instances, buffer_size, copy))


class Demultiplexer:
    """Return `num_instances` pipes, and send each item to number `classifier_fn(item)`.

    An answer of None is an error, unless `drop_none` drops the item. `buffer_size` is as in `Forker`.

    >>> [list(branch) for branch in Demultiplexer(range(5), 2, lambda n: n % 2)]
    [[0, 2, 4], [1, 3]]
    """

    def __new__(
        cls,
        datapipe: Any,
        num_instances: int,
        classifier_fn: Callable[[Any], int | None],
        drop_none: bool = False,
        buffer_size: int = 1000,
    ) -> Any:
        count = at_least(1, "num_instances", num_instances)
        fn = check_callable("classifier_fn", classifier_fn)
        return _branches(_Demux(datapipe, count, fn, drop_none, buffer_size))


class RoundRobinDemultiplexer:
    """Return `num_instances` pipes, and deal the items to them in turn. `buffer_size` is as in `Forker`.

    >>> [list(branch) for branch in RoundRobinDemultiplexer("abcde", 2)]
    [['a', 'c', 'e'], ['b', 'd']]
    """

    def __new__(cls, datapipe: Any, num_instances: int, buffer_size: int = 1000) -> Any:
        if at_least(1, "num_instances", num_instances) == 1:
            return [as_pipe(datapipe)]
        return _branches(_RoundRobin(datapipe, num_instances, buffer_size))


class UnZipper:
    """Return one pipe for each of the items' first `sequence_length` columns, except `columns_to_skip`.

    `buffer_size` is as in `Forker`.

    >>> [list(column) for column in UnZipper([(1, "a"), (2, "b")], 2)]
    [[1, 2], ['a', 'b']]
    """

    def __new__(
        cls,
        source_datapipe: Any,
        sequence_length: int,
        buffer_size: int = 1000,
        columns_to_skip: Sequence[int] | None = None,
    ) -> Any:
        columns = kept_columns(sequence_length, columns_to_skip)
        return _branches(_Unzip(source_datapipe, columns, buffer_size))
