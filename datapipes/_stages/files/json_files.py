"""Stages that parse JSON and JSON Lines."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any

from datapipes._core.item_stage import ItemStage
from datapipes._core.methods.readers import MAX_DOCUMENT, MAX_SIZE
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._io.streaming import Text, check_text_options, opened, too_long, unpack
from datapipes._stages.files.lines import TextStage
from datapipes._util.checks import at_least
from datapipes._util.errors import Failure


def _decoder(options: dict[str, Any]) -> Callable[[str], Any]:
    """What `json.loads(text, **options)` does, without making a decoder for each text."""
    options = dict(options)
    return (options.pop("cls", None) or json.JSONDecoder)(**options).decode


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
        max_size: int = MAX_DOCUMENT,
        on_error: OnError = "raise",
        **kwargs: Any,
    ) -> None:
        super().__init__(source_datapipe, on_error=on_error)
        check_text_options(encoding, errors)
        _decoder(kwargs)
        self.encoding = encoding
        self.errors = errors
        self.max_size = at_least(1, "max_size", max_size)
        self.kwargs = kwargs
        self._traits = Traits(Kind.ITEM, user_code=bool(kwargs))

    def process(self, item: Any) -> tuple[str, Any]:
        name, stream = unpack(item)
        with opened(stream) as source:
            text, chunks, size = Text(name, source, self.encoding, self.errors), [], 0
            for chunk in text.chunks():
                chunks.append(chunk)
                if (size := size + len(chunk)) > self.max_size:
                    raise too_long("The text", name, self.max_size)
        document = "".join(chunks)
        del chunks
        if undecodable := text.undecodable(document, 1):
            raise undecodable
        try:
            return name, _decoder(self.kwargs)(document)
        except json.JSONDecodeError as error:
            fix = " (for one value on each line, use parse_jsonl())" * (error.msg == "Extra data")
            raise json.JSONDecodeError(f"{name} is not JSON{fix}. {error.msg}", document, error.pos) from None
        except RecursionError:
            raise ValueError(f"The JSON in {name} is nested too deeply to parse.") from None


class JsonLinesParser(TextStage[Any]):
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
        _decoder(kwargs)
        self.kwargs = kwargs
        self._traits = Traits(Kind.EXPAND, user_code=bool(kwargs))

    def expand(self, item: Any) -> Iterator[Any]:
        name, stream = unpack(item)
        decode, number = _decoder(self.kwargs), self.skip_lines
        with opened(stream) as source:
            for block in Text(name, source, self.encoding, self.errors).lines(self.skip_lines, self.max_size):
                if isinstance(block, Failure):
                    number += 1
                    yield block
                    continue
                for line in block:
                    number += 1
                    try:
                        # Files that were joined with `cat` keep their byte order marks.
                        value = decode(line.removeprefix("\ufeff"))
                    except (ValueError, RecursionError) as error:
                        if line.strip().strip("\ufeff"):
                            yield Failure(_bad_line(error, name, number, line))
                    else:
                        yield (name, value) if self.return_path else value


def _bad_line(error: Exception, name: Any, number: int, line: str) -> ValueError:
    why = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    bad = ValueError(
        f"Line {number} of {name} is not one JSON value ({why}): {line[:80]!r}. Use parse_json_files() for a "
        "value on several lines, skip_lines= for a title, or on_error='skip' for bad lines."
    )
    bad.__cause__ = error
    return bad
