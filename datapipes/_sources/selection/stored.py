"""Arrays that one process of a machine works out, and all map."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipes._store.atomic import atomic
from datapipes._store.chunk_cache import CANNOT_WRITE, ChunkCache, entry_name, touch


def stored_array(cache: ChunkCache, key: Any, make: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """What `make` gives, kept among the indexes. `key` must hold all that decides it."""
    name, made = entry_name("array", key), None
    try:
        path = cache.index_path(name)
        if (found := _mapped(path)) is not None:
            return found
        with cache.locked(name):
            if (found := _mapped(path)) is not None:
                return found
            made = make()
            with atomic(path, secrets.token_hex(16)) as file:
                np.save(file, made, allow_pickle=False)
                file.flush()
                os.fsync(file.fileno())  # or a power cut could leave the name without the contents
            return made if (found := _mapped(path)) is None else found
    except OSError as error:
        if error.errno not in CANNOT_WRITE:
            raise
        return make() if made is None else made


def _mapped(path: str) -> NDArray[Any] | None:
    with suppress(OSError, ValueError, EOFError):
        array = np.load(path, mmap_mode="r")
        touch(path)
        return np.asarray(array)
    return None
