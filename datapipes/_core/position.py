"""Places: the plain values from which a new pass can give exactly the rest.

A stage that must read some of its input again to resume keeps a *mark*: the input's position where that
reading starts. A mark also vouches for the data before it, since a source checks its own position. Where
there is no mark yet, the position ends in a *check*: a checksum of what the stage has read so far. Beside
the check may be *seen*, a digest of the items that a resume reads again. States of formats 1 and 2 lack it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from zlib import crc32

# None (the start), an int, a string, or lists and dicts of these. Never a sample, never changed in place.
Position = Any

_CHECK, _SEEN = "check", "seen"


def with_check(position: tuple[Any, ...], check: Any, seen: int | None = None) -> Position:
    if seen is not None:
        return (*position, {_CHECK: check, _SEEN: seen})
    return position if check is None else (*position, {_CHECK: check})


def split_check(position: Position) -> tuple[Position, Any]:
    """The position without its check, and the check or None."""
    if position and _is_check(position[-1]):
        return position[:-1], position[-1][_CHECK]
    return position, None


def seen_in(position: Position) -> int | None:
    """The digest that `with_check` was given, if any. Ask before `split_check`."""
    return position[-1].get(_SEEN) if position and _is_check(position[-1]) else None


def _is_check(part: Position) -> bool:
    return type(part) is dict and _CHECK in part


def checksum(position: Position, checks: bool = True, seen: bool = False) -> int:
    """Equal for one place, however it was reached or stored. A source's own state, a string, is left out."""
    if isinstance(position, dict | list | tuple):
        parts = position.values() if isinstance(position, dict) else position
        sums = []
        for part in parts:
            if seen or not _is_check(part):
                sums.append(checksum(part, checks, seen))
            elif checks and part[_CHECK] is not None:
                sums.append(checksum([part[_CHECK]]))
        return crc32(repr(sums).encode())
    return position if isinstance(position, int) else 0


def find_tagged(position: Position, tag: str) -> Iterator[dict[str, Any]]:
    """The outermost dicts with the key `tag` inside a nested position."""
    if isinstance(position, dict) and tag in position:
        yield position
    elif isinstance(position, dict | list | tuple):
        for part in position.values() if isinstance(position, dict) else position:
            yield from find_tagged(part, tag)
