"""Stages that read Parquet files. Row groups, not files or rows, are what is sharded."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from datapipes._core.base import kind_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.expand_stage import ExpandStage
from datapipes._core.graph import walk
from datapipes._core.position import Position
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least, require
from datapipes._formats.hive import Partitions, with_partitions
from datapipes._formats.limits import MAX_CONTENTS
from datapipes._formats.parquet import ParquetFile, in_batches_of, read_batches, read_footer
from datapipes._formats.schemas import check_same_columns, chosen_columns
from datapipes._samples.copying import shallow_copy
from datapipes._sources.listing import as_path, only_root
from datapipes._stages.files.opening import FileOpener
from datapipes._stages.order.shuffling import Shuffler
from datapipes._stages.shard.sharding import ShardingFilter
from datapipes._store.items import named_stream
from datapipes._store.local_file import LocalFile
from datapipes._store.reading import bytes_under, can_seek, closing
from datapipes._store.streams import StreamWrapper
from datapipes._store.whole import temporary_copy

# Rows that become Python objects together.
_ROWS_AT_ONCE = 1024


class RowGroup(NamedTuple):
    """One row group of a Parquet file."""

    path: str
    number: int
    file: ParquetFile

    def __repr__(self) -> str:
        return f"RowGroup({self.path!r}, {self.number})"


def _source(item: Any) -> tuple[str, Any]:
    if isinstance(item, str | os.PathLike):
        if "://" in (path := as_path(item)):
            raise ValueError(f"{path} is no local path. Put open_files_by_fsspec('rb') before this stage.")
        if os.path.isdir(path):
            raise ValueError(f"{path} is a folder. Use FileLister({path!r}, '*.parquet', recursive=True).")
        return path, path
    name, stream = named_stream(item)
    if isinstance(stream, LocalFile):
        return name, stream.absolute_path
    buffer = bytes_under(stream)
    if buffer is None and can_seek(stream):
        return name, stream
    with closing(stream):  # the footer is at the end
        return name, StreamWrapper(temporary_copy(name, stream if buffer is None else buffer))


def _row_groups(item: Any) -> list[RowGroup]:
    if isinstance(item, RowGroup):
        return [item]
    name, source = _source(item)
    file = ParquetFile(name, source, read_footer(name, source))
    return [RowGroup(name, number, file) for number in range(file.footer.num_row_groups)]


class RowGroupLister(ExpandStage[RowGroup]):
    """Turn each Parquet path or `(name, stream)` into its row groups, to shuffle them before `read_parquet`.

    Only the files' footers are read.

    >>> import io, pyarrow, pyarrow.parquet
    >>> pyarrow.parquet.write_table(pyarrow.table({"x": [1, 2, 3]}), file := io.BytesIO(), row_group_size=2)
    >>> list(RowGroupLister([("a.parquet", file)]))
    [RowGroup('a.parquet', 0), RowGroup('a.parquet', 1)]
    """

    _stage_name = "list_row_groups"
    _traits = Traits(Kind.EXPAND)
    _unit = "row group"
    _first = 0

    def __init__(self, source_datapipe: Any, *, on_error: OnError = "raise") -> None:
        require("pyarrow.parquet", "parquet")
        super().__init__(source_datapipe, on_error=on_error)

    def expand(self, item: Any) -> list[RowGroup]:
        return _row_groups(item)


class _ShardedRowGroups(RowGroupLister):
    """What `read_parquet` puts before a sharding point that the user has placed."""

    _stage_name = "list_row_groups"
    _traits = Traits(Kind.EXPAND, regroups_shards=True)


def _sharding_row_groups(pipe: Any, on_error: OnError) -> Any:
    """A copy of `pipe` that lists row groups before its sharding point; None if no such point is in reach."""
    if type(pipe) is FileOpener and pipe.on_error == "raise" and not pipe.retries:
        return _sharding_row_groups(pipe.datapipe, on_error)
    shards = kind_of(pipe) is Kind.SHARD
    if not (shards or type(pipe) is Shuffler):
        return None
    source = _sharding_row_groups(pipe.datapipe, on_error)
    if source is None and not shards:
        return None
    twin = shallow_copy(pipe)
    twin.datapipe = _listed(pipe.datapipe, on_error) if source is None else source
    return twin


def _listed(pipe: Any, on_error: OnError) -> Any:
    above = pipe
    while type(above) is Shuffler or kind_of(above) is Kind.SHARD:
        above = above.datapipe
    if isinstance(above, RowGroupLister):
        return pipe
    return _ShardedRowGroups(pipe, on_error=on_error)


class ParquetReader(ExpandStage[Any]):
    """Yield the rows of Parquet paths, `(name, stream)` items or row groups as dicts of the chosen `columns`.

    With `batch_size`, yield `pyarrow.RecordBatch` objects of up to that many rows. A `sharding_filter()` just
    before or just after this stage divides row groups, so one file feeds every worker and is read once.

    Folders such as `label=a/` add a column, as in pyarrow. `partitions` may map such columns to pyarrow
    types, or be False to leave them out. A row or a batch of more than `max_size` bytes is an error.

    >>> import io, pyarrow, pyarrow.parquet
    >>> pyarrow.parquet.write_table(pyarrow.table({"x": [1, 2], "y": [3, 4]}), file := io.BytesIO())
    >>> list(ParquetReader([("a.parquet", file)], columns=["y"]))
    [{'y': 3}, {'y': 4}]
    """

    _stage_name = "read_parquet"
    _traits = Traits(Kind.EXPAND)
    _hive: Partitions | None = None

    def __init__(
        self,
        source_datapipe: Any,
        columns: Sequence[str] | None = None,
        *,
        batch_size: int | None = None,
        partitions: bool | Mapping[str, Any] = True,
        max_size: int = MAX_CONTENTS,
        on_error: OnError = "raise",
    ) -> None:
        require("pyarrow.parquet", "parquet")
        super().__init__(source_datapipe, on_error=on_error)
        self.columns = chosen_columns(columns)
        self.batch_size = None if batch_size is None else at_least(1, "batch_size", batch_size)
        if not isinstance(partitions, bool | Mapping):
            raise TypeError(f"partitions must be True, False or a dict of pyarrow types, got {partitions!r}.")
        self.partitions = partitions
        self.max_size = at_least(1, "max_size", max_size)
        self._unit = "row" if batch_size is None else "batch"
        if (rewritten := _sharding_row_groups(self.datapipe, on_error)) is not None:
            self.datapipe = rewritten

    def sharding_filter(self, sharding_group_filter: Any = None, *, lanes: int | None = None) -> Any:
        """Divide the row groups among ranks and workers, before any is read."""
        twin = shallow_copy(self)
        twin.datapipe = ShardingFilter(
            _listed(self.datapipe, self.on_error), sharding_group_filter, lanes=lanes
        )
        return twin

    def _settings(self) -> list[Any]:
        return [self.batch_size]

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        self._hive = None  # each pass lists the partition folders anew
        return super()._cursor(ctx, at)

    def _partition_columns(self, group: RowGroup) -> dict[str, Any]:
        if self.partitions is False:
            return {}
        if (hive := self._hive) is None:
            roots = {root for pipe in walk(self) if (root := only_root(pipe)) is not None}
            types = {} if self.partitions is True else self.partitions
            hive = self._hive = Partitions(types, roots.pop() if len(roots) == 1 else None)
        path = group.file.source if isinstance(group.file.source, str) else str(group.path)
        return hive.of(path, local=os.path.exists(path))

    def expand(self, item: Any) -> Iterator[Any]:
        for group in _row_groups(item):
            names = group.file.footer.schema.to_arrow_schema().names
            added = {key: value for key, value in self._partition_columns(group).items() if key not in names}
            keys = dict.fromkeys(names) if self.batch_size else names  # only a dict loses a namesake
            check_same_columns({group.path: [*keys, *added]}, self.columns)
            stored = self.columns and [column for column in self.columns if column not in added]
            rows = self.batch_size or _ROWS_AT_ONCE
            batches = read_batches(group.file, group.number, stored, rows, self.max_size)
            if self.batch_size:
                batches = in_batches_of(rows, batches, group.path, self.max_size)
            for batch in batches:
                if added:
                    batch = with_partitions(batch, added, self.columns)
                yield from [batch] if self.batch_size else batch.to_pylist()
