"""Walking and rebuilding the graph of pipes, without pickling it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from types import FunctionType, MethodType
from typing import Any

from datapipes._core.torch_shim import TorchIterDataPipe, TorchMapDataPipe

PIPES = (TorchIterDataPipe, TorchMapDataPipe)
_PLAIN = frozenset(map(id, (type(None), bool, int, float, str, range, list, tuple, dict, type, FunctionType)))
# A longer collection is data. It is searched for pipes only if it starts with one.
_SEARCHED_UP_TO = 64


class Kind(enum.Enum):
    """What a stage does to its stream. The planner reads nothing else of a stage's class."""

    SOURCE = "source"
    ITEM = "item"  # one item into at most one
    BATCH = "batch"
    SHARD = "shard"
    EXPAND = "expand"  # one item into many
    GROUP = "group"  # buffers, reorders, merges or branches, and keeps its own position
    COUNT = "count"  # counts the stream, so it runs once per rank
    DEVICE = "device"  # belongs in the training process
    PASS = "pass"  # leaves the stream as it is
    OPAQUE = "opaque"  # has its own `__iter__`; resumed by replaying it


@dataclass(frozen=True)
class Facts:
    """What a stage needs to know about its place in a planned graph."""

    slot: int  # unique; keys the statistics
    number: int  # keys the seeds; stages that leave the data alone do not shift it
    run_length: int  # how many items share one seeding of the global generators


def is_pipe(value: Any) -> bool:
    """For each new type, torch's abstract classes ask all their subclasses. Plain values are spared that."""
    return id(type(value)) not in _PLAIN and isinstance(value, PIPES)


def kind_of(pipe: Any) -> Kind:
    return getattr(type(pipe), "_stage_kind", Kind.OPAQUE)


def stage_name(pipe: Any) -> str:
    """The stage's method name, or the class name of a user's pipe."""
    return vars(type(pipe)).get("_stage_name") or type(pipe).__name__


def label(pipe: Any) -> str:
    """The stage as messages show it, such as `map(load)`."""
    detail = "" if kind_of(pipe) is Kind.OPAQUE else pipe._detail()
    return f"{stage_name(pipe)}({detail})"


def function_name(function: Any) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__))


def _pipes_in(value: Any) -> list[Any]:
    if is_pipe(value):
        return [value]
    if not isinstance(value, list | tuple | dict) or not value:
        return []

    def parts() -> Iterable[Any]:
        return chain.from_iterable(value.items()) if isinstance(value, dict) else value

    if len(value) > _SEARCHED_UP_TO and not any(is_pipe(p) for p, _ in zip(parts(), range(2))):
        return []
    return [part for part in parts() if is_pipe(part)]


def input_fields(pipe: Any) -> dict[str, Any]:
    """The attributes that hold a pipe's inputs. Pipes in a source's list are its items, not inputs."""
    if kind_of(pipe) is Kind.SOURCE:
        return {name: value for name, value in vars(pipe).items() if is_pipe(value)}
    return {name: value for name, value in vars(pipe).items() if _pipes_in(value)}


def all_inputs(pipe: Any) -> list[Any]:
    """A pipe's inputs, map-style ones included, in the order of its attributes."""
    return [found for value in input_fields(pipe).values() for found in _pipes_in(value)]


def inputs(pipe: Any) -> list[Any]:
    """The inputs that a pipe iterates. Map-style inputs are only looked up, so plans leave them alone."""
    return [found for found in all_inputs(pipe) if isinstance(found, TorchIterDataPipe)]


def walk(root: Any, inputs_of: Callable[[Any], list[Any]] = inputs) -> list[Any]:
    """Every pipe that feeds `root`, once, inputs before their consumers and `root` last."""
    order, seen = [], {id(root)}
    stack = [(root, iter(inputs_of(root)))]
    while stack:
        remaining = stack[-1][1]
        for found in remaining:
            if id(found) not in seen:
                seen.add(id(found))
                stack.append((found, iter(inputs_of(found))))
                break
        else:
            order.append(stack.pop()[0])
    return order


def replace_inputs(pipe: Any, replace: Callable[[Any], Any]) -> None:
    """Put `replace(input)` in place of each input of `pipe`."""

    def swap(part: Any) -> Any:
        return replace(part) if is_pipe(part) else part

    for name, value in input_fields(pipe).items():
        if is_pipe(value):
            value = replace(value)
        elif isinstance(value, dict):
            value = {swap(key): swap(part) for key, part in value.items()}
        else:
            value = getattr(type(value), "_make", type(value))(map(swap, value))
        vars(pipe)[name] = value


def shallow_copy(pipe: Any) -> Any:
    """A new pipe with the same attributes. It bypasses `__getstate__`, which users write for pickling."""
    twin = object.__new__(type(pipe))
    for name, value in vars(pipe).items():
        own_method = isinstance(value, MethodType) and value.__self__ is pipe  # it would read the old inputs
        vars(twin)[name] = MethodType(value.__func__, twin) if own_method else value
    return twin


def clone(root: Any, change: Callable[[Any], Any] = lambda pipe: pipe) -> Any:
    """A private graph of the same shape, with `change` applied to each new pipe. No data is copied."""
    twins: dict[int, Any] = {}
    for pipe in walk(root):
        twin = shallow_copy(pipe)
        replace_inputs(twin, lambda found: twins.get(id(found), found))
        twins[id(pipe)] = change(twin)
    return twins[id(root)]
