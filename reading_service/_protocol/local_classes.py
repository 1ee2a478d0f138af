"""Lets a class that cannot be imported by name come back from a worker as the very class it was.

Pickled by value, a class defined in a function or a notebook would return as a look-alike, which
`except` and `isinstance` do not match. So a worker sends only the address that the class has in the training
process. A forked worker has it at that address too, and any other is told.
"""

from __future__ import annotations

import gc
import sys
import weakref
from typing import Any

Reference = tuple[int, str, str]  # a class's address, module and name. A copy may have another name

_by_address: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()  # those asked for so far
_trainers: dict[int, tuple[type, Reference | None]] = {}  # in a worker, by id
_made_after_fork: list[object] | None = None
_HEAP_TYPE = 1 << 9


def _is_local(kind: type) -> bool:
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
    _trainers.clear()


def reference_to(kind: type) -> Reference:
    return id(kind), kind.__module__, kind.__qualname__


def adopt(classes: list[tuple[type, Reference]]) -> None:
    """In a spawned worker: these are its copies of the training process's classes."""
    _trainers.update({id(kind): (kind, reference) for kind, reference in classes})


def reduce_adopted(kind: type) -> Any:
    """How to pickle a class that came from the training process, or None."""
    if id(kind) not in _trainers and _made_after_fork is not None and _is_local(kind):
        recent = set(map(id, gc.get_objects()))  # leaves out what is frozen
        # If users' code has frozen more, that tells nothing.
        inherited = id(_made_after_fork) in recent and id(kind) not in recent
        _trainers[id(kind)] = kind, reference_to(kind) if inherited else None
    _, reference = _trainers.get(id(kind), (kind, None))
    return reference and (_class_at, reference)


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
