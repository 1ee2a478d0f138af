"""Takes apart the `(name, stream)` items that openers, archives and downloads give."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from datapipes._store.local_file import LocalFile
from datapipes._store.reading import bytes_under, closing
from datapipes._store.streams import StreamWrapper


def pair(item: Any, wanted: str) -> tuple[Any, Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise TypeError(f"Expected {wanted}, got {item!r:.100}.")
    return item[0], item[1]


def named_stream(item: Any) -> tuple[Any, Any]:
    """The name and the stream of an item. Contents that were already read are a stream too."""
    if isinstance(item, tuple | list) and len(item) == 2:
        name, data = item
        if isinstance(data, bytes | bytearray | memoryview):
            return name, io.BytesIO(data)
        if isinstance(data, str):
            return name, io.StringIO(data, newline="")
        if isinstance(data, StreamWrapper | tarfile.TarFile) or hasattr(data, "read"):
            return name, data
    raise TypeError(f"Expected (name, stream), got {item!r:.100}. Put open_files() before this stage.")


def binary(name: str, stream: Any) -> Any:
    """Return `stream`, or raise if it does not give bytes."""
    if not hasattr(stream, "read") or isinstance(stream.read(0), str):
        raise TypeError(
            f'{name!r} is not open as a binary stream. Use open_files("b"), or mode="rb" with fsspec.'
        )
    return stream


@dataclass
class Opened:
    """A stream, as bytes wherever they can be had, with what its opener said about its text."""

    file: Any
    is_text: bool
    encoding: str | None = None
    errors: str | None = None


@contextmanager
def opened(stream: Any) -> Iterator[Opened]:
    """Use up `stream`. A local file is opened anew, so that the branches of a `fork` can all read it."""
    if isinstance(stream, LocalFile) and stream.untouched:
        with open(stream.absolute_path, "rb") as file:
            yield Opened(file, "b" not in stream.mode, stream.stated_encoding)
        return
    with closing(stream):
        if (buffer := bytes_under(stream)) is not None:
            yield Opened(buffer, True, stream.encoding, stream.errors)
        else:
            yield Opened(stream, False)
