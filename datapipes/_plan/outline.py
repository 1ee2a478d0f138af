"""The stages of a user's pipeline, as every saved state lists them.

An outline is all that a state from between two epochs must agree on. It is that of format 1, and so it never
changes: what a stage comes to need besides belongs in the `Signature`. So do named inputs, which are free
to change between epochs.
"""

from __future__ import annotations

import json
from typing import Any

from datapipes._core.base import affects_data, has_method, is_stage, label, stage_name, wrapped_by
from datapipes._core.graph import walk_scope
from datapipes._errors.errors import LEAVE
from datapipes._stages import old_behaviour
from datapipes._torch_shim import IterPipe

# For each stage its name, its `_settings()` and, for a source, its length.
Stages = list[list[Any]]

_ALIAS = "If it was saved with our own CSV rows or bucketbatch, call compat.install(old_results=False). "


class Outline:
    """Taken from a pinned graph. `lengths` is off where each rank has data of its own."""

    def __init__(self, pipe: IterPipe, lengths: bool) -> None:
        self._pipes = list(filter(affects_data, walk_scope(pipe)))
        self._lengths = [_fixed_length(stage) if lengths else None for stage in self._pipes]
        entries = [
            [*name_and_settings(stage), *[length] * (length is not None)]
            for stage, length in zip(self._pipes, self._lengths)
        ]
        self.stages: Stages = json.loads(json.dumps(entries))
        wrapped = zip(map(wrapped_by, self._pipes), self._lengths)
        self._lists = [
            (data, length) for data, length in wrapped if type(data) is list and length is not None
        ]

    def out_of_date(self) -> bool:
        """Whether a list has grown or shrunk. Other sources are not asked: that may be slow."""
        return any(len(data) != length for data, length in self._lists)

    def check(self, saved: Stages) -> None:
        if saved != self.stages:
            fix = _ALIAS * old_behaviour.enabled + f"Restore the pipeline, {LEAVE}."
            raise ValueError(
                f"The state belongs to another pipeline, so its position would mean other samples: "
                f"{self.difference(saved)}. {fix}\nsaved: {_spell(*saved)}\nnow:   {_spell(*self.stages)}"
            )

    def difference(self, saved: Stages) -> str:
        for number, (was, now, stage, length) in enumerate(
            zip(saved, self.stages, self._pipes, self._lengths), 1
        ):
            if was == now:
                continue
            if length is not None and was[:-1] == now[:-1] and type(was[-1]) is int:
                unit = "files" if stage_name(stage) == "list_files" else "items"
                return f"{label(stage)} had {was[-1]:,} {unit}, and now has {length:,}"
            return f"stage {number} was {_spell(was)}, and is now {_spell(now)}"
        return f"it had {len(saved)} stages, and now has {len(self.stages)}"


def name_and_settings(stage: IterPipe) -> list[Any]:
    return [stage_name(stage), *(stage._settings() if is_stage(stage) else [])]


def _fixed_length(stage: IterPipe) -> int | None:
    # A source with `set_epoch` may rightly have another length in another epoch.
    if not is_stage(stage) or has_method(stage._wrapped(), "set_epoch"):
        return None
    contents = stage._contents()
    return None if contents is None else contents[0]


def _spell(*stages: list[Any]) -> str:
    return " -> ".join(f"{name}({', '.join(map(str, settings))})" for name, *settings in stages)
