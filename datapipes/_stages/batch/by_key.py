"""`groupby`: lists of the items that share a key."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from datapipes._core.base import function_name, kind_of, label
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.graph import inputs, never_ends
from datapipes._core.group_stage import Feed, GroupStage
from datapipes._core.position import Position
from datapipes._core.sharding import stride
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least, check_callable
from datapipes._torch_shim import DataChunk

_BUFFER = 10_000
# So many keys that the full buffer has forced out are remembered, to notice one that comes back.
_REMEMBERED = 100_000
# Batches of a few kinds, such as aspect ratios, leave up to so many unfinished at the end of a lane.
_KINDS = 16


class Grouper(GroupStage[Any]):
    """Collect the items with one `group_key_fn(item)` into lists; with `keep_key`, into `(key, list)`.

    A group is given when it reaches `group_size`, when it is the largest in a full buffer, or at the end.
    One that a full buffer forces out below `guaranteed_group_size` (by default `group_size`) is an error, or
    is dropped and counted with `drop_remaining`. A resume replays from where the buffer was last empty.

    Without `group_size`, a key has one group. So it is an error if a key comes back after the default buffer
    has forced it out, or if a sharding point has dealt the items out. `buffer_size=None` holds all items, and
    a smaller or larger buffer gives such a group in parts. Shard after this stage, or shard whole files that
    each hold whole groups.

    >>> list(Grouper(range(5), lambda n: n % 2))
    [[0, 2, 4], [1, 3]]
    """

    _stage_name = "groupby"
    _traits = Traits(Kind.GROUP, user_code=True, replayed=True)

    def __init__(
        self,
        datapipe: Any,
        group_key_fn: Callable[[Any], Any],
        *,
        keep_key: bool = False,
        buffer_size: int | None = _BUFFER,
        group_size: int | None = None,
        guaranteed_group_size: int | None = None,
        drop_remaining: bool = False,
    ) -> None:
        super().__init__(datapipe)
        self.group_key_fn = check_callable("group_key_fn", group_key_fn)
        self.keep_key, self.drop_remaining = keep_key, drop_remaining
        self.group_size = None if group_size is None else at_least(1, "group_size", group_size)
        self.buffer_size = (
            None if buffer_size is None else at_least(group_size or 1, "buffer_size", buffer_size)
        )
        if guaranteed_group_size is not None and not 0 < guaranteed_group_size <= (group_size or 0):
            raise ValueError(
                f"guaranteed_group_size must be from 1 to group_size ({group_size}), "
                f"got {guaranteed_group_size!r}."
            )
        self.guaranteed_group_size = guaranteed_group_size or group_size or 1

    def _detail(self) -> str:
        return function_name(self.group_key_fn)

    def _settings(self) -> list[Any]:
        return [self.buffer_size, self.group_size, self.guaranteed_group_size, bool(self.drop_remaining)]

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        if self.group_size is None and _is_dealt(ctx, self.datapipe):
            raise self._split_by_sharding()
        return super()._cursor(ctx, at)

    def group(self, feed: Feed) -> Iterator[Any]:
        for key, members in self._groups(feed):
            yield (key, DataChunk(members)) if self.keep_key else DataChunk(members)

    def _groups(self, feed: Feed) -> Iterator[tuple[Any, list[Any]]]:
        groups: dict[Any, list[Any]] = {}
        forced_out: OrderedDict[Any, None] = OrderedDict()
        held = given = 0
        for item in feed:
            key = self.group_key_fn(item)
            if key in forced_out and not never_ends(self.datapipe):
                raise self._split_by_buffer(key)
            members = groups.setdefault(key, [])
            members.append(item)
            held += 1
            if len(members) != self.group_size:
                if held != self.buffer_size:
                    continue
                sizes = list(map(len, groups.values()))
                key = list(groups)[sizes.index(max(sizes))]
                if self.group_size is None and self.buffer_size == _BUFFER:
                    if len(groups) == 1:
                        raise self._split_by_buffer(key)
                    forced_out[key] = None
                    if len(forced_out) > _REMEMBERED:
                        forced_out.popitem(last=False)
            members = groups.pop(key)
            held -= len(members)
            if len(members) >= self.guaranteed_group_size:
                given += 1
                yield key, members
            elif self.drop_remaining:
                feed.drop(len(members))
            else:
                raise RuntimeError(
                    f"The buffer of {self.buffer_size} items is full, and its largest group, {key!r}, has "
                    f"{len(members)} of {self.guaranteed_group_size}. Raise buffer_size, lower "
                    "guaranteed_group_size, or pass drop_remaining=True."
                )
            if not groups:
                return
        # Where most groups of a stated size stay unfinished, their other items went to other readers.
        if self.group_size and len(groups) > max(_KINDS, given) and _is_dealt(feed._ctx, self.datapipe):
            raise self._split_by_sharding()
        yield from groups.items()

    def _split_by_buffer(self, key: Any) -> RuntimeError:
        return RuntimeError(
            f"The items of the group {key!r:.100} do not all fall within a buffer of {_BUFFER:,}, so it "
            "would come in parts. Pass buffer_size=None to hold all groups, or group_size= for parts."
        )

    def _split_by_sharding(self) -> ValueError:
        return ValueError(
            f"{label(self)} comes after the sharding point, which deals the items of a group to different "
            "workers and ranks. Put sharding_filter() after groupby()."
        )


def _is_dealt(ctx: ReadContext, pipe: Any) -> bool:
    """Whether the items of `pipe` are divided one by one among several readers, and not file by file."""
    if kind_of(pipe) is Kind.SHARD and stride(ctx, pipe)[1] > 1:
        return True
    return kind_of(pipe) not in (Kind.EXPAND, Kind.OPAQUE) and any(
        _is_dealt(ctx, each) for each in inputs(pipe)
    )
