"""A decoded chunk of a table as the cache holds it, laid out for taking single rows.

Each row has a *record* of fixed width: where its texts and bytes lie in the file, its numbers, and a bit for
each of these that is null. So one copy takes all that is known of a row, where Arrow's `take` would cost
tens of microseconds for each chunk that a shuffled batch comes from. The file has, in this order:

- the texts, and the remaining columns as Arrow streams, as they were decoded;
- the records;
- the first row, start and end of each stream, and the counts of streams and of rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from operator import getitem
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from datapipes._errors.checks import require
from datapipes._errors.errors import Failure
from datapipes._formats.tables import COLLATED, Column, arrow_columns, is_number, rows_from
from datapipes._random.permutation import Places
from datapipes._samples.collate import Allocate, collate
from datapipes._samples.gathering import empty_batch, groups

Records = NDArray[np.uint8]  # one row for each


class RowLayout:
    """Where each column of a schema is kept."""

    def __init__(self, schema: Any) -> None:
        arrow = require("pyarrow", "parquet")
        self.schema, self.names = schema, schema.names
        strings, binaries = (arrow.string(), arrow.large_string()), (arrow.binary(), arrow.large_binary())
        # For each column of texts or bytes, whether it is the former.
        self.texts = {
            field.name: field.type in strings for field in schema if field.type in strings + binaries
        }
        by_dtype: dict[np.dtype[Any], list[str]] = {}
        for field in schema:
            if is_number(field.type):
                by_dtype.setdefault(arrow.array([], field.type).to_numpy(False).dtype, []).append(field.name)
        self._numbers, width = [], 16 * len(self.texts)
        for dtype in sorted(by_dtype, key=lambda dtype: -dtype.itemsize):  # which keeps each aligned
            span = slice(width, (width := width + dtype.itemsize * len(by_dtype[dtype])))
            self._numbers.append((by_dtype[dtype], dtype, span))
        self.in_records = [*self.texts, *(name for names in by_dtype.values() for name in names)]
        self.others = [name for name in self.names if name not in set(self.in_records)]
        self.nulls = slice(width, (width := width + -(-len(self.in_records) // 8)))
        self.width = width + -width % 8

    def spans(self, records: Records) -> NDArray[np.int64]:
        """Two columns for each of `texts`: where a value begins, and where it ends."""
        return records[:, : 16 * len(self.texts)].view(np.int64)

    def numbers(self, records: Records) -> Iterator[tuple[list[str], NDArray[Any]]]:
        """The names of the columns of each dtype, and their values with a row for each record."""
        return ((names, records[:, span].view(dtype)) for names, dtype, span in self._numbers)

    def pieces(self, tables: Iterable[Any]) -> Iterator[Any]:
        """The file for the rows of some tables of this schema. One of them is in memory at a time."""
        arrow, offset, rows = require("pyarrow", "parquet"), 0, 0
        all_records, streams = [], []
        for batch in (batch for table in tables for batch in table.to_batches() if batch.num_rows):
            all_records.append(records := self._records(batch))
            for number, (name, is_text) in enumerate(self.texts.items()):
                array = batch.column(name).cast(arrow.large_string() if is_text else arrow.large_binary())
                _, offsets, data = array.buffers()
                bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
                spans = self.spans(records)[:, 2 * number :]
                spans[:, 0], spans[:, 1] = bounds[:-1] - bounds[0] + offset, bounds[1:] - bounds[0] + offset
                yield (piece := memoryview(data or b"")[bounds[0] : bounds[-1]])
                offset += len(piece)
            if self.others:
                others, sink = batch.select(self.others), arrow.BufferOutputStream()
                with arrow.ipc.new_stream(sink, others.schema) as writer:
                    writer.write_batch(others)
                yield from (bytes(-offset % 8), stream := sink.getvalue())
                streams += [rows, (start := offset + -offset % 8), (offset := start + len(stream))]
            rows += batch.num_rows
        yield bytes(-offset % 8)
        yield from (records.tobytes() for records in all_records)
        yield np.array([*streams, len(streams) // 3, rows], np.int64).tobytes()

    def _records(self, batch: Any) -> Records:
        records = np.zeros((batch.num_rows, self.width), np.uint8)
        for names, values in self.numbers(records):
            zero = values.dtype.type(0)
            columns = (batch.column(name) for name in names)
            filled = (column.fill_null(zero) if column.null_count else column for column in columns)
            values[...] = np.stack([column.to_numpy(zero_copy_only=False) for column in filled]).T
        for number, name in enumerate(self.in_records):
            if batch.column(name).null_count:
                nulls = batch.column(name).is_null().to_numpy(zero_copy_only=False).view(np.uint8)
                records[:, self.nulls.start + number // 8] |= nulls << number % 8
        return records


class DecodedRows:
    """One such file, mapped. It holds no descriptor."""

    def __init__(self, path: str, layout: RowLayout) -> None:
        with require("pyarrow", "parquet").memory_map(path) as file:
            self._buffer = file.read_buffer()
        self.data = memoryview(self._buffer).cast("B")
        words = np.frombuffer(self.data, np.int64)
        streams, rows = words[-2:].tolist()
        end = len(words) - 2 - 3 * streams
        self._streams = words[end:-2].reshape(streams, 3)
        self._columns: dict[int, dict[str, Column]] = {}
        self.records = words[end - rows * layout.width // 8 : end].view(np.uint8).reshape(rows, layout.width)

    def others(self, rows: Places) -> Iterator[tuple[Places, str, list[Any]]]:
        """For the columns that are not in the records: turns among `rows`, a name, and their values."""
        for number, turns in groups(self._streams[:, 0].searchsorted(rows, "right") - 1):
            first, start, stop = self._streams[number].tolist()
            if number not in self._columns:
                stream = require("pyarrow", "parquet").ipc.open_stream(self._buffer[start:stop])
                self._columns[number] = arrow_columns(stream.read_next_batch())
            for name, column in self._columns[number].items():
                yield turns, name, _values(column, rows[turns] - first)


def _values(column: Column, rows: Places) -> list[Any]:
    try:
        return column.values(rows)
    except (ValueError, OverflowError) as error:  # such as text that is no UTF-8, or a date after 9999
        return [Failure(error)] if len(rows) == 1 else [_values(column, row)[0] for row in rows[:, None]]


def _text(data: memoryview) -> str | Failure:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError as error:
        return Failure(error)


class TakenRows:
    """Some rows of several chunks: their records are copied at once, and the rest is read when wanted.

    Row i is `rows[i]` of `chunks[which[i]]`.
    """

    def __init__(self, layout: RowLayout, chunks: Sequence[DecodedRows], which: Places, rows: Places) -> None:
        self._layout, self._chunks, self._which, self._rows = layout, chunks, which, rows
        if len(chunks) == 1:
            self._records = chunks[0].records.take(rows, 0)
        else:
            order = np.argsort(which.astype(np.min_scalar_type(len(chunks))), kind="stable")
            records, ordered, start = np.empty((len(rows), layout.width), np.uint8), rows[order], 0
            for chunk, stop in zip(chunks, np.bincount(which).cumsum().tolist()):
                chunk.records.take(ordered[start:stop], 0, records[start:stop], "clip")
                start = stop
            turns = np.empty(len(rows), np.int64)
            turns[order] = np.arange(len(rows))
            self._records = records.take(turns, 0)
        self._has_nulls = self._records[:, layout.nulls].any()
        self._data = [chunk.data for chunk in chunks] if layout.texts else []

    def dicts(self, span: slice) -> list[Any]:
        """Those rows, with a `Failure` in place of one that has a value which Python cannot hold."""
        layout, records = self._layout, self._records[span]
        columns, failed = self._lists(span)
        for names, values in layout.numbers(records):
            columns.update(zip(names, values.T.tolist()))
        if self._has_nulls:
            nulls = np.unpackbits(records[:, layout.nulls], axis=1, bitorder="little")
            for turn, number in np.argwhere(nulls).tolist():
                columns[layout.in_records[number]][turn] = None
        rows: list[Any] = rows_from(layout.names, [columns[name] for name in layout.names])
        for name in failed:
            for turn, value in enumerate(columns[name]):
                if type(value) is Failure:
                    rows[turn] = Failure(_bad_value(name, value.error))
        return rows

    def batch(self, span: slice, allocate: Allocate | None) -> dict[str, Any] | None:
        """What default collation makes of those rows, as a `Gatherer` gives it."""
        layout, records = self._layout, self._records[span]
        if self._has_nulls and records[:, layout.nulls].any():
            return None
        columns, failed = self._lists(span)
        if failed:
            return None
        try:
            columns |= {name: collate(allocate, columns[name]) for name in layout.others}
        except Exception:  # collating the rows raises it with the column's name
            return None
        for names, values in layout.numbers(records):
            if values.dtype == np.uint64 and values.max() >= 2**63:
                return None
            out = empty_batch(values.shape[::-1], COLLATED[values.dtype.kind], allocate)
            out[...] = values.T
            columns.update(zip(names, map(torch.from_numpy, out)))
        return {name: columns[name] for name in layout.names}

    def _lists(self, span: slice) -> tuple[dict[str, Any], list[str]]:
        """The columns that are no numbers, and the names of those with a `Failure`."""
        layout, which = self._layout, self._which[span]
        columns: dict[str, Any] = {name: [None] * len(which) for name in layout.others}
        if layout.others:
            for number, mine in groups(which):
                for turns, name, values in self._chunks[number].others(self._rows[span][mine]):
                    for turn, value in zip(mine[turns].tolist(), values):
                        columns[name][turn] = value
        failed = [name for name, values in columns.items() if Failure in map(type, values)]
        if layout.texts:
            files = list(map(self._data.__getitem__, which.tolist()))
            bounds = iter(layout.spans(self._records[span]).T.tolist())
            for (name, is_text), starts, stops in zip(layout.texts.items(), bounds, bounds):
                values = list(map(getitem, files, map(slice, starts, stops)))
                try:
                    columns[name] = list(map(str, values, repeat("utf-8")) if is_text else map(bytes, values))
                except UnicodeDecodeError:
                    columns[name] = list(map(_text, values))
                    failed.append(name)
        return columns, failed


def _bad_value(column: str, error: Exception) -> ValueError:
    bad = ValueError(
        f"The column {column!r} has a value that Python cannot hold ({error}). Leave it out with columns=, "
        "or the row with on_error='skip'."
    )
    bad.__cause__ = error
    return bad
