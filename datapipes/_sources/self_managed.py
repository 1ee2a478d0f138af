"""Sources that shard or resume by themselves: `sharded=True`, `stateful=True` and torchdata's nodes."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from datapipes._core.base import changed_data, label
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.position import Position
from datapipes._util import plain_data
from datapipes._util.copying import shallow_copy
from datapipes._util.errors import warn
from datapipes._util.torch_shim import make_worker_info
from datapipes._util.worker_info import iterate_as

if TYPE_CHECKING:
    from datapipes._sources.wrappers import IterableWrapper

# Items between two calls of a source's `state_dict`. A resume reads at most so many again.
_MARK_EVERY = 64
# A larger array of a source is data, not an order, and is not copied for each pass.
_ORDER_BYTES = 1 << 27


def own_copy(source: Any) -> Any:
    """A deep copy of `source`, or `source` itself if it cannot be copied."""
    try:
        return copy.deepcopy(source)
    except Exception:
        return source


def with_own_lists(source: Any) -> Any:
    """`source`, or a copy if it has lists that a pass might shuffle or empty in place."""
    lists = {
        name: value.copy()
        for name, value in getattr(source, "__dict__", {}).items()
        if type(value) is list
        or (type(value) is np.ndarray and value.ndim == 1 and value.nbytes <= _ORDER_BYTES)
    }
    return _with_attributes(source, lists)


def _copy_in_part(source: Any, name: str) -> Any:
    """For one of several lanes in a process: a copy that shares only what cannot be copied."""
    warn(
        f"{name} cannot be copied whole, so the lanes in one process share a part of it. If its position is "
        "in that part, as in an open file, samples are lost or repeated. Give it a __deepcopy__, or use "
        "MultiProcessingReadingService with one lane per worker."
    )
    attributes = getattr(source, "__dict__", {})
    return _with_attributes(source, {key: own_copy(value) for key, value in attributes.items()})


def _with_attributes(source: Any, attributes: dict[str, Any]) -> Any:
    """A shallow copy with these attributes replaced, or `source` itself where that is not safe."""
    kind = type(source)
    # Such a class has more to it than its attributes, or would close what the copy shares.
    if not attributes or hasattr(kind, "__del__") or getattr(kind, "__slots__", None):
        return source
    try:
        twin = shallow_copy(source)
    except TypeError:  # a subclass of a built-in type
        return source
    vars(twin).update(attributes)
    return twin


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
            source = pipe.iterable if pipe._read_once else own_copy(pipe.iterable)
            if ctx.reader.lanes_share_process and source is pipe.iterable and not pipe._read_once:
                source = _copy_in_part(source, name)
            if state is not None:
                source.load_state_dict(plain_data.loads(state))
        for item in split_by_itself(ctx, pipe, source) if pipe._sharded else source:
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
