"""What can be learnt of a user's container or dataset without running any of its code."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import islice
from typing import Any, cast
from zlib import crc32

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from datapipes._samples.buffers import per_type
from datapipes._state.digest import digest
from datapipes._state.identity import COLUMN, Identity, names_digest, sizes_identity, spread
from datapipes._state.rows import is_table, row_digests
from datapipes._torch_shim import derives

CONTAINERS = (list, tuple, range, str, bytes, np.ndarray, torch.Tensor)
# How many items ranks and workers compare at the start of each pass, and how many a saved state remembers.
_COMPARED, _REMEMBERED = 64, 1024
_MOST_COLUMNS = 16


class View:
    """Base of our objects that give the items of a user's, and stand for it in messages and digests."""

    def _parts(self) -> Sequence[object]:
        """The containers and datasets that decide the items."""
        raise NotImplementedError

    def _type_name(self) -> str:
        return type(self).__name__

    def _sample_digest(self) -> int:
        return sum(map(sample_digest, self._parts()))


def type_name(source: object) -> str:
    return source._type_name() if isinstance(source, View) else type(source).__name__


def has_index(source: object) -> bool:
    return _has_index(type(source))


@per_type
def _has_index(kind: type) -> bool:
    if IterableDataset in kind.__mro__ or issubclass(kind, Mapping) or not issubclass(kind, Sized):
        return False
    if issubclass(kind, (*CONTAINERS, Dataset, Sequence)) or getattr(kind, "__getitems__", None):
        return True
    return hasattr(kind, "__getitem__") and not hasattr(kind, "__iter__")


def sample_digest(source: object) -> int:
    """A digest of some items, to notice that two readers have different lists."""
    if isinstance(source, View):
        return source._sample_digest()
    if isinstance(source, Subset):
        return sample_digest(source.indices)
    if not isinstance(source, CONTAINERS):
        return 0
    return digest(str([digest(source[place], numbers=True) for place in spread(len(source), _COMPARED)]))


def identity_of(source: object) -> Identity:
    """The names and sizes in a list of files, or else digests of some items, or of a dataset's columns."""
    if isinstance(source, list | tuple) and source and isinstance(source[0], str | os.PathLike):
        with suppress(TypeError):  # not all are paths
            paths = list(map(os.fspath, source))
            # A folder's own name may change in a move, and the stage that lists it checks what is inside.
            if os.path.isdir(paths[0]) or paths[0].endswith("/"):
                return {}
            identity = sizes_identity(paths)
            identity["names"] = names_digest(paths)
            return identity
    found = _digests(source)
    identity = {"items": crc32(repr(found).encode())} if any(found) else {}
    for name, values in islice(_columns(source, ""), _MOST_COLUMNS):
        identity[COLUMN + name if name else "values"] = crc32(repr(values).encode())
    return identity


def _columns(source: object, name: str, depth: int = 3) -> Iterator[tuple[str, list[int]]]:
    """Digests of some rows of a table, or of each table that a dataset holds and is as long as."""
    if isinstance(source, View):
        for number, part in enumerate(source._parts()):
            yield from _columns(part, f"{name}[{number}]" if number else name, depth)
    elif (values := row_digests(source)) is not None:
        # What is still being filled, like a cache, or is mostly one value, does not tell the rows apart.
        if not name or (None not in values and max(map(values.count, values), default=0) <= len(values) / 4):
            yield name, [value or 0 for value in values]
    elif depth and has_index(source) and not hasattr(type(source), "state_settings"):
        for attribute, held in list(getattr(source, "__dict__", {}).items()):
            path = f"{name or type(source).__name__}.{attribute}"
            several = type(held) in (list, tuple) and 0 < len(held) <= _MOST_COLUMNS
            if several and all(is_table(part) or derives(part, Dataset) for part in held):
                for number, part in enumerate(held):
                    yield from _columns(part, f"{path}[{number}]", depth - 1)
            elif type(held) is dict and len(held) <= _MOST_COLUMNS:
                for key, part in list(held.items()):
                    if type(key) is str and is_table(part) and len(part) == len(cast(Sized, source)):
                        yield from _columns(part, f"{path}[{key!r}]", 0)
            elif is_table(held):
                if isinstance(source, Subset) or len(held) == len(cast(Sized, source)):
                    yield from _columns(held, path, 0)
            elif derives(held, Dataset):
                yield from _columns(held, path, depth - 1)


def _digests(source: object) -> list[int]:
    """Of the strings and integers in some items. States of format 2 hold them, so they never change."""
    if isinstance(source, View):
        return [each for part in source._parts() for each in _digests(part)]
    if isinstance(source, Subset):
        return _digests(source.indices) + _digests(source.dataset)
    if isinstance(source, ConcatDataset):
        return [*source.cumulative_sizes, *(each for part in source.datasets for each in _digests(part))]
    if isinstance(source, TensorDataset):
        return [each for tensor in source.tensors for each in _digests(tensor)]
    if isinstance(source, torch.Tensor):
        whole = (
            source.layout is torch.strided and source.is_cpu and not (source.is_nested or source.is_quantized)
        )
        return (
            _digests(source.numpy())
            if whole and not (source.is_floating_point() or source.is_complex())
            else []
        )
    if isinstance(source, np.ndarray) and source.dtype.kind not in "OU":
        if source.dtype.kind not in "biu" or not source.size:
            return []
        places = np.array(spread(len(source), _COMPARED if isinstance(source, np.memmap) else _REMEMBERED))
        middle = tuple(size // 2 for size in source.shape[1:])  # one number of each row
        return source[(places, *middle)].astype(np.int64).tolist()
    if not isinstance(source, CONTAINERS):
        return []
    items = [source[place] for place in spread(len(source), _REMEMBERED)]
    return [item if type(item) is int else digest(item, moved=True) for item in items] + _path_fields(items)


def _path_fields(items: list[Any]) -> list[int]:
    """For each field that holds a path in every record, a digest that includes the folders which differ."""
    first = items[0] if items else None
    keys = (
        first.keys() if type(first) is dict else range(len(first)) if isinstance(first, list | tuple) else ()
    )
    found = []
    for key in keys:
        with suppress(TypeError, LookupError):
            if "/" in os.fspath(items[0][key]):
                found.append(names_digest([os.fspath(item[key]) for item in items]))
    return sorted(found)
