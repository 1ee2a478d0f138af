"""Sources that shard or resume by themselves: `sharded=True`, `stateful=True` and torchdata's nodes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from datapipes._core.base import changed_data, label
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.position import Position
from datapipes._errors.errors import warn
from datapipes._samples import copying
from datapipes._state import plain_data
from datapipes._threads.worker_info import iterate_as
from datapipes._torch_shim import make_worker_info

if TYPE_CHECKING:
    from datapipes._sources.wrappers import IterableWrapper

# Items between two calls of a source's `state_dict`. A resume reads at most so many again.
_MARK_EVERY = 64


def lane_copy(source: Any) -> Any:
    """For one of several lanes in a process: a copy that shares only what cannot be copied."""
    twin = copying.everything(source)
    return copying.copy_object(source, copying.everything, always=True) if twin is source else twin


def split_by_itself(ctx: ReadContext, pipe: IterableWrapper[Any], source: Any) -> Iterator[Any]:
    """Iterate `source` while `get_worker_info()` describes this lane."""
    info = make_worker_info(ctx.reader.lane, ctx.reader.lanes, ctx.key(pipe) >> 1, source)
    return iterate_as(info, source)


def open_stateful(ctx: ReadContext, pipe: IterableWrapper[Any], at: Position, is_node: bool) -> Cursor:
    """A cursor whose position is the source's own state at the last mark, and a count of items."""
    state, resume_at = at or (None, 0)
    given = resume_at - resume_at % _MARK_EVERY
    rng = ctx.rng_stream(pipe)
    name = label(pipe)

    def items() -> Iterator[Any]:
        nonlocal state, given
        rng.seed(given)
        if is_node:
            source = pipe.iterable
            source.reset(None if state is None else plain_data.loads(state))
        else:
            # A copy, because a source may keep a loaded state and start its later passes there too.
            source = pipe.iterable if pipe._read_once else copying.everything(pipe.iterable)
            if ctx.reader.lanes_share_process and source is pipe.iterable and not pipe._read_once:
                warn(
                    f"{name} cannot be copied whole, so the lanes in one process share a part of it. If its "
                    "position is in that part, as in an open file, samples are lost or repeated. Give it a "
                    "__deepcopy__, or use MultiProcessingReadingService with one lane per worker."
                )
                source = lane_copy(source)
            if state is not None:
                source.load_state_dict(plain_data.loads(state))
        made = split_by_itself(ctx, pipe, source) if pipe._sharded else iter(source)
        for item in pipe._own_items(source, made):
            given += 1
            marked = given % _MARK_EVERY == 0
            if marked and not ctx.plain:
                state = plain_data.dumps(source.state_dict())
            if given > resume_at:
                yield item
            if marked:
                rng.seed(given)
            else:
                rng.enter()
        if given < resume_at:
            raise changed_data(pipe)

    return Cursor(items(), lambda: (state, max(given, resume_at)), lambda: (name, "item", given - 1))
