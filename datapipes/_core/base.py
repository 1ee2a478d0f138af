"""The base of our iterable pipes, and the questions that can be asked of any pipe, ours or not.

A pipe with an `__iter__` of its own is *opaque*: torch's pipes, and users' that are written as generators.
It declares nothing, so its traits come from the methods that torchdata gave a meaning, such as
`apply_sharding`.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeGuard, TypeVar, cast

from datapipes._core.batching import Batching
from datapipes._core.cursor import Cursor, Holes
from datapipes._core.index import Index
from datapipes._core.position import Position
from datapipes._core.traits import UNPLANNED, Kind, Level, StagePlan, Traits
from datapipes._errors.errors import LEAVE, ChangedDataError
from datapipes._errors.masking import mask
from datapipes._state.identity import Identity
from datapipes._state.pass_starts import PassStarts
from datapipes._torch_shim import (
    SHARDING_PRIORITIES,
    AnyPipe,
    DataChunk,
    IterPipe,
    TorchIterDataPipe,
    derives,
)

if TYPE_CHECKING:
    from datapipes._core.context import ReadContext

T_co = TypeVar("T_co", covariant=True)

_OPAQUE = Traits(Kind.OPAQUE, user_code=True, replayed=True)
_LEVELS = {SHARDING_PRIORITIES.DISTRIBUTED: Level.RANKS, SHARDING_PRIORITIES.MULTIPROCESSING: Level.WORKERS}


class Pipe(TorchIterDataPipe[T_co]):
    """What the planner and the engine need of a stage. `IterDataPipe` adds what users call."""

    _stage_name: ClassVar[str]  # in messages and in saved states, so it never changes
    _traits: Traits = _OPAQUE
    # The attributes that hold the inputs, in the order that numbers the stages and so decides their seeds.
    _input_names: ClassVar[tuple[str, ...]] = ()
    _stage_plan: StagePlan = UNPLANNED
    _kind: ClassVar[Kind] = Kind.OPAQUE

    def _declare(self) -> Traits:
        """The stage's traits. Override it where they follow attributes that may change."""
        return self._traits

    def _prepare(self, consumers: list[IterPipe]) -> None:
        """Called on a loader's private copy once it has its plan. The place to refuse a wrong order."""

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        """Start a pass at `at`, which is None or what an earlier cursor's `position()` returned."""
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")

    def _indexed(self, ctx: ReadContext) -> Index | None:
        """Random access, if this stage and its inputs allow it. Must be cheap: plans call it often."""
        return None

    def _detail(self) -> str:
        """What messages show between the stage's parentheses."""
        return "" if (code := self._users_code()) is None else function_name(code)

    def _settings(self) -> list[Any]:
        """The plain values that give a saved position its meaning, such as a buffer size."""
        return []

    def _tunables(self) -> dict[str, Any]:
        """Plain values that shape only what is still to come. They may change where none is read twice."""
        return {}

    def _users_code(self) -> object | None:
        """The function or dataset that is all the users' code which this stage calls, if there is one."""
        return None

    # For sources

    def _wrapped(self) -> object | None:
        """The user's object that the items come from."""
        return None

    def _rewrap(self, data: object) -> None:
        """Read `data`, which has the same items, in place of the wrapped object."""
        raise NotImplementedError

    def _pin(self) -> None:
        """Called once on a loader's private copy, to fix what the source holds, such as a folder's files."""

    def _remember(self) -> PassStarts | None:
        """Called once on a loader's private copy. Keeps what a wrapped iterable carries from pass to pass."""
        return None

    def _proposal(self) -> str | None:
        """A value that all ranks take from the first, through `_adopt`. It is no part of a state."""
        return None

    def _adopt(self, value: str) -> None:
        raise NotImplementedError

    def _contents(self) -> tuple[int, int] | None:
        """The length and a digest of some items, for readers to compare. None if only reading can tell."""
        return None

    def _identity(self) -> Identity | None:
        """What a saved state remembers of the data. It may take a moment, and must survive a move."""
        return None


def kind_of(pipe: AnyPipe) -> Kind:
    return pipe._kind if derives(pipe, Pipe) else Kind.OPAQUE


def is_stage(pipe: AnyPipe) -> TypeGuard[Pipe[Any]]:
    """Whether `pipe` is read through a cursor, and so is not opaque."""
    return kind_of(pipe) is not Kind.OPAQUE


def has_method(value: object, name: str) -> bool:
    """Asks the class, since torch's pipes make up attributes."""
    return callable(getattr(type(value), name, None))


