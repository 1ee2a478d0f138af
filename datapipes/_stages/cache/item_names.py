"""What decides the items of a pipe: its stages' settings name the cache, and *stamps* vouch for each item.

A stamp is `[subject, version]`. Its subject is something that was read to make the item, and that can change
under the same name: a local file, or one item of a wrapped container.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import io
import json
import os
import pickle
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from datapipes._core.base import Pipe, is_stage, kind_of, label, traits_of, wrapped_by
from datapipes._core.graph import inputs, is_built_in, walk
from datapipes._core.traits import Kind
from datapipes._plan.sources import datasets_with
from datapipes._sources.image_folder import ImageFolderSource
from datapipes._sources.indexed.source import Source
from datapipes._stages.cache.item_codec import encode
from datapipes._store.chunk_cache import entry_name
from datapipes._torch_shim import IterPipe, TorchIterDataPipe, derives

# Attributes that say how a stage is run or what it has found out, and not what it makes.
_INCIDENTAL = frozenset({"_stage_plan", "_known", "_kept", "_next_seed", "_last_seed"})
_INCIDENTAL |= {"_chosen", "_lease", "_name", "_options", "_token", "_store", "_once"}
_FILE_DIGESTS: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # a loader plans several times
_LONGEST_PATH = 4096
_URL = re.compile(r"[a-z][a-z0-9+]*://\S+")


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


def _hashed(value: Any) -> str:
    hasher = _Hasher(file := io.BytesIO(), 5)
    hasher.fast = True  # with a memo, the bytes would tell which equal strings are one object
    hasher.dump(value)
    return hashlib.sha256(file.getbuffer()).hexdigest()


def _plain(value: Any, depth: int = 5) -> Any:
    """As much of a user's value as is the same in every run."""
    if isinstance(value, str | bytes | int | float | os.PathLike | None):
        return value
    if isinstance(value, functools.partial):  # a list or a dict in it may be one that the function fills
        given = [*enumerate(value.args), *value.keywords.items()]
        value = [value.func, *(each for each in given if not isinstance(each[1], list | dict))]
    if depth and isinstance(value, dict | list | tuple):
        return [_plain(part, depth - 1) for part in (value.items() if isinstance(value, dict) else value)]
    return getattr(value, "__qualname__", type(value).__name__)


def _attributes(stage: IterPipe) -> dict[str, Any]:
    own = {name: value for name, value in sorted(vars(stage).items()) if name not in _INCIDENTAL}
    if (wrapped := wrapped_by(stage)) is not None:  # its items have stamps
        own = {name: _plain(value) for name, value in own.items() if value is not wrapped}
    return {**own, "on_error": own.get("on_error", "raise") == "raise"}


def _settings(stage: IterPipe) -> str | None:
    """A digest of all that decides what a stage makes. None where users' code has a say."""
    if is_built_in(stage) and not traits_of(stage).user_code:
        with suppress(Exception):  # whatever cannot be pickled cannot be told from another
            return _hashed(_attributes(stage))
    return None


def users_settings(root: IterPipe) -> str:
    """What tells apart pipes to which a user has given one key, such as two splits of a dataset.

    Users' objects may count their calls, so take it before they have run, and of a dataset no numbers.
    """
    parts = []
    for stage in walk(root):
        if _settings(stage) is None:
            dataset = getattr(wrapped_by(stage), "__dict__", {})
            words = {
                name: each for name, each in dataset.items() if isinstance(each, str | bool | os.PathLike)
            }
            parts.append(_plain([_attributes(stage), words]))
    return entry_name(parts)


def _files(source: Source[Any]) -> str | None:
    """A digest of the versions of the files that a source reads."""
    if isinstance(source, ImageFolderSource) and not source._is_remote:
        return None  # it only names them, so a changed photo costs one item, and a start asks for none
    if source._known not in _FILE_DIGESTS:
        _FILE_DIGESTS[source._known] = entry_name([file.key for file in source._found().files])
    return _FILE_DIGESTS[source._known]


def _data(stage: Pipe[Any]) -> Any:
    files = _files(stage) if derives(stage, Source) else None
    declared = [each.state_settings() for each in datasets_with("state_settings", [stage, stage._wrapped()])]
    chosen = vars(stage).get("_chosen")
    identity = stage._identity() if kind_of(stage) is Kind.SOURCE else None
    return identity, files, chosen and chosen.digest, declared


@functools.cache
def _release() -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("dataloader2")
    return ""


def name_of_items(root: IterPipe) -> tuple[str, bool]:
    """A digest of a pipe's data and settings, and whether it holds without a word from the user."""
    stages = walk(root)
    numbers = {id(stage): number for number, stage in enumerate(stages)}
    parts, complete = [], True
    for stage in stages:
        settings = _settings(stage)
        complete &= settings is not None
        sources = [numbers[id(each)] for each in inputs(stage)]
        parts.append([label(stage), sources, settings, _data(stage) if is_stage(stage) else None])
    return entry_name(_release(), parts), complete


def file_version(path: str) -> list[int] | None:
    """None for what is no file. Unlike the time of a modification, that of a change cannot be set back."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns] if stat.S_ISREG(status.st_mode) else None


def file_stamps(item: Any, depth: int = 4) -> Iterator[list[Any]]:
    """A stamp for each local file that an item names."""
    if isinstance(item, str | os.PathLike):
        if len(path := os.fsdecode(item)) < _LONGEST_PATH and (version := file_version(path)):
            yield [path, version]
    elif depth and isinstance(item, Mapping | list | tuple):
        for part in item.values() if isinstance(item, Mapping) else item:
            if type(part) not in (int, float):
                yield from file_stamps(part, depth - 1)


def is_url(item: Any, column: Any) -> bool:
    """Whether a stage is given an address, in its `input_col` if it has one."""
    with suppress(LookupError, TypeError):
        item = item if column is None else item[column]
    return isinstance(item, str) and _URL.fullmatch(item) is not None


def item_version(item: Any) -> str | None:
    """None for an object that only a user's function can read."""
    try:
        outline, buffers = encode(item)
    except TypeError:
        return None
    digest = hashlib.sha256(json.dumps(outline).encode())
    for buffer in buffers:
        digest.update(buffer.data)
    return digest.hexdigest()[:24]
