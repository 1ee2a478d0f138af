"""Lets a class that cannot be imported by name come back from a worker as the very class it was.

Pickled by value, a class defined in a function or a notebook would return as a look-alike, which
`except` and `isinstance` do not match. So a worker sends only a reference: to a spawned worker such a class
comes with a number, and in a forked one it has the same address as in the training process.
"""

from __future__ import annotations

import gc
import itertools
import sys
import weakref
from typing import Any

_by_number: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_numbered: dict[int, int] = {}  # by id; an entry counts only while `_by_number` agrees
_counter = itertools.count()
_trainers: dict[int, tuple[type, int]] = {}  # in a worker, by id
_by_address: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()  # those asked for so far
_inherited: dict[int, tuple[type, bool]] = {}  # in a forked worker, by id: those that it has sent
_made_after_fork: list[object] | None = None
_HEAP_TYPE = 1 << 9


def number_of(kind: type) -> int:
    number = _numbered.get(id(kind), -1)
    if _by_number.get(number) is not kind:
        number = _numbered[id(kind)] = next(_counter)
        _by_number[number] = kind
    return number


def is_local(kind: type) -> bool:
    """Whether a class may be pickled by value."""
    if not kind.__flags__ & _HEAP_TYPE:
        return False
    module = vars(kind).get("__module__")
    if not isinstance(module, str) or module == "__main__":
        return True
    return getattr(sys.modules.get(module), "__dict__", {}).get(kind.__qualname__) is not kind


def inherit() -> None:
    """In a forked worker, after `gc.freeze()`: the frozen classes are copies of the training process's."""
    global _made_after_fork
    _made_after_fork = []
    _inherited.clear()


def _is_inherited(kind: type) -> bool:
    if _made_after_fork is None or not is_local(kind):
        return False
    if id(kind) not in _inherited:
        recent = set(map(id, gc.get_objects()))  # leaves out what is frozen
        # If users' code has frozen more, that tells nothing.
        _inherited[id(kind)] = kind, id(_made_after_fork) in recent and id(kind) not in recent
    return _inherited[id(kind)][1]


def adopt(classes: list[tuple[type, int]]) -> None:
    """In a spawned worker: these are its copies of the training process's classes."""
    _trainers.update({id(kind): (kind, number) for kind, number in classes})


def reduce_adopted(kind: type) -> Any:
    """How to pickle an adopted class, or None."""
    if _is_inherited(kind):
        return _class_at, (id(kind), kind.__module__, kind.__qualname__)
    return (_numbered_class, (_trainers[id(kind)][1],)) if id(kind) in _trainers else None


def _numbered_class(number: int) -> type:
    return _by_number[number]


def _class_at(address: int, module: str, name: str) -> type:
    """Our class at this address or, if that is gone, the latest one that was defined under its name."""
    kind = _by_address.get(address)
    if kind is None or (kind.__module__, kind.__qualname__) != (module, name):
        named = [each for each in _all_classes() if each.__qualname__ == name and each.__module__ == module]
        if not named:
            raise TypeError(
                f"A worker sent a {module}.{name}, and the training process no longer has that class. "
                "Keep it, or make a new loader."
            )
        kind = next((each for each in named if id(each) == address), named[-1])
        _by_address[address] = kind
    return kind


def _all_classes() -> list[type]:
    found: list[type] = [object]
    seen = {id(object)}
    for parent in found:
        children: list[type] = type.__subclasses__(parent)
        found += [kind for kind in children if id(kind) not in seen]
        seen.update(map(id, children))
    return found
