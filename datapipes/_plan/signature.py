"""All that gives a position inside an epoch its meaning, and the check that it still holds.

It is taken from the plan that runs, at the start of a pass. Stages are given by their `StagePlan.number`, as
text where they are keys, since the signature is stored as JSON.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, cast
from weakref import WeakKeyDictionary
from zlib import crc32

from datapipes._core.base import (
    affects_data,
    is_stage,
    label,
    level_of,
    plan_of,
    stage_name,
    traits_of,
    wrapped_by,
)
from datapipes._core.context import is_indexed
from datapipes._core.datasets import type_name
from datapipes._core.graph import inputs, walk, walk_scope
from datapipes._core.scheduled import Scheduled, named_inputs
from datapipes._core.traits import Kind, Level
from datapipes._errors.errors import LEAVE
from datapipes._plan.decisions import Decisions
from datapipes._plan.outline import Outline, Stages, name_and_settings
from datapipes._plan.plan import Plan
from datapipes._plan.sources import datasets_with, sources_of
from datapipes._state.identity import Identity, difference
from datapipes._torch_shim import IterPipe


@dataclass(frozen=True)
class Signature:
    decisions: Decisions
    stages: int  # a checksum of their names and settings, those that reading services add included
    inputs: dict[str, list[int]] = field(default_factory=dict)  # of those that do not read the stage before
    indexed: list[int] = field(default_factory=list)  # those that read by index, and could read in order
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    tunables: dict[str, dict[str, Any]] = field(default_factory=dict)
    data: dict[str, Identity] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)  # of the wrapped datasets, if they are of several
    schedules: dict[str, Any] = field(default_factory=dict)  # of the stages with named inputs
    named: dict[str, dict[str, Stages]] = field(default_factory=dict)  # the outlines of those inputs
    fixed_lanes: bool = False
    per_pass: bool = False  # a service changes the pipeline for each pass, so only a pass can check it

    def to_json(self) -> dict[str, Any]:
        """One flat dict, without the empty fields."""
        fields = {**asdict(self.decisions), **asdict(self)}
        return {name: value for name, value in fields.items() if value and name != "decisions"}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Signature:
        rest = dict(stored)
        decided = {name: rest.pop(name) for name in Decisions.__dataclass_fields__ if name in rest}
        lists = {name: tuple(decided.get(name, ())) for name in ("skips", "fused")}
        decisions = Decisions(**{"head": None, **decided, **lists})
        return cls(decisions, rest.pop("stages", 0), **rest)


def sign(plan: Plan, data: dict[str, Identity], per_pass: bool = False) -> Signature:
    stages = _numbered(plan)
    scheduled = {key: stage for key, stage in stages.items() if isinstance(stage, Scheduled)}
    if plan not in _SHAPES:
        _SHAPES[plan] = _shape(plan, stages)
    return replace(
        _SHAPES[plan],
        settings=_by_stage(stages, _settings),
        tunables=_by_stage(stages, lambda stage: stage._tunables() if is_stage(stage) else {}),
        data=data,
        schedules={key: stage._stored_schedule() for key, stage in scheduled.items()},
        named={key: _outlines(stage) for key, stage in scheduled.items()},
        per_pass=per_pass,
    )


_SHAPES: WeakKeyDictionary[Plan, Signature] = WeakKeyDictionary()


def _shape(plan: Plan, stages: dict[str, IterPipe]) -> Signature:
    """The part of a signature that is the same in every pass."""
    inputs_of = {
        key: [_number_through(each) for each in inputs(stage)]
        for key, stage in stages.items()
        if not named_inputs(stage)
    }
    scanning = [stage for stage in stages.values() if traits_of(stage).scans_index]
    indexed = {plan_of(stage).number for stage in scanning if is_indexed(stage)}
    if plan.body.indexed and plan.decisions.head is not None:
        indexed.add(plan.decisions.head)
    classes = [type_name(source._wrapped()) for source in sources_of(plan.output)]
    return Signature(
        plan.decisions,
        _stages_checksum(plan),
        {key: found for key, found in inputs_of.items() if found not in ([], [int(key) - 1])},
        sorted(indexed),
        classes=classes if len(set(classes)) > 1 else [],
        fixed_lanes=plan.fixed_lanes is not None,
    )


def _numbered(plan: Plan) -> dict[str, IterPipe]:
    return {str(plan_of(stage).number): stage for stage in plan.pipes if affects_data(stage)}


def _outlines(stage: Scheduled) -> dict[str, Stages]:
    return {name: Outline(source, lengths=False).stages for name, source in stage._named_inputs().items()}


def _number_through(pipe: IterPipe) -> int:
    while not affects_data(pipe):
        pipe = inputs(pipe)[0]
    return plan_of(pipe).number


def _stages_checksum(plan: Plan) -> int:
    stages = filter(affects_data, walk_scope(plan.output))
    return crc32(json.dumps(list(map(name_and_settings, stages))).encode())


def _settings(stage: IterPipe) -> Mapping[str, Any]:
    own: dict[str, Any] = {}
    for each in datasets_with("state_settings", [stage, wrapped_by(stage)]):
        if not isinstance(declared := cast(Any, each).state_settings(), Mapping):
            raise TypeError(f"state_settings() of {label(stage)} must return a dict, got {declared!r:.200}.")
        for name, value in declared.items():  # the parts of a ConcatDataset may use the same names
            own[f"{name} ({len(own) + 1})" if name in own else name] = value
    if (level := level_of(stage)) not in (Level.NONE, Level.BOTH):
        own["sharding_group_filter"] = str(level.name).lower()
    if (count := traits_of(stage).applied_shard[1]) > 1:
        own["num_of_instances"] = count
    return own


def _by_stage(stages: dict[str, IterPipe], read: Callable[[IterPipe], Mapping[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, stage in stages.items():
        if values := read(stage):
            try:
                found[key] = json.loads(json.dumps(values, allow_nan=False))
            except (TypeError, ValueError) as error:
                raise TypeError(
                    f"state_settings() of {label(stage)} must return a dict of strings, finite numbers, and "
                    f"lists or dicts of them, got {values!r:.200}."
                ) from error
    return found


def refusal(difference: str, fix: str = "Restore it") -> ValueError:
    return ValueError(f"The state cannot be continued exactly: {difference}. {fix}, {LEAVE}.")


def check_stages(saved: Signature, plan: Plan) -> None:
    """Comes first: the saved decisions mean nothing for other stages."""
    if saved.stages != _stages_checksum(plan):
        raise refusal("the reading service adds other stages to the pipeline than it did", "Restore them")


def check_signature(
    saved: Signature, now: Signature, plan: Plan, lanes: int | None, given: Callable[[], int | None]
) -> None:
    """Raise a `ValueError` that names the first difference that would change what a position means.

    If the trunk starts with a scheduled stage, `given()` says how many items that has given, or None if any.
    It may have to read, so it is asked only when something has changed.
    """
    try:
        return _check(saved, now, plan, lanes, None)
    except ValueError:
        if not named_inputs(plan.trunk[0]) or (items := given()) is None:
            raise
    _check(saved, now, plan, lanes, items)


def _stages_read(
    saved: Signature, root: IterPipe, given: dict[int, int | None], where: str = ""
) -> Iterator[tuple[IterPipe, str]]:
    """The stages that the past depends on, each with its name for messages. Checks schedules on the way."""
    for count, stage in enumerate(filter(affects_data, walk_scope(root)), 1):
        key, name = str(plan_of(stage).number), f"stage {count}{where}, {label(stage)},"
        yield stage, name
        if not isinstance(stage, Scheduled):
            continue
        if departure := stage._departure(saved.schedules[key], given.get(id(stage))):
            raise refusal(f"{name} {departure[0]}", departure[1])
        for own in sorted(stage._inputs_read(saved.schedules[key], given.get(id(stage)))):
            source, was = stage._named_inputs()[own], saved.named[key][own]
            if (outline := Outline(source, lengths=False)).stages != was:
                raise refusal(
                    f"the source {own!r}{where} has been read, and {outline.difference(was)}",
                    "Restore it and add the new one under another name",
                )
            yield from _stages_read(saved, source, {}, f" of the source {own!r}{where}")


def _check(saved: Signature, now: Signature, plan: Plan, lanes: int | None, given: int | None) -> None:
    for stage, name in _stages_read(saved, plan.output, {id(plan.trunk[0]): given}):
        key = str(number := plan_of(stage).number)
        was, present = (each.inputs.get(key, [number - 1]) for each in (saved, now))
        if was != present:
            raise refusal(f"{name} read the stages {was}, and now reads {present}")
        if changed := _changed(saved.settings, now.settings, key):
            raise refusal(f"{name} {changed}")
        # A later release may give a stage other tunables.
        both = saved.tunables.get(key, {}).keys() & now.tunables.get(key, {}).keys()
        changed = _changed(saved.tunables, now.tunables, key, both)
        if changed and (why := _read_twice(plan, stage, lanes)):
            raise refusal(f"{name} {changed}, and {why}")
        if words := difference(saved.data.get(key, {}), now.data.get(key, {})):
            raise refusal(f"{name} has other data: {words}", "Restore the data")
        if (number in saved.indexed) != (number in now.indexed):
            ways = (
                ("by index", "in order")
                if stage_name(stage) != "shuffle"
                else ("as a permutation", "in windows")
            )
            first, second = ways if number in saved.indexed else ways[::-1]
            raise refusal(
                f"{name} was read {first}, and would now be read {second}", "Restore the stages before it"
            )
    if saved.classes != now.classes and sorted(saved.classes) == sorted(now.classes):
        raise refusal(f"the sources were {saved.classes}, and are now {now.classes}", "Restore their order")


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
