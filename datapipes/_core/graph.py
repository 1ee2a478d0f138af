"""Walking and rebuilding the graph of pipes, without pickling it.

A built-in stage names the attributes that hold its inputs. Any other pipe is searched for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any, TypeGuard, TypeVar

from datapipes._core.base import is_stage, kind_of, traits_of
from datapipes._core.chains import make_room
from datapipes._core.scheduled import named_inputs
from datapipes._core.traits import Kind
from datapipes._samples.buffers import per_type
from datapipes._samples.copying import shallow_copy
from datapipes._torch_shim import AnyPipe, IterPipe, TorchIterDataPipe, TorchMapDataPipe, derives

P = TypeVar("P")

_BUILT_IN = ("datapipes._", "reading_service._")  # the modules of our stages
# A longer collection is data. It is searched for pipes only if it starts with one.
_SEARCHED_UP_TO = 64


def is_pipe(value: object) -> TypeGuard[AnyPipe]:
    return derives(value, TorchIterDataPipe) or derives(value, TorchMapDataPipe)


def is_built_in(pipe: AnyPipe) -> bool:
    """False for a user's class, even one that is derived from ours."""
    return type(pipe).__module__.startswith(_BUILT_IN)


@per_type
def _own_input_names(kind: type) -> tuple[str, ...] | None:
    """None for a user's class, which inherits the names but may have further inputs."""
    return getattr(kind, "_input_names", None) if kind.__module__.startswith(_BUILT_IN) else None


def _pipes_in(value: object) -> list[AnyPipe]:
    if is_pipe(value):
        return [value]
    if not isinstance(value, list | tuple | dict) or not value:
        return []

    def parts() -> Iterable[object]:
        return chain.from_iterable(value.items()) if isinstance(value, dict) else value

    if len(value) > _SEARCHED_UP_TO and not any(map(is_pipe, islice(parts(), 2))):
        return []
    return [part for part in parts() if is_pipe(part)]


def input_fields(pipe: AnyPipe) -> dict[str, Any]:
    """The attributes that hold a pipe's inputs. Pipes in a source's list are its items, not inputs."""
    attributes, own = vars(pipe), _own_input_names(type(pipe))
    names = attributes if own is None else own
    holds_inputs = is_pipe if kind_of(pipe) is Kind.SOURCE else _pipes_in
    return {name: attributes[name] for name in names if holds_inputs(attributes.get(name))}


def all_inputs(pipe: AnyPipe) -> list[AnyPipe]:
    """A pipe's inputs, map-style ones included."""
    return [found for value in input_fields(pipe).values() for found in _pipes_in(value)]


def inputs(pipe: AnyPipe) -> list[IterPipe]:
    """The inputs that a pipe iterates. Map-style inputs are only looked up, so plans leave them alone."""
    names = _own_input_names(type(pipe)) or ()
    only: Any = vars(pipe).get(names[0]) if len(names) == 1 else None
    if derives(only, TorchIterDataPipe):  # by far the commonest case
        return [only]
    return [found for found in all_inputs(pipe) if derives(found, TorchIterDataPipe)]


def walk(root: IterPipe) -> list[IterPipe]:
    """Every iterable pipe that feeds `root`, once, inputs before their consumers and `root` last."""
    return _post_order(root, inputs)


def walk_scope(root: IterPipe) -> list[IterPipe]:
    """Like `walk`, without what is in named inputs."""
    return _post_order(root, lambda pipe: [] if named_inputs(pipe) else inputs(pipe))


def walk_all(root: AnyPipe) -> list[AnyPipe]:
    """Like `walk`, through map-style pipes too."""
    return _post_order(root, all_inputs)


def never_ends(root: IterPipe) -> bool:
    """Whether a pipe is known to be endless. Any stage with its own `__iter__` may stop."""
    endless: dict[int, bool] = {}
    for pipe in walk(root):
        own, earlier = traits_of(pipe).endless, [endless[id(each)] for each in inputs(pipe)]
        endless[id(pipe)] = bool(is_stage(pipe) and earlier and all(earlier)) if own is None else own
    return endless[id(root)]


def _post_order(root: P, inputs_of: Callable[[P], list[P]]) -> list[P]:
    order, seen, depth = [], {id(root)}, 1
    stack = [(root, iter(inputs_of(root)))]
    while stack:
        remaining = stack[-1][1]
        for found in remaining:
            if id(found) not in seen:
                seen.add(id(found))
                stack.append((found, iter(inputs_of(found))))
                depth = max(depth, len(stack))
                break
        else:
            order.append(stack.pop()[0])
    make_room(depth)  # for users' own stages, and in a process that has not built the chain
    return order


def replace_inputs(pipe: AnyPipe, change: Callable[[AnyPipe], AnyPipe]) -> None:
    """Put `change(input)` in place of each input of `pipe`."""

    def swap(part: object) -> object:
        return change(part) if is_pipe(part) else part

    for name, value in input_fields(pipe).items():
        if is_pipe(value):
            value = change(value)
        elif isinstance(value, dict):
            value = {swap(key): swap(part) for key, part in value.items()}
        else:
            value = getattr(type(value), "_make", type(value))(map(swap, value))
        vars(pipe)[name] = value


def clone(root: IterPipe, change: Callable[[IterPipe], IterPipe] = lambda pipe: pipe) -> IterPipe:
    """A private graph of the same shape, with `change` applied to each new pipe. No data is copied."""
    twins: dict[int, IterPipe] = {}
    for pipe in walk(root):
        twin = shallow_copy(pipe)
        replace_inputs(twin, lambda found: twins.get(id(found), found))
        twins[id(pipe)] = change(twin)
    return twins[id(root)]
