"""Parquet files, for `ParquetSource` and the stages alike: what their footers say, and their row groups.

pyarrow takes a number of rows, and a file of a few kilobytes can give gigabytes for them: it is compressed,
it counts repeats, and a dictionary stores a long string once for all its rows. So the size of a row is
estimated first, and fewer rows are decoded at once where they are large.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from datapipes._errors.checks import require
from datapipes._store.errors import too_large

# Bytes that are read together from one column.
_READ_SIZE = 1 << 20
# A gap between two wanted columns is fetched with them if that is quicker than another request.
_LARGEST_GAP = 1 << 18
# NaN passes these tests, and statistics do not show it.
_NEGATION = re.compile(r"!=|invert\(|is_nan\(|is_null\(")
# Rows that are decoded together take about so many bytes at most, unless one alone is larger.
_BYTES_AT_ONCE = 64 * 2**20
# pyarrow decompresses a page whole, and does not tell its size. Real data is not packed so tightly, so a
# column beyond the limit that is, is taken to be one page.
_TIGHTEST = 100
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}  # the other kinds take 8 bytes a value
# The start of a dictionary page's header, in Thrift's compact protocol: its type, its plain size, its
# compressed size, perhaps a checksum, and its number of entries.
_NUMBER = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_DICTIONARY_HEADER = re.compile(rb"\x15\x04\x15(%b)\x15%b(?:\x15%b\x3c|\x4c)\x15(%b)" % ((_NUMBER,) * 4))


class ParquetFile(NamedTuple):
    name: str
    source: Any  # a local path, or a stream that can seek
    footer: Any = None  # kept, since parsing it for each row group would take quadratic time

    @contextmanager
    def open(self, **options: Any) -> Iterator[Any]:
        """pyarrow's reader."""
        arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
        damage = (arrow.ArrowException, OSError)  # named now: at exit, the module is emptied before we close
        options |= {"buffer_size": _READ_SIZE, "pre_buffer": False, "page_checksum_verification": True}
        with (
            arrow.OSFile(self.source) if isinstance(self.source, str) else nullcontext(self.source) as source
        ):
            try:
                yield parquet.ParquetFile(source, metadata=self.footer, **options)
            except damage as error:
                if getattr(error, "errno", None):
                    raise
                raise ValueError(f"Cannot read {self.name} as Parquet: {error}") from error


def read_footer(name: str, source: Any) -> Any:
    with ParquetFile(name, source).open() as reader:
        return reader.metadata


def _is_of(part: Any, columns: Sequence[str] | None) -> bool:
    """Whether a column chunk holds one of `columns`, or a field of one."""
    return columns is None or any(f"{part.path_in_schema}.".startswith(f"{name}.") for name in columns)


