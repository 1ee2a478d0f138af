"""What a function's instructions say that it does, whichever version of Python compiled it."""

from __future__ import annotations

import dis
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType

# After these, the next instruction does not run.
_LEAVING = (
    "JUMP_ABSOLUTE",
    "JUMP_BACKWARD",
    "JUMP_FORWARD",
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE",
    "RERAISE",
)


def updated_outside_loops(code: CodeType) -> Iterator[str]:
    """The attributes that are read and then set, as in `self.epoch += 1`, outside any loop."""
    steps = list(dis.get_instructions(code))
    # Only `+=` and its kin swap just before they store.
    augmented = {b.offset for a, b in pairwise(steps) if a.opname in ("SWAP", "ROT_TWO")}
    successors = _successors(code, steps)
    for before, step in pairwise(each for each in steps if each.opname in ("LOAD_ATTR", "STORE_ATTR")):
        updated = step.offset in augmented or (_reads(before) and before.argval == step.argval)
        if not _reads(step) and updated and not _reaches_itself(step.offset, successors):
            yield step.argval


def _reads(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_ATTR"


def _successors(code: CodeType, steps: list[dis.Instruction]) -> dict[int, set[int]]:
    """By offset. A jump backwards need not be a loop: from Python 3.12 on, handlers lie at the code's end."""
    successors = defaultdict(set)
    handlers = getattr(dis.Bytecode(code), "exception_entries", ())  # in Python 3.10, they are jumps
    for step, following in pairwise(steps):
        if not step.opname.startswith(_LEAVING):
            successors[step.offset].add(following.offset)
    for step in steps:
        successors[step.offset].update(
            each.target for each in handlers if each.start <= step.offset < each.end
        )
        if step.opcode in dis.hasjrel + dis.hasjabs:
            successors[step.offset].add(step.argval)
    return successors


def _reaches_itself(offset: int, successors: dict[int, set[int]]) -> bool:
    seen, waiting = set[int](), [offset]
    while waiting and offset not in seen:
        new = successors[waiting.pop()] - seen
        seen |= new
        waiting += new
    return offset in seen
