"""The base of the sources that come with the library."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, TypeVar

from datapipes._core.context import ReadContext
from datapipes._core.index import FetchBatch, Index
from datapipes._core.traits import Kind, Traits
from datapipes._random.permutation import Places
from datapipes._sources.indexed.indexing import Indexer
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._sources.indexed.source import Source

T_co = TypeVar("T_co", covariant=True)


class BuiltInSource(Source[T_co]):
    """A source with an index and a reader of its own, in place of `open`, `count` and `read`."""

    _traits = Traits(Kind.SOURCE)
    _decodes_at_once = True
    _scans_whole = False  # whether `_scan` reads all of a file
    _gathers = False  # whether it defines `_gather`

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if unused := [name for name in ("open", "count", "read") if name in vars(cls)]:
            raise TypeError(
                f"{cls.__name__}.{unused[0]}() would never be called. To change the items, use map(); for "
                "another format, subclass datapipes.Source."
            )

    def _index_name(self) -> str | None:
        """Tells apart formats, and settings that change the index. None if there is nothing to store."""
        raise NotImplementedError

    def _gather(self, chunks: OpenChunks, places: Places) -> FetchBatch:
        """As `Index.gather`."""
        raise NotImplementedError

    def _indexer(self) -> Indexer:
        return Indexer(self._index_name(), self._scan, self._known.cache, scans_whole=self._scans_whole)

    def _whole_index(self, ctx: ReadContext) -> Index:
        index = super()._whole_index(ctx)
        if not self._gathers or index.holes:
            return index
        return dataclasses.replace(index, gather=functools.partial(self._gather, self._open_chunks(ctx)))
