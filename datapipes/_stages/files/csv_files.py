"""Stages that parse CSV and TSV."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from itertools import chain
from typing import Any, TypeVar

from datapipes._core.skips import OnError
from datapipes._errors.errors import Failure
from datapipes._formats.csv_table import (
    Table,
    as_dicts,
    as_lists,
    as_verbatim_dicts,
    checked_fieldnames,
    read_header,
)
from datapipes._formats.limits import MAX_SIZE
from datapipes._formats.text import Text
from datapipes._stages import old_behaviour
from datapipes._stages.files.lines import RecordStage

T_co = TypeVar("T_co", covariant=True)


class _CSVStage(RecordStage[T_co]):
    _unit = "row"
    verbatim = False  # the rows are the csv module's, with no repair and no check, as in torchdata 0.9

    def _set_format(self, ragged: bool, skip_empty: bool, fmtparams: dict[str, Any]) -> None:
        self.verbatim = old_behaviour.applies()
        self.ragged = ragged or self.verbatim
        self.skip_empty = skip_empty and not self.verbatim
        # Without `strict`, a quote that is never closed swallows the rest of the file.
        self.fmtparams = {"strict": not self.verbatim, **fmtparams}
        csv.reader([], **self.fmtparams)

    def _settings(self) -> list[Any]:
        return [self.skip_lines, self.skip_empty] + ["torchdata 0.9's rows"] * self.verbatim

    def _table(self, text: Text) -> Table:
        blocks = text.lines(self.skip_lines, self.max_size, keep_ends=True)
        lines = chain.from_iterable([block] if isinstance(block, Failure) else block for block in blocks)
        return Table(
            text.name, lines, self.skip_lines, self.max_size, self.skip_empty, self.fmtparams, self.verbatim
        )


class CSVParser(_CSVStage[Any]):
    r"""Yield the rows of each `(name, stream)` as lists. Other keyword arguments are those of `csv.reader`.

    Without `delimiter`, comma, semicolon and tab are told apart. Rows with nothing in them are passed over
    unless `skip_empty` is off, and a row of another length than the first is an error unless `ragged` is on.

    >>> list(CSVParser([("a.csv", b"x;y\r\n\r\n1,5;2\r\n")]))
    [['x', 'y'], ['1,5', '2']]
    """

    _stage_name = "parse_csv"

    def __init__(
        self,
        source_datapipe: Any,
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = False,
        as_tuple: bool = False,
        ragged: bool = False,
        skip_empty: bool = True,
        max_size: int = MAX_SIZE,
        on_error: OnError = "raise",
        **fmtparams: Any,
    ) -> None:
        super().__init__(source_datapipe, skip_lines, encoding, errors, return_path, max_size, on_error)
        self._set_format(ragged, skip_empty, fmtparams)
        self.as_tuple = as_tuple

    def _records(self, text: Text) -> Iterator[Any]:
        return as_lists(self._table(text), self.ragged, self.as_tuple)


class CSVDictParser(_CSVStage[Any]):
    r"""Yield the rows of each `(name, stream)` as dicts, keyed by its first row or by `fieldnames`.

    The options are those of `CSVParser`. With `ragged`, `restkey` or `restval`, a long row's extra cells go
    to the key `restkey` and a short row is filled with `restval`. A repeated column name is an error.

    >>> list(CSVDictParser([("a.tsv", b"x\ty\n1\t2\n")]))
    [{'x': '1', 'y': '2'}]
    """

    _stage_name = "parse_csv_as_dict"

    def __init__(
        self,
        source_datapipe: Any,
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = False,
        ragged: bool = False,
        skip_empty: bool = True,
        max_size: int = MAX_SIZE,
        on_error: OnError = "raise",
        **fmtparams: Any,
    ) -> None:
        super().__init__(source_datapipe, skip_lines, encoding, errors, return_path, max_size, on_error)
        ragged = ragged or "restkey" in fmtparams or "restval" in fmtparams
        self.fieldnames = checked_fieldnames(fmtparams.pop("fieldnames", None))
        self.restkey, self.restval = fmtparams.pop("restkey", None), fmtparams.pop("restval", None)
        self._set_format(ragged, skip_empty, fmtparams)

    def _records(self, text: Text) -> Iterator[Any]:
        table = self._table(text)
        if self.verbatim:
            return as_verbatim_dicts(table, self.fieldnames, self.restkey, self.restval)
        header = read_header(table, self.fieldnames)
        return as_dicts(table, header, self.ragged, self.restkey, self.restval) if header else iter(())
