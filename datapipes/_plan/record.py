"""What a saved state records of its pipeline. `comparing.py` holds a pipeline to it.

Between two epochs that is only the *outline*: the stages of the user's pipeline. Inside an epoch it is also
all that gives a position its meaning, taken from the plan that runs. Stages are then given by their
`StagePlan.number`, as text where they are keys, since the record is stored as JSON.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, cast
from weakref import WeakKeyDictionary
from zlib import crc32

from datapipes._core.base import (
    Pipe,
    affects_data,
    has_method,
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
from datapipes._core.traits import Level
from datapipes._plan.plan import Plan
from datapipes._plan.sources import datasets_with, epoch_takers, sources_of
from datapipes._plan.stage_plans import Decisions
from datapipes._state.identity import Identity
from datapipes._torch_shim import IterPipe

# For each stage its name, its `_settings()` and, for a source, its length. It is the same in every format.
# Named inputs are left out, since they are free to change between epochs.
Outline = list[list[Any]]
# From so many files on, their sizes are asked for again only when their names have changed.
_MANY_FILES = 1000


@dataclass(frozen=True)
class Record:
    outline: Outline
    decisions: Decisions | None = None  # None between epochs and in format 1, where all that follows is empty
    stages: int = 0  # a checksum of their names and settings, those that reading services add included
    inputs: dict[str, list[int]] = field(default_factory=dict)  # of those that do not read the stage before
    indexed: list[int] = field(default_factory=list)  # those that read by index, and could read in order
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    tunables: dict[str, dict[str, Any]] = field(default_factory=dict)
    data: dict[str, Identity] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)  # of the wrapped datasets, if they are of several
    schedules: dict[str, Any] = field(default_factory=dict)  # of the stages with named inputs
    named: dict[str, dict[str, Outline]] = field(default_factory=dict)  # the outlines of those inputs
    fixed_lanes: bool = False
    per_pass: bool = False  # a service changes the pipeline for each pass, so only a pass can check it

    def plan_to_json(self) -> dict[str, Any]:
        """One flat dict of all but the outline, without the empty fields."""
        assert self.decisions is not None
        own = {each.name: getattr(self, each.name) for each in fields(self)[2:]}
        return {name: value for name, value in (asdict(self.decisions) | own).items() if value}

    @classmethod
    def from_json(cls, outline: Outline, plan: Mapping[str, Any] | None) -> Record:
        if plan is None:
            return cls(outline)
        rest = dict(plan)
        decided = {each.name: rest.pop(each.name) for each in fields(Decisions) if each.name in rest}
        decided |= {name: tuple(decided.get(name, ())) for name in ("skips", "fused")}
        return cls(outline, Decisions(decided.pop("head", None), **decided), **rest)


class Identities:
    """Takes the identities of one loader's sources, which ranks and saved states compare."""

    def __init__(self) -> None:
        self._of_files: dict[int, tuple[Any, Identity]] = {}  # by stage number, with the names then

    def of(self, plan: Plan, with_epoch: bool) -> dict[str, Identity]:
        """By stage number. Without `with_epoch`, sources that `set_epoch` may change are left out."""
        listers = [stage for stage in plan.pipes if traits_of(stage).lists_files]
        folders = {id(each) for stage in listers for each in walk(stage)}  # the lister checks what is in them
        return {
            str(plan_of(source).number): identity
            for source in sources_of(plan.output)
            if id(source) not in folders
            and (with_epoch or not epoch_takers(source))
            and (identity := self._identity(source))
        }

    def _identity(self, source: Pipe[Any]) -> Identity | None:
        number, paths = plan_of(source).number, source._wrapped()

        def names() -> Any:
            return paths if isinstance(paths, list | tuple) else source._contents()

        if number in self._of_files and self._of_files[number][0] == names():
            return self._of_files[number][1]
        identity = source._identity()
        if (
            identity
            and "names" in identity
            and identity.get("files", identity.get("length", 0)) >= _MANY_FILES
        ):
            self._of_files[number] = names()[:], identity
        return identity


def outlined_stages(pipe: IterPipe) -> list[IterPipe]:
    return list(filter(affects_data, walk_scope(pipe)))


def outline_of(pipe: IterPipe, lengths: bool) -> Outline:
    """Of a pinned graph. `lengths` is off where each rank has data of its own."""
    entries = []
    for stage in outlined_stages(pipe):
        length = fixed_length(stage) if lengths else None
        entries.append([*name_and_settings(stage), *[length] * (length is not None)])
    return json.loads(json.dumps(entries))


def name_and_settings(stage: IterPipe) -> list[Any]:
    return [stage_name(stage), *(stage._settings() if is_stage(stage) else [])]


def fixed_length(stage: IterPipe) -> int | None:
    # A source with `set_epoch` may rightly have another length in another epoch.
    if not is_stage(stage) or has_method(stage._wrapped(), "set_epoch"):
        return None
    contents = stage._contents()
    return None if contents is None else contents[0]


def with_plan(record: Record, plan: Plan) -> Record:
    """A `record` that has the outline and the data, completed for a pass of `plan`."""
    stages = _numbered(plan)
    scheduled = {key: stage for key, stage in stages.items() if isinstance(stage, Scheduled)}
    if plan not in _SHAPES:
        _SHAPES[plan] = _shape(plan, stages)
    return replace(
        _SHAPES[plan],
        settings=_by_stage(stages, _settings),
        tunables=_by_stage(stages, lambda stage: stage._tunables() if is_stage(stage) else {}),
        outline=record.outline,
        data=record.data,
        schedules={key: stage._stored_schedule() for key, stage in scheduled.items()},
        named={key: _outlines(stage) for key, stage in scheduled.items()},
        per_pass=record.per_pass,
    )


_SHAPES: WeakKeyDictionary[Plan, Record] = WeakKeyDictionary()


def _shape(plan: Plan, stages: dict[str, IterPipe]) -> Record:
    """The part of a record that is the same in every pass."""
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
    return Record(
        [],
        plan.decisions,
        stages_checksum(plan),
        {key: found for key, found in inputs_of.items() if found not in ([], [int(key) - 1])},
        sorted(indexed),
        classes=classes if len(set(classes)) > 1 else [],
        fixed_lanes=plan.fixed_lanes is not None,
    )


def _numbered(plan: Plan) -> dict[str, IterPipe]:
    return {str(plan_of(stage).number): stage for stage in plan.pipes if affects_data(stage)}


def _outlines(stage: Scheduled) -> dict[str, Outline]:
    return {name: outline_of(source, lengths=False) for name, source in stage._named_inputs().items()}


def _number_through(pipe: IterPipe) -> int:
    while not affects_data(pipe):
        pipe = inputs(pipe)[0]
    return plan_of(pipe).number


def stages_checksum(plan: Plan) -> int:
    stages = outlined_stages(plan.output)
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
