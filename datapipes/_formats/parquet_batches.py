"""Reads a Parquet row group in batches, in bounded memory.

pyarrow takes a number of rows, and a file of a few kilobytes can give gigabytes for them: it is compressed,
it counts repeats, and a dictionary stores a long string once for all its rows. So the size of a row is
estimated first, and fewer rows are decoded at once where they are large.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from datapipes._errors.checks import require
from datapipes._formats.parquet import ParquetFile, is_of
from datapipes._store.errors import too_large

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
        if not is_of(chunk, columns):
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
