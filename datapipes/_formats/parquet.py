"""Opens Parquet files so that errors name the file, and answers questions from their footers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from datapipes._errors.checks import require
from datapipes._store.errors import too_large

# Bytes that are read together from one column.
_READ_SIZE = 1 << 20
# A gap between two wanted columns is fetched with them if that is quicker than another request.
_LARGEST_GAP = 1 << 18


@contextmanager
def open_parquet(name: str, source: Any, footer: Any = None, **options: Any) -> Iterator[Any]:
    """A `ParquetFile` on a local path or on a stream that can seek. `footer` is its known `metadata`."""
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    damage = (arrow.ArrowException, OSError)  # named now: at exit, the module is emptied before we are closed
    local = isinstance(source, str)
    source = arrow.OSFile(source) if local else source
    try:
        yield parquet.ParquetFile(
            source,
            metadata=footer,
            buffer_size=_READ_SIZE,
            pre_buffer=False,
            page_checksum_verification=True,
            **options,
        )
    except damage as error:
        if getattr(error, "errno", None):
            raise
        raise ValueError(f"Cannot read {name} as Parquet: {error}") from error
    finally:
        if local:
            source.close()


def check_columns(name: str, names: list[str], columns: Sequence[str] | None, as_dicts: bool) -> None:
    """pyarrow leaves out a column that it cannot find, and a dict would keep one of two namesakes."""
    for column in columns or names:
        if column not in names:
            raise ValueError(f"{name} has no column {column!r}. Choose columns= from {names}.")
        if names.count(column) > 1 and as_dicts:
            raise ValueError(f"{name} repeats the column name {column!r}. Pass columns= or batch_size=.")


def is_of(part: Any, columns: Sequence[str] | None) -> bool:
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
        own = (part for part in parts if is_of(part, [field.name]))
        return 16 + sum(max(p.total_uncompressed_size, 4 * p.num_values) for p in own) / max(
            group.num_rows, 1
        )

    return [(field.name, width(field)) for field in schema]


def byte_spans(footer: Any, groups: Iterable[int], columns: Sequence[str] | None) -> list[list[int]]:
    """The parts of the file that hold these columns of these row groups."""
    spans: list[list[int]] = []
    for group in map(footer.row_group, groups):
        for part in filter(lambda part: is_of(part, columns), map(group.column, range(group.num_columns))):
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
    expression: Any, fields: list[Any], partitions: Mapping[str, Any], footer: Callable[[], Any]
) -> set[int] | None:
    """By a file's partition, and then by its statistics. None if these cannot be compared with the filter."""
    arrow, dataset = require("pyarrow", "parquet"), require("pyarrow.dataset", "parquet")
    schema, form = arrow.schema({field.name: field.type for field in fields}), dataset.ParquetFileFormat()
    known = dataset.scalar(True)
    for name, value in partitions.items():
        known &= dataset.field(name).is_null() if value is None else dataset.field(name) == value
    try:
        unread = form.make_fragment(arrow.py_buffer(b""), partition_expression=known)
        if partitions and not list(
            dataset.FileSystemDataset([unread], schema, form).get_fragments(expression)
        ):
            return set()
        fragment = form.make_fragment(footer_bytes(footer()), partition_expression=known)
        return {group.id for group in fragment.subset(expression, schema).row_groups}
    except arrow.ArrowException:
        return None


def within(max_size: int, batches: Iterable[Any], what: str) -> Iterator[Any]:
    size = 0
    for batch in batches:
        if (size := size + batch.nbytes) > max_size:
            raise too_large(what, max_size)
        yield batch
