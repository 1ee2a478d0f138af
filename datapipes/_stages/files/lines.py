"""Stages that read text by the line."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, repeat
from operator import length_hint
from typing import Any, TypeVar

from datapipes._core.base import changed_data, confirmed, holes_of, label
from datapipes._core.context import ReadContext
from datapipes._core.cursor import END, HOLE, Cursor
from datapipes._core.expand_stage import ExpandStage, ending_in_failure
from datapipes._core.group_stage import Feed, GroupStage
from datapipes._core.position import Position, checksum, split_check, with_check
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least, check_callable
from datapipes._errors.errors import Failure, Origin, blame, name_of
from datapipes._formats.limits import MAX_SIZE
from datapipes._formats.text import Text, check_text_options
from datapipes._store.errors import too_long
from datapipes._store.items import named_stream, opened

T_co = TypeVar("T_co", covariant=True)


def join_lines(lines: list[Any]) -> Any:
    newline: Any = b"\n" if isinstance(lines[0], bytes) else "\n"
    return newline.join(lines)


class TextStage(ExpandStage[T_co]):
    """The options that the readers of lines, CSV and JSON Lines share."""

    _traits = Traits(Kind.EXPAND)

    def __init__(
        self,
        datapipe: Any,
        skip_lines: int,
        encoding: str,
        errors: str,
        return_path: bool,
        max_size: int,
        on_error: OnError,
    ) -> None:
        super().__init__(datapipe, on_error=on_error)
        check_text_options(encoding, errors)
        self.skip_lines = at_least(0, "skip_lines", skip_lines)
        self.encoding = encoding
        self.errors = errors
        self.return_path = return_path
        self.max_size = at_least(1, "max_size", max_size)

    def _settings(self) -> list[Any]:
        return [self.skip_lines]


class RecordStage(TextStage[T_co]):
    """Base of the stages that parse the text of each file into records."""

    def _records(self, text: Text) -> Iterator[Any]:
        raise NotImplementedError

    def expand(self, item: Any) -> Iterator[Any]:
        name, stream = named_stream(item)
        with opened(stream) as source:
            records = self._records(Text(name, source, self.encoding, self.errors))
            if self.return_path:
                records = (record if type(record) is Failure else (name, record) for record in records)
            yield from records


class LineReader(TextStage[Any]):
    r"""Yield `(name, line)` for each line of each `(name, stream)`. LF and CRLF end a line.

    A lone CR does so only in a file without LF, so the lines are those that `wc -l` counts. Blank lines are
    kept. A binary stream gives bytes unless `decode` is set. A line that cannot be decoded or is
    longer than `max_size` is an error, which `on_error` can skip.

    >>> list(LineReader([("a.txt", b"one\r\ntwo")], decode=True))
    [('a.txt', 'one'), ('a.txt', 'two')]
    """

    _stage_name = "readlines"

    def __init__(
        self,
        source_datapipe: Any,
        *,
        skip_lines: int = 0,
        strip_newline: bool = True,
        decode: bool = False,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = True,
        max_size: int = MAX_SIZE,
        on_error: OnError = "raise",
    ) -> None:
        super().__init__(source_datapipe, skip_lines, encoding, errors, return_path, max_size, on_error)
        self.strip_newline = strip_newline
        self._decodes = decode

    def _blocks(self, item: Any) -> Iterator[list[Any] | Failure]:
        name, stream = named_stream(item)
        with opened(stream) as source:
            text = Text(name, source, self.encoding, self.errors, self._decodes, lone_cr=False)
            for block in text.lines(self.skip_lines, self.max_size, not self.strip_newline):
                named = self.return_path and not isinstance(block, Failure)
                yield list(zip(repeat(name), block)) if named else block

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        """As for any `ExpandStage`, but with no Python code per line: a list's iterator does the counting."""
        at, check = split_check(at)
        mark, number, resume_at = at or (None, 0, 0)
        source, meter = ctx.open(self.datapipe, mark), ctx.meter(self)
        skips, first = self.on_error != "raise", self.skip_lines
        name: str | None = None
        rest: Iterator[Any] = iter(())  # of the current block
        end = resume_at  # the outputs of this file, up to the end of the current block

        def blocks() -> Iterator[Iterator[Any]]:
            nonlocal mark, number, resume_at, name, rest, end, check
            for item in source.items:
                name, seen = name_of(item), 0
                if not number:
                    check = confirmed(self, check, checksum(source.position()))
                for block in ending_in_failure(partial(self._blocks, item)):
                    if isinstance(block, Failure):
                        if seen >= resume_at:
                            meter.failed(self.on_error, block.error, source.origin(), item)
                        elif not skips:
                            raise blame(block.error, label(self), source.origin(), item)
                        block = [HOLE]
                    elif skips and block:
                        meter.passed()
                    seen += len(block)
                    if seen > end:
                        rest, end = iter(block if seen - end == len(block) else block[end - seen :]), seen
                        yield rest
                if seen < resume_at:
                    break
                mark, number, resume_at, end, check = source.position(), number + 1, 0, 0, None
            if resume_at:
                raise changed_data(self)

        def origin() -> Origin:
            return (name, "line", first + end - length_hint(rest)) if name else source.origin()

        def take(count: int) -> tuple[list[Any], list[Origin]]:
            lines: list[Any] = []
            origins: list[Origin] = []
            while len(lines) < count and (length_hint(rest) or next(coming, None) is not None):
                start, part = first + end - length_hint(rest) + 1, list(islice(rest, count - len(lines)))
                lines += part
                numbers = range(start, start + len(part))
                origins += zip(repeat(name), repeat("line"), numbers) if name else [origin()] * len(part)
            return lines, origins

        def position() -> Position:
            return with_check((mark, number, end - length_hint(rest)), check)

        coming = blocks()
        cursor = Cursor.of_blocks(coming, position, origin, holes_of(self))
        cursor.take = take
        return cursor


class ParagraphAggregator(GroupStage[tuple[str, Any]]):
    r"""Join `(name, line)` items into `(name, paragraph)`. An empty line or another name ends a paragraph.

    A paragraph that is longer than `max_size` is an error.

    >>> list(ParagraphAggregator([("a", "one"), ("a", "two"), ("a", ""), ("a", "three")]))
    [('a', 'one\ntwo'), ('a', 'three')]
    """

    _stage_name = "lines_to_paragraphs"

    def __init__(
        self,
        source_datapipe: Any,
        joiner: Callable[[list[Any]], Any] = join_lines,
        *,
        max_size: int = MAX_SIZE,
    ) -> None:
        super().__init__(source_datapipe)
        self.joiner = check_callable("joiner", joiner)
        self.max_size = at_least(1, "max_size", max_size)
        self._traits = Traits(Kind.GROUP, user_code=joiner is not join_lines)

    def group(self, feed: Feed) -> Iterator[tuple[str, Any]]:
        name, lines, size = _named(feed.peek())[0], [], -1
        while (item := feed.peek(END)) is not END and _named(item)[0] == name and (line := next(feed)[1]):
            lines.append(line)
            if (size := size + length_hint(line) + 1) > self.max_size:
                raise too_long("A paragraph", name, self.max_size)
        if lines:
            yield name, self.joiner(lines)


def _named(item: Any) -> Any:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(f"Expected (name, line), got {item!r:.100}. Use readlines(return_path=True).")
    return item
