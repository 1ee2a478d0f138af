"""Arrays that one process of a machine works out, and all map."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datapipes._errors.checks import require
from datapipes._formats.index_file import index_pieces, map_index
from datapipes._store.chunk_cache import CANNOT_WRITE, ChunkCache, entry_name, touch, write_private


def stored_array(cache: ChunkCache, key: Any, make: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """What `make` gives, kept among the indexes if they can be written. `key` holds all that decides it."""
    name, made = entry_name("array", key), functools.cache(make)

    def mapped() -> NDArray[Any]:
        with cache.locked(name):
            if not (touch(path := cache.index_path(name)) and map_index(path)):
                write_private(path, functools.partial(index_pieces, name, {"values": made()}))
        return made() if (stored := map_index(path)) is None else stored.arrays["values"]

    try:
        return cache.despite_deletion(mapped)
    except OSError as error:
        if error.errno not in CANNOT_WRITE:
            raise
        return made()


def packed(column: Any) -> NDArray[np.uint8]:
    """An Arrow column as bytes to store. Numbers are made one run, which NumPy can map."""
    arrow = require("pyarrow", "parquet")
    table, sink = arrow.table({"": column}), arrow.BufferOutputStream()
    with arrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks() if arrow.types.is_primitive(column.type) else table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def unpacked(data: NDArray[np.uint8]) -> NDArray[Any]:
    """The read-only array of what `packed` gave. Among numbers a null is NaN, if floats can hold them."""
    arrow = require("pyarrow", "parquet")
    column = arrow.ipc.open_stream(arrow.py_buffer(data)).read_all().column(0)
    array = (column.chunk(0) if column.num_chunks == 1 else column).to_numpy(zero_copy_only=False)
    if arrow.types.is_integer(column.type) and column.null_count and (np.abs(array) >= 2**53).any():
        array = np.array(column.to_pylist(), object)
    array.flags.writeable = False
    return array
