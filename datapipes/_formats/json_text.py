"""JSON documents and JSON Lines."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from datapipes._errors.errors import Failure
from datapipes._formats.text import Text
from datapipes._store.errors import too_long
from datapipes._store.whole import joined

Decode = Callable[[str], Any]
# What `parse_line` gives for a line with nothing on it. None would be JSON's null.
BLANK = object()


def json_decoder(options: dict[str, Any]) -> Decode:
    """What `json.loads(text, **options)` does, without making a decoder for each text."""
    options = dict(options)
    return (options.pop("cls", None) or json.JSONDecoder)(**options).decode


def parse_document(text: Text, decode: Decode, max_size: int) -> Any:
    """The one value in a file of up to `max_size` characters."""
    name = text.name
    if (document := joined(text.chunks(), "", max_size)) is None:
        raise too_long("The text", name, max_size)
    if undecodable := text.undecodable(document, 1):
        raise undecodable
    try:
        return decode(document)
    except json.JSONDecodeError as error:
        fix = " (for one value on each line, use parse_jsonl())" * (error.msg == "Extra data")
        raise json.JSONDecodeError(f"{name} is not JSON{fix}. {error.msg}", document, error.pos) from None
    except RecursionError:
        raise ValueError(f"The JSON in {name} is nested too deeply to parse.") from None


def parse_line(line: str, decode: Decode, name: Any, number: int) -> Any:
    """The value on line `number` of a file, `BLANK`, or a `Failure` that names the file and the line."""
    try:
        # Files that were joined with `cat` keep their byte order marks.
        return decode(line.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        return Failure(_bad_line(error, name, number, line)) if line.strip().strip("\ufeff") else BLANK


def parse_lines(text: Text, decode: Decode, skip: int, max_size: int) -> Iterator[Any]:
    """The values on the lines after the first `skip`, with a `Failure` in place of each bad line."""
    name, number = text.name, skip
    for block in text.lines(skip, max_size):
        if isinstance(block, Failure):
            number += 1
            yield block
            continue
        for line in block:
            number += 1
            if (value := parse_line(line, decode, name, number)) is not BLANK:
                yield value


def check_is_lines(name: str, first: bytes, count: int) -> None:
    """Refuse a file that is one JSON document, given the first of its `count` lines that are not blank."""
    first = first.removeprefix(codecs.BOM_UTF8).strip()
    # A single list is an item only if the file's name says that it is JSON Lines.
    is_array = first.startswith(b"[") and (
        first.endswith((b"[", b"{", b",")) if count > 1 else not re.search(r"\.(jsonl|ndjson)", name, re.I)
    )
    if is_array or (first == b"{" and count > 1):
        raise ValueError(
            f"{name} holds one JSON {'array' if is_array else 'object'}, and not a value on each line. Read "
            "it with IterableWrapper(json.load(file)) or parse_json_files(), or save it as JSON Lines."
        )


def _bad_line(error: Exception, name: Any, number: int, line: str) -> ValueError:
    why = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    bad = ValueError(
        f"Line {number} of {name} is not one JSON value ({why}): {line[:80]!r}. Use parse_json_files() for a "
        "value on several lines, skip_lines= for a title, or on_error='skip' for bad lines."
    )
    bad.__cause__ = error
    return bad
