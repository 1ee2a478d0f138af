"""Holds a pipeline to the record in a saved state, and names the first difference."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from datapipes._core.base import is_stage, label, plan_of, stage_name, traits_of
from datapipes._core.context import is_indexed
from datapipes._core.graph import walk
from datapipes._core.scheduled import Scheduled
from datapipes._core.traits import Kind
from datapipes._plan.plan import Plan
from datapipes._plan.record import Outline, Record, fixed_length, outline_of, outlined_stages, stages_checksum
from datapipes._state.identity import changed_file, difference
from datapipes._state.refusal import StateRefused, inexact
from datapipes._torch_shim import IterPipe


def check_outline(saved: Record, outline: Outline, pipe: IterPipe, hint: str = "") -> None:
    """`outline` is that of `pipe`. Comes first, and is all that a state from between epochs must agree on."""
    if saved.outline != outline:
        raise StateRefused(
            "The state belongs to another pipeline, so its position would mean other samples: "
            f"{_difference(saved, outline, pipe)}. {hint}Restore the pipeline",
            f"\nsaved: {_spell(*saved.outline)}\nnow:   {_spell(*outline)}",
        )


def _difference(saved: Record, outline: Outline, pipe: IterPipe) -> str:
    for number, (was, now, stage) in enumerate(zip(saved.outline, outline, outlined_stages(pipe)), 1):
        if was == now:
            continue
        if not (
            is_stage(stage)
            and was[:-1] == now[:-1]
            and type(was[-1]) is int
            and fixed_length(stage) == now[-1]
        ):
            return f"stage {number} was {_spell(was)}, and is now {_spell(now)}"
        unit = "files" if stage_name(stage) == "list_files" else "items"
        cause = changed_file(saved.data.get(str(number), {}), stage._identity() or {})
        return f"{label(stage)} had {was[-1]:,} {unit}, and now has {now[-1]:,}" + (
            f": {cause}" if cause else ""
        )
    return f"it had {len(saved.outline)} stages, and now has {len(outline)}"


def _spell(*stages: list[Any]) -> str:
    return " -> ".join(f"{name}({', '.join(map(str, settings))})" for name, *settings in stages)


def check_stages(saved: Record, plan: Plan) -> None:
    """Comes before the saved decisions are used, since they mean nothing for other stages."""
    if saved.stages != stages_checksum(plan):
        raise inexact("the reading service adds other stages to the pipeline than it did", "Restore them")


def _stages_read(
    saved: Record, root: IterPipe, given: dict[int, int | None], where: str = ""
) -> Iterator[tuple[IterPipe, str]]:
    """The stages that the past depends on, each with its name for messages. Checks schedules on the way."""
    for count, stage in enumerate(outlined_stages(root), 1):
        key, name = str(plan_of(stage).number), f"stage {count}{where}, {label(stage)},"
        yield stage, name
        if not isinstance(stage, Scheduled):
            continue
        if departure := stage._departure(saved.schedules[key], given.get(id(stage))):
            raise inexact(f"{name} {departure[0]}", departure[1])
        for own in sorted(stage._inputs_read(saved.schedules[key], given.get(id(stage)))):
            source, was = stage._named_inputs()[own], saved.named[key][own]
            if (outline := outline_of(source, lengths=False)) != was:
                words = _difference(Record(was), outline, source)
                raise inexact(
                    f"the source {own!r}{where} has been read, and {words}",
                    "Restore it and add the new one under another name",
                )
            yield from _stages_read(saved, source, {}, f" of the source {own!r}{where}")


def check_record(saved: Record, now: Record, plan: Plan, lanes: int | None, given: int | None) -> None:
    """Refuse the first difference that would change what a position means.

    If the trunk starts with a scheduled stage, `given` may say how many items that has given.
    """
    old = plan.decisions.old_defaults
    for stage, name in _stages_read(saved, plan.output, {id(plan.trunk[0]): given}):
        key = str(number := plan_of(stage).number)
        was, present = (each.inputs.get(key, [number - 1]) for each in (saved, now))
        if was != present:
            raise inexact(f"{name} read the stages {was}, and now reads {present}")
        if changed := _changed(saved.settings, now.settings, key):
            raise inexact(f"{name} {changed}")
        # Since format 2, item stages have got further arguments.
        both = saved.tunables.get(key, {}).keys() & now.tunables.get(key, {}).keys()
        changed = _changed(
            saved.tunables, now.tunables, key, both if old and traits_of(stage).kind is Kind.ITEM else None
        )
        if changed and (why := _read_twice(plan, stage, lanes)):
            raise inexact(f"{name} {changed}, and {why}")
        if words := difference(saved.data.get(key, {}), now.data.get(key, {})):
            raise inexact(f"{name} has other data: {words}", "Restore the data")
        if (number in saved.indexed) != (number in now.indexed):
            ways = (
                ("by index", "in order")
                if stage_name(stage) != "shuffle"
                else ("as a permutation", "in windows")
            )
            first, second = ways if number in saved.indexed else ways[::-1]
            raise inexact(
                f"{name} was read {first}, and would now be read {second}", "Restore the stages before it"
            )
    if saved.classes != now.classes and sorted(saved.classes) == sorted(now.classes):
        raise inexact(f"the sources were {saved.classes}, and are now {now.classes}", "Restore their order")


def _changed(
    saved: dict[str, dict[str, Any]], now: dict[str, dict[str, Any]], key: str, names: set[str] | None = None
) -> str | None:
    was, present = saved.get(key, {}), now.get(key, {})
    for name in sorted(was.keys() | present.keys() if names is None else names):
        if was.get(name) != present.get(name):
            before, after = (
                f"{name}={each[name]!r:.200}" if name in each else f"no {name}" for each in (was, present)
            )
            return f"had {before}, and now has {after}"
    return None


def _read_twice(plan: Plan, stage: IterPipe, lanes: int | None) -> str | None:
    """Why a resume reads some of this stage's earlier outputs again, if it does."""
    in_head = plan.parts()[plan_of(stage).node] == "head"
    if in_head and (lanes != 1 or is_indexed(stage)):
        return "the position counts its earlier outputs"
    tail = set(map(id, plan.tail))
    for later in plan.pipes:
        if later is stage or not any(each is stage for each in walk(later)):
            continue
        traits = traits_of(later)
        shares_seeding = traits.user_code and plan_of(later).seed_interval > 1 and id(later) not in tail
        buffers = traits.kind in (Kind.EXPAND, Kind.GROUP, Kind.OPAQUE) and not traits.resumes_in_place
        if buffers or (traits.kind is Kind.ITEM and shares_seeding):
            return f"{label(later)} resumes by reading some of its earlier outputs again"
    return None