def level_of_group(sharding_group_filter: Any) -> Level:
    return _LEVELS.get(sharding_group_filter, Level.BOTH)


def traits_of(pipe: AnyPipe) -> Traits:
    traits = pipe._declare() if is_stage(pipe) else _opaque_traits(pipe)
    if has_method(pipe, "is_replicable") and not cast(Any, pipe).is_replicable():
        return replace(traits, replicable=False)
    return traits


def _opaque_traits(pipe: AnyPipe) -> Traits:
    inherited = _OPAQUE
    if derives(pipe, Pipe):
        with suppress(AttributeError):  # a subclass of a built-in stage need not have called its `__init__`
            inherited = pipe._declare()
    if not has_method(pipe, "apply_sharding"):
        return replace(_OPAQUE, level=inherited.level, read_once=inherited.read_once)
    level = level_of_group(getattr(pipe, "sharding_group_filter", None))
    shard = getattr(pipe, "instance_id", 0), getattr(pipe, "num_of_instances", 1)
    return replace(_OPAQUE, level=level, lanes=inherited.lanes, applied_shard=shard)


def plan_of(pipe: AnyPipe) -> StagePlan:
    """The stage's plan, or `UNPLANNED` outside a loader."""
    return getattr(pipe, "_stage_plan", UNPLANNED)


def level_of(pipe: AnyPipe) -> Level:
    """Among whom `pipe` divides its stream. It is false for a stage that is no sharding point."""
    planned = plan_of(pipe).level
    return traits_of(pipe).level if planned is None else planned


def plans_for_skips(pipe: AnyPipe) -> bool:
    """Whether positions and cuts allow for samples that this stage skips."""
    planned = plan_of(pipe).skips
    return traits_of(pipe).skips if planned is None else planned


def holes_of(stage: Pipe[Any]) -> Holes:
    """The holes that this stage's `on_error` makes."""
    skips, planned = stage._declare().skips, stage._stage_plan.skips
    return Holes.ALL if (skips if planned is None else planned) else Holes.ERRORS if skips else Holes.NONE


def batching_of(pipe: AnyPipe) -> Batching:
    """How a `batch` stage works in its place."""
    batching, plan = cast(Pipe[Any], pipe)._declare().batching, plan_of(pipe)
    assert batching is not None
    # A DataChunk is slow to make and to iterate, and the default collate would throw it away.
    wrapper = list if plan.stacked_next and batching.wrapper is DataChunk else batching.wrapper
    return Batching(batching.size, batching.drop_last, wrapper, *plan.batch_part)


def wrapped_by(pipe: AnyPipe) -> object | None:
    """The user's object that a source reads. torch's wrappers have it under the same name as ours."""
    return pipe._wrapped() if is_stage(pipe) else getattr(pipe, "iterable", None)


def affects_data(pipe: AnyPipe) -> bool:
    """False for stages that can be added or removed without changing the samples."""
    return kind_of(pipe) not in (Kind.TRANSPARENT, Kind.DEVICE)


def stage_name(pipe: AnyPipe) -> str:
    """The stage's method name, or the class name of a user's pipe: subclasses do not inherit the name."""
    return type(pipe).__dict__.get("_stage_name") or type(pipe).__name__


def label(pipe: AnyPipe) -> str:
    """The stage as messages show it, such as `map(load)`."""
    return f"{stage_name(pipe)}({mask(pipe._detail()) if is_stage(pipe) else ''})"


def function_name(function: object) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def changed_data(pipe: AnyPipe) -> ChangedDataError:
    return ChangedDataError(
        f"Cannot resume: {label(pipe)} does not get the data that it got before the state was saved. "
        f"Restore the data and the arguments of the stages, {LEAVE}."
    )


def confirmed(pipe: AnyPipe, saved: int | None, check: int) -> int:
    """`check`, which must be the one in the position that `pipe` resumes from, if that has any."""
    if saved is not None and saved != check:
        raise changed_data(pipe)
    return check


def length_of(pipe: Any) -> int:
    """`len(pipe)`, with a `TypeError` that says what to do where it is unknown."""
    if not has_method(pipe, "__len__"):
        raise unknown_length(pipe)
    return len(pipe)


UNKNOWN_LENGTH = (
    "unknown until it is read, as with a stream, a filter or on_error='skip'. "
    "If you know it, add set_length(n)."
)


def unknown_length(pipe: object) -> TypeError:
    return TypeError(f"The length of {type(pipe).__name__} is {UNKNOWN_LENGTH}")
