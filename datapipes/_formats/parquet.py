"""Opens Parquet files with pyarrow, so that errors name the file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from datapipes._errors.checks import require

# Bytes that are read together from one column.
_READ_SIZE = 1 << 20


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
