"""The name of a `cache()`'s file: a digest of the data and the settings that decide its items."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import io
import os
import pickle
from contextlib import suppress
from types import ModuleType
from typing import Any

from datapipes._core.base import Pipe, is_stage, kind_of, label, traits_of, wrapped_by
from datapipes._core.graph import inputs, is_built_in, is_pipe, walk
from datapipes._core.traits import Kind
from datapipes._plan.sources import datasets_with
from datapipes._sources.image_folder import ImageFolderSource
from datapipes._sources.indexed.source import Source
from datapipes._stages.files.http import RemoteOpener
from datapipes._store.chunk_cache import entry_name
from datapipes._torch_shim import IterPipe, TorchIterDataPipe, derives

# Attributes that say how a stage is run or what it has found out, and not what it makes.
_INCIDENTAL = frozenset({"_stage_plan", "_known", "_kept", "_next_seed", "_last_seed", "on_error", "retries"})
_INCIDENTAL |= {"_chosen", "_lease", "_name", "_options", "_token", "_store", "_once"}


class _Hasher(pickle.Pickler):
    """Pickle is only the quickest way to spell any settings. Nothing loads what it writes."""

    def persistent_id(self, value: Any) -> Any:
        if derives(value, TorchIterDataPipe):
            return "a pipe"
        if type(value) in (set, frozenset):  # whose order differs between runs
            return sorted(map(repr, value))
        if type(value) is dict and value and all(map(callable, value.values())):  # a table of decoders
            return sorted(value.items(), key=lambda pair: repr(pair[0]))
        return None


def _attributes(value: Any) -> list[tuple[str, Any]]:
    return sorted(each for each in getattr(value, "__dict__", {}).items() if each[0] not in _INCIDENTAL)


def _settings(stage: IterPipe) -> str | None:
    """A digest of all that decides what a stage makes. None where users' code or a server has a say."""
    if not is_built_in(stage) or traits_of(stage).user_code or derives(stage, RemoteOpener):
        return None
    if wrapped_by(stage) is not None:  # each item of a container is compared when it is read
        return ""
    hasher = _Hasher(file := io.BytesIO(), 5)
    hasher.fast = True  # with a memo, the bytes would tell which equal strings are one object
    with suppress(Exception):  # whatever cannot be pickled cannot be told from another
        hasher.dump(_attributes(stage))
        return hashlib.sha256(file.getbuffer()).hexdigest()
    return None


def _described(value: Any, depth: int = 7) -> Any:
    """A user's object by its name, and the numbers, texts and paths that it has outside lists and dicts."""
    if isinstance(value, str | int | float | os.PathLike | None):
        return value
    if not depth or is_pipe(value) or isinstance(value, type | ModuleType):
        parts: Any = []
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.items()]
    elif isinstance(value, tuple):
        parts = value
    elif isinstance(value, list | dict):  # it may be data, or one that a function fills
        parts = filter(callable, value.values() if isinstance(value, dict) else value)
    else:
        parts = [getattr(value, "__self__", None), *(part for _, part in _attributes(value))]
        with suppress(ValueError):  # a variable that has no value yet
            parts += [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
    name = getattr(value, "__qualname__", type(value).__name__)
    return [name, *(_described(part, depth - 1) for part in parts)]


def users_settings(root: IterPipe) -> str:
    """What tells apart pipes to which a user has given one key, such as two splits of a dataset.

    Users' objects may count their calls, so take it before they have run.
    """
    return entry_name(
        [_described(tuple(_attributes(each))) for each in walk(root) if _settings(each) is None]
    )


def _data(stage: Pipe[Any]) -> Any:
    files = None
    # A local image folder only names its files, so a changed photo costs one item, and a start asks for none.
    if derives(stage, Source) and not (isinstance(stage, ImageFolderSource) and not stage._is_remote):
        files = [file.key for file in stage._found().files]
    declared = [each.state_settings() for each in datasets_with("state_settings", [stage, stage._wrapped()])]
    chosen = vars(stage).get("_chosen")
    return kind_of(stage) is Kind.SOURCE and stage._identity(), files, chosen and chosen.digest, declared


@functools.cache
def _release() -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("dataloader2")
    return ""


def name_of_items(root: IterPipe) -> tuple[str, bool]:
    """A digest of a pipe's data and settings, and whether it holds without a word from the user."""
    stages = walk(root)
    numbers = {id(stage): number for number, stage in enumerate(stages)}
    shape = [(label(stage), [numbers[id(each)] for each in inputs(stage)]) for stage in stages]
    settings, data = list(map(_settings, stages)), [_data(stage) for stage in stages if is_stage(stage)]
    return entry_name(_release(), shape, settings, data), None not in settings
