"""Saving a pipeline's state and continuing it with another."""

import json
from itertools import islice
from zlib import crc32

from dataloader2 import DataLoader2, MultiProcessingReadingService


def loader_of(pipe, workers=0):
    service = MultiProcessingReadingService(workers, "fork") if isinstance(workers, int) else workers
    return DataLoader2(pipe, reading_service=service, seed=5)


def save(pipe, steps, workers=0):
    """The outputs before the state, the state, and the outputs after it."""
    with loader_of(pipe, workers) as loader:
        outputs = iter(loader)
        return list(islice(outputs, steps)), json.loads(json.dumps(loader.state_dict())), list(outputs)


def resume(pipe, state, workers=0):
    with loader_of(pipe, workers) as loader:
        loader.load_state_dict(state)
        return list(loader)


def flat(outputs):
    """The samples in any nesting of lists and tensors."""
    outputs = outputs.tolist() if hasattr(outputs, "tolist") else outputs
    return [sample for part in outputs for sample in flat(part)] if isinstance(outputs, list) else [outputs]


def in_format(version, state):
    """`state` as that format has it. The released fixtures show that format 1 only lacks plans and checks."""
    position = json.loads(state["position"].partition(":")[2])
    if version > 1 or position is None:
        return {**state, "format_version": version}

    def without_checks(part):
        if isinstance(part, list):
            return [without_checks(each) for each in part if not (isinstance(each, dict) and "check" in each)]
        return {key: without_checks(each) for key, each in part.items()} if isinstance(part, dict) else part

    del position["plan"]
    text = json.dumps(without_checks(position))
    return {**state, "format_version": 1, "position": f"{crc32(text.encode()):08x}:{text}"}
