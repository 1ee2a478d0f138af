"""Resuming what has no position of its own, by reading it again from the start."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from datapipes._core.base import label
from datapipes._core.cursor import Cursor
from datapipes._core.graph import inputs
from datapipes._core.position import Position, seen_in, split_check, with_check
from datapipes._errors.errors import ChangedDataError
from datapipes._random.rng_streams import RngStream
from datapipes._state.digest import digest, fingerprint, folded, next_sample
from datapipes._torch_shim import IterPipe


def replay(
    pipe: IterPipe,
    start: Callable[[], Iterator[Any]],
    rng: RngStream,
    at: Position,
    digests: bool,
    checked: bool = False,
) -> Cursor:
    """A cursor over `start()`, whose position is a count. If `checked`, a resume must find the same items.

    With `digests`, the position also has the digest of a few items that every format has.
    """
    expected_seen = seen_in(at)
    at, expected_check = split_check(at)
    resume_at, expected = at or (0, 0)
    given = sampled = seen = 0  # `sampled` is the digest of formats 1 and 2, and `seen` one of every item
    name = label(pipe)
    as_check = digests and bool(inputs(pipe))  # format 1 has a digest only in the position of a source
    expected = expected_check if as_check else expected

    def items() -> Iterator[Any]:
        nonlocal given, sampled, seen
        sample = 0 if digests else -1
        rng.seed(0)
        for item in start():
            if given == sample:
                sampled, sample = digest((sampled, digest(item))), next_sample(sample)
            if checked:
                seen = folded(seen, fingerprint(item))
            given += 1
            if given > resume_at:
                yield item
                rng.enter()
            elif given == resume_at and (
                expected not in (None, sampled) or expected_seen not in (None, seen)
            ):
                break
        else:
            if given >= resume_at:
                return
        raise ChangedDataError(
            f"Cannot resume: {name} does not repeat the {resume_at} items that it gave before the state was "
            "saved. Give it a fixed order, wrap it with stateful=True if it has a state_dict, or leave this "
            "epoch with loader.set_epoch(loader.epoch + 1)."
        )

    def position() -> Position:
        if given < resume_at:
            return with_check(tuple(at), expected_check, expected_seen)
        place, check = ((given, 0), sampled) if as_check else ((given, sampled), None)
        return with_check(place, check, seen if checked and given else None)

    return Cursor(items(), position, lambda: (name, "item", given - 1))
