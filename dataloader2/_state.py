"""The saved state: its format, and the checks that refuse a damaged or foreign one.

Each value is one string, "checksum:JSON". `torch.distributed.checkpoint` stores a string whole, while it
would take a nested dict apart and fit it to the shape of a fresh loader's state.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from zlib import crc32

from datapipes._core.facts import affects_data
from datapipes._core.graph import Kind, kind_of, stage_name, walk
from reading_service._engine.progress import Progress

FORMAT_VERSION = 1
SERIALIZED_DATAPIPE_KEY_NAME = "serialized_datapipe"
READING_SERVICE_STATE_KEY_NAME = "reading_service_state"
RANDOMNESS_STATE_KEY_NAME = "randomness_state"
_SEALED = (
    SERIALIZED_DATAPIPE_KEY_NAME,
    READING_SERVICE_STATE_KEY_NAME,
    RANDOMNESS_STATE_KEY_NAME,
    "position",
)


@dataclass
class State:
    pipeline: list[list[Any]]
    seed: int
    epoch: int
    progress: Progress | None  # None before the epoch's first batch
    service: bytes | None


def fingerprint(pipe: Any, lengths: bool) -> list[list[Any]]:
    """What gives a position its meaning: the stages, their buffer sizes and the sources' lengths."""
    stages = []
    for stage in filter(affects_data, walk(pipe)):
        kind = kind_of(stage)
        entry = [stage_name(stage), *([] if kind is Kind.OPAQUE else stage._settings())]
        # A source with `set_epoch` may rightly have another length in another epoch.
        fixed = kind is Kind.SOURCE and not hasattr(type(vars(stage).get("iterable")), "set_epoch")
        if lengths and fixed and hasattr(type(stage), "_contents") and (found := stage._contents()):
            entry.append(found[0])
        stages.append(entry)
    return json.loads(json.dumps(stages))


def _seal(value: Any) -> str:
    text = json.dumps(value, separators=(",", ":"))
    return f"{crc32(text.encode()):08x}:{text}"


def _unseal(state: Mapping[str, Any], key: str) -> Any:
    checksum, _, text = state[key].partition(":") if isinstance(state[key], str) else ("", "", "")
    if checksum != f"{crc32(text.encode(errors='replace')):08x}":
        raise _damaged(f"its {key!r} does not match its checksum")
    return json.loads(text)


def _damaged(why: str) -> ValueError:
    return ValueError(f"The loader state is damaged: {why}. Load an earlier checkpoint.")


def encode(state: State) -> dict[str, Any]:
    service = None if state.service is None else base64.b64encode(state.service).decode()
    randomness = {"seed": state.seed, "epoch": state.epoch}
    # The position repeats what it depends on, so that keys from two different states do not pass as one.
    position = state.progress and {"of": _seal([randomness, state.pipeline])[:8], **vars(state.progress)}
    values = (state.pipeline, service, randomness, position)
    return {"format_version": FORMAT_VERSION, **dict(zip(_SEALED, map(_seal, values)))}


def decode(state: Any) -> State:
    if not isinstance(state, Mapping):
        raise TypeError(f"Expected what DataLoader2.state_dict() returned, got {state!r:.100}.")
    if "format_version" not in state and isinstance(state.get(SERIALIZED_DATAPIPE_KEY_NAME), bytes):
        raise ValueError(
            "This state was saved by torchdata. It is a pickle and holds no position, so it is not loaded. "
            "Build the pipeline again and call loader.set_epoch(epoch)."
        )
    version = state.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"The state has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade dataloader2."
        )
    if set(state) != {"format_version", *_SEALED} or type(version) is not int or version < 1:
        raise _damaged(f"it has the keys {list(state)!r:.300} and format version {version!r:.20}")
    try:
        pipeline, service, randomness, position = (_unseal(state, key) for key in _SEALED)
        seed, epoch = randomness["seed"], randomness["epoch"]
        if type(seed) is not int or type(epoch) is not int or epoch < 0:
            raise _damaged(f"its seed and epoch are {seed!r:.30} and {epoch!r:.30}")
        if position is not None and position.pop("of") != _seal([randomness, pipeline])[:8]:
            raise _damaged("its keys come from different states")
        progress = None if position is None else Progress(**position)
        return State(pipeline, seed, epoch, progress, None if service is None else base64.b64decode(service))
    except (TypeError, KeyError, AttributeError, json.JSONDecodeError) as error:
        raise _damaged(f"a part has the wrong shape ({error!r})") from error


def check_pipeline(saved: list[list[Any]], present: list[list[Any]]) -> None:
    if saved != present:
        raise ValueError(
            "The state belongs to another pipeline, so its position would mean other samples. To start an "
            "epoch of the new pipeline, call loader.set_epoch(epoch) instead.\n"
            f"saved: {_spell(saved)}\nnow:   {_spell(present)}"
        )


def _spell(stages: list[list[Any]]) -> str:
    return " -> ".join(f"{name}({', '.join(map(str, settings))})" for name, *settings in stages)
