"""The format of `DataLoader2.state_dict()`, inside the envelope that both loaders use."""

from __future__ import annotations

import base64
from dataclasses import dataclass
from typing import Any

from dataloader2._envelope import Envelope, damaged, seal, sealed, to_json
from datapipes._core.position import Position
from datapipes._plan.record import Record
from datapipes._plan.stored.format2 import upgraded
from reading_service._ranks.progress import Progress

SERIALIZED_DATAPIPE_KEY_NAME = "serialized_datapipe"
READING_SERVICE_STATE_KEY_NAME = "reading_service_state"
RANDOMNESS_STATE_KEY_NAME = "randomness_state"
ENVELOPE = Envelope(
    "DataLoader2",
    3,
    (SERIALIZED_DATAPIPE_KEY_NAME, READING_SERVICE_STATE_KEY_NAME, RANDOMNESS_STATE_KEY_NAME, "position"),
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
_NOTHING = seal(None)


@dataclass
class State:
    record: Record
    seed: int
    epoch: int
    memory: dict[str, Any] | None  # of the users' objects; see `Passes.memory`
    progress: Progress | None  # None before the epoch's first batch
    service: bytes | None
    step: int  # batches received in the epoch; 0 in format 1


class Encoder:
    """Writes the states of one pass. All but the positions is turned into text once."""

    def __init__(
        self,
        record: Record,
        seed: int,
        epoch: int,
        start: Progress | None,
        memory: dict[str, Any] | None = None,
    ) -> None:
        pipeline = record.outline
        self.made_from = record, seed, epoch, start, memory
        randomness = {"seed": seed, "epoch": epoch, **({"memory": memory} if memory else {})}
        self._pipeline, self._randomness = seal(pipeline), seal(randomness)
        self._rest = ""  # of the position, after its positions
        if start is not None:
            fields = {key: getattr(start, name) for name, key in _PROGRESS_KEYS.items()}
            stored = {
                key: value for key, value in fields.items() if value not in (None, []) and value is not False
            }
            if record.decisions is not None:
                stored["plan"] = record.plan_to_json()
            # It repeats what it depends on, so that keys from two different states do not pass as one.
            self._rest = to_json({**stored, "of": seal([randomness, pipeline])[:8]})[1:]

    def encode(self, positions: list[Position] | None, step: int, service: bytes | None) -> dict[str, Any]:
        return ENVELOPE.close(
            self._pipeline,
            _NOTHING if service is None else seal(base64.b64encode(service).decode()),
            self._randomness,
            _NOTHING
            if positions is None
            else sealed(f'{{"positions":{to_json(positions)},"step":{step},{self._rest}'),
        )


def _progress(stored: dict[str, Any], record: Record) -> Progress:
    fields = {name: stored.pop(key) for name, key in _PROGRESS_KEYS.items() if key in stored}
    if list(stored) != ["positions"]:
        raise damaged(f"its position has the fields {list(stored)!r:.300}")
    return Progress(stored["positions"], record, **fields)


def decode(state: Any) -> State:
    with ENVELOPE.open(state) as (version, pipeline, service, randomness, position):
        seed, epoch = randomness["seed"], randomness["epoch"]
        if type(seed) is not int or type(epoch) is not int or epoch < 0:
            raise damaged(f"its seed and epoch are {seed!r:.30} and {epoch!r:.30}")
        if not all(type(stage) is list and type(stage[0]) is str for stage in pipeline):
            raise damaged(f"its stages are {pipeline!r:.100}")
        if position is not None and position.pop("of") != seal([randomness, pipeline])[:8]:
            raise damaged("its keys come from different states")
        step = 0 if position is None else position.pop("step", 0)
        plan = position and position.pop("plan", None)  # format 1 has none
        record = Record.from_json(pipeline, upgraded(plan) if plan and version == 2 else plan)
        progress = None if position is None else _progress(position, record)
        service = None if service is None else base64.b64decode(service)
        return State(record, seed, epoch, randomness.get("memory"), progress, service, step)
