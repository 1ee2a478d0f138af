"""Lets a class that cannot be imported by name come back from a worker as the very class it was.

Pickled by value, a class defined in a function or a notebook would return as a look-alike, which
`except` and `isinstance` do not match. So the training process numbers such classes before its workers
start, and the workers send the number.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from typing import Any

_by_number: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_numbered: dict[int, int] = {}  # by id; an entry counts only while `_by_number` agrees
_counter = itertools.count()
_trainers: dict[int, tuple[type, int]] = {}  # in a worker, by id
_inheritances: weakref.WeakValueDictionary[int, Inheritance] = weakref.WeakValueDictionary()
_inherited: list[Inheritance] = []  # in a forked worker, its own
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


class Inheritance:
    """Every class there is, by address, which is the same in a forked worker. It keeps them alive."""

    def __init__(self) -> None:
        self.number = next(_counter)
        _inheritances[self.number] = self
        self.classes: dict[int, type] = {}
        waiting: list[type] = [object]
        while waiting:
            children: list[type] = type.__subclasses__(waiting.pop())
            for kind in children:
                if id(kind) not in self.classes:
                    self.classes[id(kind)] = kind
                    waiting.append(kind)

    def adopt(self) -> None:
        """In a forked worker: these are its copies of the training process's classes."""
        _inherited[:] = [self]


def adopt(classes: list[tuple[type, int]]) -> None:
    """In a spawned worker: these are its copies of the training process's classes."""
    _trainers.update({id(kind): (kind, number) for kind, number in classes})


def reduce_adopted(kind: type) -> Any:
    """How to pickle an adopted class, or None."""
    if _inherited and id(kind) in _inherited[0].classes and is_local(kind):
        return _inherited_class, (_inherited[0].number, id(kind))
    return (_numbered_class, (_trainers[id(kind)][1],)) if id(kind) in _trainers else None


def _numbered_class(number: int) -> type:
    return _by_number[number]


def _inherited_class(number: int, address: int) -> type:
    return _inheritances[number].classes[address]
