"""Sources that shard or resume by themselves: `sharded=True`, `stateful=True` and torchdata's nodes."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any

from datapipes._core.base import changed_data, label
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.position import Position
from datapipes._samples import copying
from datapipes._samples.holdings import Walk
from datapipes._state import plain_data
from datapipes._threads.worker_info import iterate_as
from datapipes._torch_shim import IterPipe, make_worker_info

# Items between two calls of a source's `state_dict`. A resume reads at most so many again.
_MARK_EVERY = 64
_STREAMS = (io.IOBase, GeneratorType)


def lane_copy(source: Any, name: str | None) -> Any:
    """A copy that shares only what cannot be copied. With the `name` of its stage, that must be no stream."""
    if (twin := copying.everything(source)) is not source:
        return twin
    twin = copying.copy_object(source, copying.everything, always=True)
    theirs = set(map(id, Walk(_STREAMS).through(source).values())) if name else set()
    for path, stream in Walk(_STREAMS).through(twin).items() if theirs else ():
        if id(stream) in theirs and (not isinstance(stream, io.IOBase) or _has_position(stream)):
            raise TypeError(
                f"The lanes in one process would share {path} of {name}, which cannot be copied, and so lose "
                "or repeat samples. Open it in __iter__, give the class a __deepcopy__, or use "
                "MultiProcessingReadingService with one lane for each worker."
            )
    return twin


def _has_position(file: io.IOBase) -> bool:
    return not file.closed and file.readable()


def split_by_itself(ctx: ReadContext, pipe: IterPipe, source: Any) -> Iterator[Any]:
    """Iterate `source` while `get_worker_info()` describes this lane."""
    info = make_worker_info(ctx.reader.lane, ctx.reader.lanes, ctx.key(pipe) >> 1, source)
    return iterate_as(info, source, alone=not ctx.reader.lanes_share_process)


def open_stateful(
    ctx: ReadContext, pipe: IterPipe, at: Position, start: Callable[[Any], tuple[Any, Iterator[Any]]]
) -> Cursor:
    """A cursor whose position is the source's own state at the last mark, and a count of items.

    `start` is given that state or None, and returns the source that has loaded it, and its items.
    """
    state, resume_at = at or (None, 0)
    given = resume_at - resume_at % _MARK_EVERY
    rng = ctx.rng_stream(pipe)
    name = label(pipe)

    def items() -> Iterator[Any]:
        nonlocal state, given
        rng.seed(given)
        source, made = start(None if state is None else plain_data.loads(state))
        for item in made:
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