def column_widths(footer: Any, schema: Any) -> list[tuple[str, float]]:
    """About the decoded bytes that each column adds to a row, judged by the first row group."""
    if not footer.num_row_groups:
        return [(name, 0) for name in schema.names]
    group, is_primitive = footer.row_group(0), require("pyarrow.types", "parquet").is_primitive
    parts = list(map(group.column, range(group.num_columns)))

    def width(field: Any) -> float:
        if is_primitive(field.type) and str(field.type) != "null":
            return max(field.type.bit_width // 8, 1)
        sizes = (max(p.total_uncompressed_size, 4 * p.num_values) for p in parts if _is_of(p, [field.name]))
        return 16 + sum(sizes) / max(group.num_rows, 1)

    return [(field.name, width(field)) for field in schema]


def byte_spans(footer: Any, groups: Iterable[int], columns: Sequence[str] | None) -> list[list[int]]:
    """The parts of the file that hold these columns of these row groups."""
    spans: list[list[int]] = []
    for group in map(footer.row_group, groups):
        for part in filter(lambda part: _is_of(part, columns), map(group.column, range(group.num_columns))):
            start = part.dictionary_page_offset or part.data_page_offset
            if spans and 0 <= start - spans[-1][1] <= _LARGEST_GAP:
                spans[-1][1] = start + part.total_compressed_size
            else:
                spans.append([start, start + part.total_compressed_size])
    return spans


def footer_bytes(footer: Any) -> Any:
    """A Parquet file that has only this footer."""
    footer.write_metadata_file(sink := require("pyarrow", "parquet").BufferOutputStream())
    return sink.getvalue()


def groups_that_may_pass(
    expression: Any, schema: Any, partitions: Mapping[str, Any], footer: Callable[[], Any]
) -> set[int] | None:
    """By a file's partition, and then by its statistics. None if these cannot be compared with the filter."""
    arrow, dataset = require("pyarrow", "parquet"), require("pyarrow.dataset", "parquet")
    form, known = dataset.ParquetFileFormat(), dataset.scalar(True)
    for name in partitions.keys() & schema.names:
        value = partitions[name]
        known &= dataset.field(name).is_null() if value is None else dataset.field(name) == value
    try:
        unread = form.make_fragment(arrow.py_buffer(b""), partition_expression=known)
        if not list(dataset.FileSystemDataset([unread], schema, form).get_fragments(expression)):
            return set()
        if _NEGATION.search(str(expression)) and any(map(arrow.types.is_floating, schema.types)):
            return None
        fragment = form.make_fragment(footer_bytes(footer()), partition_expression=known)
        return {group.id for group in fragment.subset(expression, schema).row_groups}
    except arrow.ArrowException:
        return None


def _dictionary_size(source: Any, chunk: Any) -> tuple[int, int]:
    """The bytes and the entries of a column's dictionary, or else the worst that the footer allows."""
    with open(source, "rb") if isinstance(source, str) else nullcontext(source) as file:
        file.seek(chunk.dictionary_page_offset)
        found = _DICTIONARY_HEADER.match(file.read(32))
    if found is None:
        return chunk.total_uncompressed_size, 0
    size, entries = (sum((byte & 127) << 7 * at for at, byte in enumerate(n)) // 2 for n in found.groups())
    return size, entries


def _longest_entry(reader: Any, group: int, column: str) -> int:
    """The bytes of the longest entry in a column's dictionary. The first row comes with all the entries."""
    arrow, compute = require("pyarrow", "parquet"), require("pyarrow.compute", "parquet")
    arrays = next(reader.iter_batches(1, [group], [column], use_threads=False)).columns
    longest = 0
    while arrays:
        array = arrays.pop()
        if isinstance(array, arrow.DictionaryArray):
            longest = max(longest, compute.max(compute.binary_length(array.dictionary)).as_py() or 0)
        elif isinstance(array, arrow.StructArray):
            arrays += array.flatten()
        elif isinstance(array, arrow.ExtensionArray):
            arrays.append(array.storage)
        elif hasattr(array, "values"):  # a list or a map
            arrays.append(array.values)
    return longest


def _repeated_bytes(file: ParquetFile, group: int, chunks: list[Any], wanted: int) -> float:
    """What the dictionaries of these columns can add to a row. Only those that may add much are decoded."""
    rows, unsure = max(file.footer.row_group(group).num_rows, 1), {}
    for chunk in chunks:
        values, share = chunk.num_values / rows, _BYTES_AT_ONCE / len(chunks)
        if chunk.total_uncompressed_size * values * min(wanted, rows) > share:
            size, entries = _dictionary_size(file.source, chunk)
            if size * min(values * wanted, chunk.num_values - entries) > share:
                unsure[chunk.path_in_schema] = values
    if not unsure:
        return 0
    with file.open(read_dictionary=list(unsure)) as reader:
        return float(sum(values * _longest_entry(reader, group, path) for path, values in unsure.items()))


def _rows_at_once(
    file: ParquetFile, group: int, columns: Sequence[str] | None, wanted: int, max_size: int
) -> int:
    """Up to `wanted`. Raises if the footer shows that the limit cannot be kept."""
    name, described = file.name, file.footer.row_group(group)
    rows = max(described.num_rows, 1)
    least, with_dictionary = 0.0, []  # `least` is in bytes a row
    for number in range(described.num_columns):
        chunk = described.column(number)
        path, plain = chunk.path_in_schema, chunk.total_uncompressed_size
        if not _is_of(chunk, columns):
            continue
        width = _WIDTHS.get(chunk.physical_type, 8)
        if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY":
            width = file.footer.schema.column(number).length
        least += max(plain, chunk.num_values * width) / rows
        if least > max_size:
            raise too_large(f"A row of row group {group} of {name}", max_size)
        if plain > max(max_size, _TIGHTEST * chunk.total_compressed_size):
            raise too_large(f"The column {path!r} of row group {group} of {name}", max_size)
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
            with_dictionary.append(chunk)
    repeated = _repeated_bytes(file, group, with_dictionary, wanted)
    return max(1, min(wanted, int(_BYTES_AT_ONCE / max(least + repeated, 1))))


def read_batches(
    file: ParquetFile, group: int, columns: Sequence[str] | None, rows: int, max_size: int
) -> Iterator[Any]:
    """One row group as record batches of up to `rows` rows."""
    step = _rows_at_once(file, group, columns, rows, max_size)
    with file.open() as reader:
        yield from reader.iter_batches(step, [group], columns, use_threads=False)


def in_batches_of(rows: int, batches: Iterable[Any], name: str, max_size: int) -> Iterator[Any]:
    """The same rows, in batches of which only the last may be shorter."""
    parts: list[Any] = []
    count = size = 0
    for batch in batches:
        while batch.num_rows:
            parts.append(part := batch.slice(0, rows - count))
            count, size, batch = count + part.num_rows, size + part.nbytes, batch.slice(part.num_rows)
            if size > max_size:
                raise too_large(f"A batch of {rows:,} rows of {name}", max_size)
            if count == rows:
                yield from _joined(parts)
                parts, count, size = [], 0, 0
    yield from _joined(parts)


def _joined(parts: list[Any]) -> list[Any]:
    if len(parts) < 2:
        return parts
    return list(require("pyarrow", "parquet").Table.from_batches(parts).combine_chunks().to_batches())
