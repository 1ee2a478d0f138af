"""JSON Lines files, read by index."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from datapipes._core.index import Fetch
from datapipes._core.skips import OnError
from datapipes._errors.checks import at_least
from datapipes._errors.errors import Failure, Origin
from datapipes._formats.index_file import Arrays
from datapipes._formats.json_text import BLANK, check_is_lines, parse_line
from datapipes._formats.limits import MAX_SIZE
from datapipes._formats.line_index import index_lines
from datapipes._formats.plain_text import encoding_name, is_plain_text, plain_text
from datapipes._random.permutation import Places
from datapipes._sources.indexed.catalog import COUNTS, Catalog
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._sources.indexed.spans import read_spans
from datapipes._sources.indexed.unpacked import UnpackedSource
from datapipes._store.codecs import codec_by_name
from datapipes._store.data_file import DataFile
from datapipes._store.errors import too_long, unreadable
from datapipes._store.local_file import ENCODING_FIX
from datapipes._store.progress import Report

_LARGEST = 2**32 - 1  # of a size in the index, and of a line's number
_DECODER = json.JSONDecoder()


class JsonlSource(UnpackedSource[Any]):
    r"""The values on the lines of JSON Lines files, read by index. Files may be compressed.

    Blank lines are no items. A line that is not JSON is an error that names its file and number, and
    `on_error="skip"` loses that line alone. `skip_lines` leaves out the first lines of each file, and a line
    may have up to `max_size` bytes. The other arguments are as for `datapipes.Source`.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.jsonl").write_text('{"x": 1}\n\n{"x": 2}\n')
    ...     source = JsonlSource(folder)
    ...     len(source), list(source)
    (2, [{'x': 1}, {'x': 2}])
    """

    _stage_name = "JsonlSource"
    _padding = 2
    extensions = (".jsonl", ".ndjson", ".json")

    def __init__(
        self,
        paths: Any,
        *,
        split: str | None = None,
        skip_lines: int = 0,
        encoding: str = "utf-8",
        max_size: int = MAX_SIZE,
        on_error: OnError = "raise",
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(paths, split=split, on_error=on_error, storage_options=storage_options)
        self._skip_lines = at_least(0, "skip_lines", skip_lines)
        self._encoding = encoding_name(encoding)
        self._max_size = min(at_least(1, "max_size", max_size), _LARGEST - 1)

    def _index_name(self) -> str:
        encoding = f"-{self._encoding}" * (self._encoding != "utf-8")
        return "jsonl" + encoding + f"-skip{self._skip_lines}" * bool(self._skip_lines)

    def _may_be_empty(self, file: DataFile) -> bool:
        return codec_by_name(file.path) is None

    def _is_plain(self, start: bytes) -> bool:
        return is_plain_text(start, self._encoding)

    def _unpack(self, name: str, stream: IO[bytes]) -> Iterator[Any]:
        return plain_text(name, stream, self._encoding)

    def _scan_plain(self, file: DataFile, stream: IO[bytes], report: Report) -> Arrays:
        starts, sizes, lines = index_lines(stream, self._skip_lines, report)
        if len(starts):
            stream.seek(starts[0])
            check_is_lines(file.name, stream.read(min(sizes[0], self._max_size)), len(starts))
        return {
            COUNTS: np.array([len(starts)], np.int64),
            "starts": starts,
            "sizes": np.minimum(sizes, _LARGEST).astype(np.uint32),
            "lines": np.minimum(lines, _LARGEST).astype(np.uint32),
        }

    def _origin(self, catalog: Catalog, place: int) -> Origin:
        return catalog.in_file(place)[0].name, "line", int(catalog["lines"][place])

    def _extents(self, catalog: Catalog, places: Places) -> tuple[Places, Places]:
        """Nothing is read of a line that is too long."""
        starts, stated = catalog["starts"][places], catalog["sizes"][places]
        return starts, starts + np.where(stated > self._max_size, 0, stated)

    def _select(self, chunks: OpenChunks, places: Places) -> Fetch:
        catalog = chunks.catalog
        firsts, lasts = self._extents(catalog, places)
        numbers, starts = catalog.chunks_of(places).tolist(), firsts.tolist()
        sizes = (lasts - firsts).tolist()
        scan = _DECODER.raw_decode

        def fetch(start: int, stop: int) -> list[Any]:
            values: list[Any] = []
            for line in read_spans(chunks, numbers[start:stop], starts[start:stop], sizes[start:stop]):
                try:  # most lines are one value and nothing else, not even a space
                    value, end = scan(text := line.decode())
                    if end == len(text):
                        values.append(value)
                        continue
                except (ValueError, RecursionError):
                    pass
                values.append(self._parse(catalog, int(places[start + len(values)]), line))
            return values

        return fetch

    def _parse(self, catalog: Catalog, place: int, line: bytes) -> Any:
        name, number = catalog.in_file(place)[0].name, int(catalog["lines"][place])
        if not line:
            return Failure(too_long(f"Line {number}", name, self._max_size))
        try:
            value = parse_line(line.decode(), _DECODER.decode, name, number)
        except UnicodeDecodeError as error:
            error.reason = f"line {number} of {name} is not {self._encoding} text. {ENCODING_FIX}."
            return Failure(error)
        if value is BLANK:
            raise unreadable(name, f"its index does not fit line {number}, so it has changed")
        return value
