"""Which fields a source may give as streams in place of bytes, because only parts of them will be read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from datapipes._core.base import has_method, is_stage, plan_of, stage_name
from datapipes._core.graph import inputs, walk
from datapipes._torch_shim import IterPipe

if TYPE_CHECKING:
    from datapipes._core.context import ReadContext

# These choose and order their samples, and show them to nobody.
_PASSING = frozenset(
    {"batch", "batch_by_size", "blend", "concat", "cycle", "header", "mix", "sharding_filter", "shuffle"}
    | {"prefetch", "set_length"}
)


def partly_read_fields(root: IterPipe) -> dict[int, frozenset[Any]]:
    """By a pipe's id, the fields of its outputs that only a stage which reads them by seeking can see.

    Such a stage names them in `_fields_read_in_parts()`, and leaves none of them in its own outputs.
    """
    fields: dict[int, frozenset[Any]] = {id(root): frozenset()}
    for pipe in reversed(walk(root)):
        if has_method(pipe, "_fields_read_in_parts"):
            wanted = cast(Any, pipe)._fields_read_in_parts()
        else:
            wanted = fields[id(pipe)] if is_stage(pipe) and stage_name(pipe) in _PASSING else frozenset()
        for source in inputs(pipe):
            fields[id(source)] = fields.get(id(source), wanted) & wanted
    return fields


def partly_read(source: IterPipe, ctx: ReadContext) -> frozenset[Any]:
    """The fields that `source` may give as seekable streams in this pass."""
    shared = ctx.links.shared
    if "plain root" not in shared:
        return plan_of(source).partly_read
    if "partly read" not in shared:  # a plain loop has no plan
        shared["partly read"] = partly_read_fields(shared["plain root"])
    return frozenset(shared["partly read"].get(id(source), ()))
