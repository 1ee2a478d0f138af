"""The forms in which a sample holds a media file: a path, bytes, a stream, or Hugging Face's dict."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from datapipes._errors.errors import add_note
from datapipes._formats.limits import MAX_CONTENTS
from datapipes._formats.media_types import Medium
from datapipes._stages.media.columns import mistake
from datapipes._store.reading import can_seek, close
from datapipes._store.whole import read_whole


def is_file(value: Any) -> bool:
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"}
    return isinstance(value, bytes | str | os.PathLike | bytearray | memoryview) or hasattr(value, "read")


def column_of(item: Any, input_col: Any, medium: Medium) -> Any:
    """Without `input_col`, a tar sample's one member that has an extension of this medium."""
    if input_col is not None or not (isinstance(item, dict) and "__key__" in item):
        return input_col
    found = [key for key in item if str(key).rpartition(".")[2].lower() in medium.extensions]
    if len(found) != 1:
        raise LookupError(
            f"Without input_col=, a sample must have exactly one {medium.name} file. This one has "
            f"{list(item)!r:.300}."
        )
    return found[0]


@contextmanager
def opened(value: Any, medium: Medium) -> Iterator[Any]:
    """The file as a binary stream, which is then closed. An error names the file."""
    file = name = value
    if isinstance(value, dict) and is_file(value):
        file, name = value["path"] if value["bytes"] is None else value["bytes"], value["path"]
    stream = None
    try:
        yield (stream := _stream(file, medium))
    except (OSError, ValueError) as error:
        if name := name if isinstance(name, str | os.PathLike) else getattr(file, "name", None):
            add_note(error, f"The {medium.name} file is {name!s:.300}")
        raise
    finally:
        close(stream)


def _stream(file: Any, medium: Medium) -> Any:
    if isinstance(file, bytes | bytearray | memoryview):
        return io.BytesIO(file)
    stage = f"decode_{medium.name}()"
    if isinstance(file, str | os.PathLike):
        if "://" in os.fspath(file):
            raise mistake(f"{stage} opens local paths only. Fetch URLs with read_from_remote() first.")
        return open(file, "rb", buffering=0)
    if file is None:
        raise ValueError(f"This sample has None in place of its {medium.name} file.")
    if not hasattr(file, "read"):
        raise mistake(
            f"{stage} needs a path, bytes or a stream, got {file!r:.100}. Say where a sample has it with "
            f"input_col=, and put {stage} before batch() and any other decoding."
        )
    if isinstance(file.read(0), str):
        raise mistake(f'{stage} got a stream of text. Use open_files("b").')
    return file


def seekable(stream: Any) -> Any:
    return stream if can_seek(stream) else io.BytesIO(contents(stream))


def contents(stream: Any) -> bytes:
    """All of a file that is decoded from memory."""
    if type(stream) is io.FileIO and (size := os.fstat(stream.fileno()).st_size):
        data = stream.readall() if size <= MAX_CONTENTS else None
    else:
        data = read_whole(stream, MAX_CONTENTS)
    if data is None:
        raise ValueError(f"The file has more than {MAX_CONTENTS:,} bytes, which is the limit.")
    return bytes(data)
