"""Stages that parse JSON and JSON Lines."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from datapipes._core.item_stage import ItemStage
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._formats.json_text import json_decoder, parse_document, parse_lines
from datapipes._formats.limits import MAX_CONTENTS, MAX_SIZE
from datapipes._formats.text import Text, check_text_options
from datapipes._stages.files.lines import RecordStage
from datapipes._store.items import named_stream, opened


class JsonParser(ItemStage[tuple[str, Any]]):
    """Turn each `(name, stream)` into `(name, value)`. Other keyword arguments are those of `json.loads`.

    The file is read whole, up to `max_size` characters. For one value on each line, use `parse_jsonl`.

    >>> list(JsonParser([("a.json", b'{"x": [1, 2]}')]))
    [('a.json', {'x': [1, 2]})]
    """

    _stage_name = "parse_json_files"

    def __init__(
        self,
        source_datapipe: Any,
        *,
        encoding: str = "utf-8",
        errors: str = "strict",
        max_size: int = MAX_CONTENTS,
        on_error: OnError = "raise",
        **kwargs: Any,
    ) -> None:
        super().__init__(source_datapipe, on_error=on_error)
        check_text_options(encoding, errors)
        json_decoder(kwargs)
        self.encoding = encoding
        self.errors = errors
        self.max_size = at_least(1, "max_size", max_size)
        self.kwargs = kwargs
        self._traits = Traits(Kind.ITEM, user_code=bool(kwargs))

    def process(self, item: Any) -> tuple[str, Any]:
        name, stream = named_stream(item)
        with opened(stream) as source:
            text = Text(name, source, self.encoding, self.errors)
            return name, parse_document(text, json_decoder(self.kwargs), self.max_size)


class JsonLinesParser(RecordStage[Any]):
    r"""Yield the JSON value on each line of each `(name, stream)`. Blank lines are passed over.

    `on_error` skips single lines. Other keyword arguments are those of `json.loads`.

    >>> list(JsonLinesParser([("a.jsonl", b'{"x": 1}\n\n{"x": 2}\n')]))
    [{'x': 1}, {'x': 2}]
    """

    _stage_name = "parse_jsonl"
    _unit = "record"

    def __init__(
        self,
        source_datapipe: Any,
        *,
        skip_lines: int = 0,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = False,
        max_size: int = MAX_SIZE,
        on_error: OnError = "raise",
        **kwargs: Any,
    ) -> None:
        super().__init__(source_datapipe, skip_lines, encoding, errors, return_path, max_size, on_error)
        json_decoder(kwargs)
        self.kwargs = kwargs
        self._traits = Traits(Kind.EXPAND, user_code=bool(kwargs))

    def _records(self, text: Text) -> Iterator[Any]:
        return parse_lines(text, json_decoder(self.kwargs), self.skip_lines, self.max_size)
