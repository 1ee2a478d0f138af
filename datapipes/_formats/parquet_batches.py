"""Reads a Parquet row group in batches, in bounded memory.

pyarrow takes a number of rows, and a file of a few kilobytes can give gigabytes for them: it is compressed,
it counts repeats, and a dictionary stores a long string once for all its rows. So the size of a row is
estimated first, and fewer rows are decoded at once where they are large.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from datapipes._formats.parquet import open_parquet
from datapipes._io.errors import too_large
from datapipes._util.checks import require

# Rows that are decoded together take about so many bytes at most, unless one alone is larger.
_BYTES_AT_ONCE = 64 * 2**20
# pyarrow decompresses a page whole, and does not tell its size. Real data is not packed so tightly, so a
# column beyond the limit that is, is taken to be one page.
_TIGHTEST = 100
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}  # the other kinds take 8 bytes a value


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


def _rows_at_once(
    name: str, source: Any, footer: Any, group: int, columns: Sequence[str] | None, wanted: int, max_size: int
) -> int:
    """Up to `wanted`. Raises if the footer shows that the limit cannot be kept."""
    described = footer.row_group(group)
    rows = max(described.num_rows, 1)
    least = repeated = 0.0  # the bytes of a row, and what dictionaries can add at worst
    values_a_row = {}  # of the columns that have one
    for number in range(described.num_columns):
        chunk = described.column(number)
        path, plain = chunk.path_in_schema, chunk.total_uncompressed_size
        if columns is not None and not any(f"{path}.".startswith(f"{column}.") for column in columns):
            continue
        width = _WIDTHS.get(chunk.physical_type, 8)
        if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY":
            width = footer.schema.column(number).length
        least += max(plain, chunk.num_values * width) / rows
        if least > max_size:
            raise too_large(f"A row of row group {group} of {name}", max_size)
        if plain > max(max_size, _TIGHTEST * chunk.total_compressed_size):
            raise too_large(f"The column {path!r} of row group {group} of {name}", max_size)
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
            values_a_row[path] = chunk.num_values / rows
            repeated += plain * values_a_row[path]
    if repeated * min(wanted, rows) > _BYTES_AT_ONCE:
        with open_parquet(name, source, footer, read_dictionary=list(values_a_row)) as reader:
            repeated = sum(
                count * _longest_entry(reader, group, path) for path, count in values_a_row.items()
            )
    return max(1, min(wanted, int(_BYTES_AT_ONCE / max(least + repeated, 1))))


def read_batches(
    name: str,
    source: Any,
    footer: Any,
    group: int,
    columns: Sequence[str] | None,
    rows: int,
    max_size: int,
    exact: bool,
) -> Iterator[Any]:
    """One row group as record batches of up to `rows` rows. With `exact`, only the last may have fewer."""
    step = _rows_at_once(name, source, footer, group, columns, rows, max_size)
    with open_parquet(name, source, footer) as reader:
        batches = reader.iter_batches(step, [group], columns, use_threads=False)
        if not exact:
            yield from batches
            return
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
