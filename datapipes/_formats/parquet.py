"""Opens Parquet files so that errors name the file, and answers questions from their footers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from datapipes._errors.checks import require

# Bytes that are read together from one column.
_READ_SIZE = 1 << 20
# A gap between two wanted columns is fetched with them if that is quicker than another request.
_LARGEST_GAP = 1 << 18
# NaN passes these tests, and statistics do not show it.
_NEGATION = re.compile(r"!=|invert\(|is_nan\(|is_null\(")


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
        sizes = (max(p.total_uncompressed_size, 4 * p.num_values) for p in parts if is_of(p, [field.name]))
        return 16 + sum(sizes) / max(group.num_rows, 1)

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
