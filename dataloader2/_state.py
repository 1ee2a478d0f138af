"""The saved state: its format, and the checks that refuse a damaged or foreign one.

Each value is one string, "checksum:JSON". `torch.distributed.checkpoint` stores a string whole, while it
would take a nested dict apart and fit it to the shape of a fresh loader's state. It also wants the very keys
of a fresh state, so a new format version must not add or drop any.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from zlib import crc32

from datapipes._core.position import Position
from datapipes._plan.outline import Stages
from datapipes._plan.signature import Signature
from reading_service._ranks.progress import Progress

FORMAT_VERSION = 2
SERIALIZED_DATAPIPE_KEY_NAME = "serialized_datapipe"
READING_SERVICE_STATE_KEY_NAME = "reading_service_state"
RANDOMNESS_STATE_KEY_NAME = "randomness_state"
_SEALED = (
    SERIALIZED_DATAPIPE_KEY_NAME,
    READING_SERVICE_STATE_KEY_NAME,
    RANDOMNESS_STATE_KEY_NAME,
    "position",
)
# The fields of `Progress` that stay the same through a pass, and their stored names.
_PROGRESS_KEYS = {
    "lanes": "lanes",
    "layouts": "layouts",
    "batch_sizes": "batch_sizes",
    "only": "only",
    "own_data": "own_data",
    "per_worker": "rebuilt",
}
_to_json = json.JSONEncoder(separators=(",", ":")).encode


@dataclass
class State:
    pipeline: Stages
    seed: int
    epoch: int
    progress: Progress | None  # None before the epoch's first batch
    service: bytes | None
    step: int  # batches received in the epoch; 0 in format 1


def sealed(text: str) -> str:
    return f"{crc32(text.encode()):08x}:{text}"


def seal(value: Any) -> str:
    return sealed(_to_json(value))


_NOTHING = seal(None)


def unseal(state: Mapping[str, Any], key: str) -> Any:
    checksum, _, text = state[key].partition(":") if isinstance(state[key], str) else ("", "", "")
    if checksum != f"{crc32(text.encode(errors='replace')):08x}":
        raise damaged(f"its {key!r} does not match its checksum")
    return json.loads(text)


def damaged(why: str) -> ValueError:
    return ValueError(f"The loader state is damaged: {why}. Load an earlier checkpoint.")


class Encoder:
    """Writes the states of one pass. All but the positions is turned into text once."""

    def __init__(self, pipeline: Stages, seed: int, epoch: int, start: Progress | None) -> None:
        self.made_from = pipeline, seed, epoch, start
        randomness = {"seed": seed, "epoch": epoch}
        self._pipeline, self._randomness = seal(pipeline), seal(randomness)
        self._rest = ""  # of the position, after its positions
        if start is not None:
            fields = {key: getattr(start, name) for name, key in _PROGRESS_KEYS.items()}
            stored = {
                key: value for key, value in fields.items() if value not in (None, []) and value is not False
            }
            if start.signature is not None:
                stored["plan"] = start.signature.to_json()
            # It repeats what it depends on, so that keys from two different states do not pass as one.
            self._rest = _to_json({**stored, "of": seal([randomness, pipeline])[:8]})[1:]

    def encode(self, positions: list[Position] | None, step: int, service: bytes | None) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            SERIALIZED_DATAPIPE_KEY_NAME: self._pipeline,
            READING_SERVICE_STATE_KEY_NAME: _NOTHING
            if service is None
            else seal(base64.b64encode(service).decode()),
            RANDOMNESS_STATE_KEY_NAME: self._randomness,
            "position": _NOTHING
            if positions is None
            else sealed(f'{{"positions":{_to_json(positions)},"step":{step},{self._rest}'),
        }


def _progress(stored: dict[str, Any]) -> Progress:
    """Format 1 differs only in having no plan."""
    signature = Signature.from_json(stored.pop("plan")) if "plan" in stored else None
    fields = {name: stored.pop(key) for name, key in _PROGRESS_KEYS.items() if key in stored}
    if list(stored) != ["positions"]:
        raise damaged(f"its position has the fields {list(stored)!r:.300}")
    return Progress(stored["positions"], signature=signature, **fields)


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
        raise damaged(f"it has the keys {list(state)!r:.300} and format version {version!r:.20}")
    try:
        pipeline, service, randomness, position = (unseal(state, key) for key in _SEALED)
        seed, epoch = randomness["seed"], randomness["epoch"]
        if type(seed) is not int or type(epoch) is not int or epoch < 0:
            raise damaged(f"its seed and epoch are {seed!r:.30} and {epoch!r:.30}")
        if position is not None and position.pop("of") != seal([randomness, pipeline])[:8]:
            raise damaged("its keys come from different states")
        step = 0 if position is None else position.pop("step", 0)
        progress = None if position is None else _progress(position)
        service = None if service is None else base64.b64decode(service)
        return State(pipeline, seed, epoch, progress, service, step)
    except (TypeError, KeyError, AttributeError, json.JSONDecodeError) as error:
        raise damaged(f"a part has the wrong shape ({error!r})") from error
