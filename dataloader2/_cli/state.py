"""`state`: where the states in a file stand."""

from __future__ import annotations

import dataclasses
import json
import os
import pickle
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from dataloader2 import StateSummary, describe_state
from dataloader2._cli.report import Report, UsageError, table


def _contents(path: str) -> Any:
    if path.lower().endswith(".json"):
        return json.loads(Path(path).read_bytes())
    try:
        return torch.load(path, map_location="meta", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError) as error:
        problem = "is no .json file, and no checkpoint that torch.load(weights_only=True) opens"
        with suppress(ValueError, RuntimeError, pickle.UnpicklingError):
            if names := torch.serialization.get_unsafe_globals_in_checkpoint(path):  # which runs nothing
                problem = f"holds {', '.join(sorted(names))}, and loading that could run code"
        raise ValueError(
            f"{path} {problem}. If you trust it, load it yourself and pass the state to "
            "dataloader2.describe_state()."
        ) from error


def _states(value: Any, path: str) -> Iterator[tuple[str, StateSummary]]:
    if (
        isinstance(value, Mapping)
        and "format_version" in value
        and value.keys() & {"position", "data_loader"}
    ):
        yield path, describe_state(value)
    elif isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _states(part, f"{path}[{key!r}]")


def _text(place: str, state: StateSummary) -> str:
    stands = f"after {state.step:,} batches of" if state.inside_epoch else "at the start of"
    rows = [
        ("State", f"{place}, of {state.loader}, in format {state.format_version}"),
        ("Stands", f"{stands} epoch {state.epoch}"),
        ("Seed", state.seed),
        ("Loads on", state.loads_on),
    ]
    return table(rows)


def run(options: Namespace) -> Report:
    if not os.path.isfile(options.file):
        raise UsageError(f"{options.file!r} is no file.")
    if not (states := dict(_states(_contents(options.file), ""))):
        raise ValueError(f"{options.file} holds nothing that a loader's state_dict() returned.")
    facts = {"states": [{"at": path, **dataclasses.asdict(state)} for path, state in states.items()]}
    return Report(facts, "\n\n".join(_text(options.file + path, state) for path, state in states.items()))
