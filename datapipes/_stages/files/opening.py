"""Stages that open files, read them whole and check them."""

from __future__ import annotations

import copy
import hashlib
import io
import os
from collections.abc import Iterator, Mapping
from typing import Any

from datapipes._core.expand_stage import ExpandStage
from datapipes._core.item_stage import ItemStage
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._errors.masking import revealed
from datapipes._formats.limits import MAX_CONTENTS
from datapipes._formats.text import check_text_options
from datapipes._sources.listing import as_path
from datapipes._stages import old_behaviour
from datapipes._store.errors import too_large
from datapipes._store.items import named_stream, opened
from datapipes._store.local_file import LocalFile
from datapipes._store.reading import CHUNK, bytes_under, can_seek, closing, read_up_to
from datapipes._store.streams import StreamWrapper
from datapipes._store.whole import read_whole, temporary_copy


class FileOpener(ItemStage[tuple[str, StreamWrapper]]):
    """Turn each path into `(path, stream)`: text with mode "r" or "t", bytes with "b".

    Text is UTF-8 unless `encoding` or a byte order mark says otherwise. A file is checked here but opened
    on first use, so buffers and batches of streams hold no descriptors.

    >>> [(path, stream)] = FileOpener([__file__], "b")
    >>> b"class FileOpener" in stream.read()
    True
    """

    _stage_name = "open_files"
    _traits = Traits(Kind.ITEM)

    def __init__(
        self,
        datapipe: Any,
        mode: str = "r",
        encoding: str | None = None,
        length: int = -1,
        *,
        on_error: OnError = "raise",
        retries: int = 0,
    ) -> None:
        if isinstance(datapipe, str):
            raise TypeError(f"FileOpener needs a pipe or list of paths. Write FileOpener([{datapipe!r}]).")
        super().__init__(datapipe, on_error=on_error, retries=retries)
        if mode not in ("r", "t", "rt", "b", "rb"):
            raise ValueError(f"Invalid mode {mode!r}. Use 'r' for text or 'b' for bytes.")
        if "b" in mode and encoding is not None:
            raise ValueError(f"Binary mode takes no encoding. Give encoding={encoding!r} to the parser.")
        check_text_options(encoding, "strict")
        self.mode = mode
        self.encoding = encoding
        self.length = at_least(-1, "length", length)

    def process(self, item: Any) -> tuple[str, StreamWrapper]:
        path = as_path(item)
        stream = LocalFile(path, "rb" if "b" in self.mode else "r", self.encoding)
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            stream.connect()  # raises the system's own error, unless it is a named pipe or a device
        return path, stream

    def __len__(self) -> int:
        return self.length if self.length >= 0 else super().__len__()


class StreamReader(ExpandStage[tuple[str, Any]]):
    """Turn each `(name, stream)` into `(name, contents)`, or into pieces of at most `chunk`.

    Without `chunk` each file gives one item, and one that is longer than `max_size` is an error.

    >>> import io
    >>> list(StreamReader([("a", io.BytesIO(b"abc"))], 2))
    [('a', b'ab'), ('a', b'c')]
    """

    _stage_name = "read_from_stream"
    _traits = Traits(Kind.EXPAND)
    _unit = "piece"

    def __init__(
        self,
        datapipe: Any,
        chunk: int | None = None,
        *,
        max_size: int = MAX_CONTENTS,
        on_error: OnError = "raise",
    ) -> None:
        super().__init__(datapipe, on_error=on_error)
        self._keeps_empty = not old_behaviour.applies()
        self.chunk = None if chunk in (None, -1) else at_least(1, "chunk", chunk)
        self.max_size = at_least(1, "max_size", max_size)

    def _settings(self) -> list[Any]:
        return [self.chunk]

    def expand(self, item: Any) -> Iterator[tuple[str, Any]]:
        name, stream = named_stream(item)
        if isinstance(stream, LocalFile) and stream.untouched:
            stream = copy.copy(stream)  # leaves the original to the other branches of a fork
        with closing(stream):
            if self.chunk is not None:
                # Whole pieces, so that a resume finds the same ones however a connection cuts the data.
                while data := read_up_to(stream, self.chunk):
                    yield name, data
            elif (data := read_whole(stream, self.max_size)) is None:
                raise ValueError(f"{too_large(str(name), self.max_size)} To read it in pieces, pass chunk=.")
            elif data or self._keeps_empty:
                yield name, data


class HashChecker(ItemStage[tuple[str, Any]]):
    """Pass each `(name, stream or contents)` on if its hash is `hash_dict[name]`, and raise otherwise.

    With `rewind` the stream that comes out is unread; one that cannot seek is copied to a temporary file.

    >>> list(HashChecker([("a", b"")], {"a": "d41d8cd98f00b204e9800998ecf8427e"}, "md5"))
    [('a', b'')]
    """

    _stage_name = "check_hash"
    _traits = Traits(Kind.ITEM)

    def __init__(
        self,
        source_datapipe: Any,
        hash_dict: Mapping[str, str],
        hash_type: str = "sha256",
        rewind: bool = True,
        *,
        on_error: OnError = "raise",
    ) -> None:
        super().__init__(source_datapipe, on_error=on_error)
        known = sorted(name for name in hashlib.algorithms_guaranteed if not name.startswith("shake"))
        if hash_type not in known:
            raise ValueError(f"Invalid hash_type {hash_type!r}. Use one of {known}.")
        if not isinstance(hash_dict, Mapping):
            raise TypeError(f"hash_dict must map file names to hashes, got {hash_dict!r:.100}.")
        self.hash_dict = {_key(name): value for name, value in hash_dict.items()}
        self.hash_type = hash_type
        self.rewind = rewind

    def process(self, item: Any) -> tuple[str, Any]:
        name, stream = named_stream(item)
        if (expected := self.hash_dict.get(revealed(name), self.hash_dict.get(_key(name)))) is None:
            raise RuntimeError(f"Unspecified hash for file {name}. Add that exact name to hash_dict.")
        hasher = hashlib.new(self.hash_type, usedforsecurity=False)
        result = self._consume(name, stream, hasher)
        if hasher.hexdigest() != expected.strip().lower():
            raise RuntimeError(
                f"The {self.hash_type} hash {hasher.hexdigest()} of {name} does not match the expected hash "
                f"{expected}. Delete the file and fetch it again."
            )
        return name, result if stream is item[1] else item[1]

    def _consume(self, name: Any, stream: Any, hasher: Any) -> StreamWrapper:
        """Feed the stream's bytes to `hasher`, and return the stream to pass on."""
        if isinstance(stream, LocalFile) and stream.untouched:
            with opened(stream) as source:
                _feed(source.file, hasher)
            return stream
        buffer = bytes_under(stream)
        file = stream if buffer is None else buffer
        if not self.rewind:
            _feed(file, hasher)
        elif can_seek(file):
            start = file.tell()
            _feed(file, hasher)
            file.seek(start)
        else:
            with closing(stream):
                is_str = isinstance(file.read(0), str)
                spool: Any = temporary_copy(name, _hashed(file, hasher))
                if is_str or buffer is not None:
                    spool = io.TextIOWrapper(spool, "utf-8" if is_str else stream.encoding)
                return StreamWrapper(spool)
        return stream if isinstance(stream, StreamWrapper) else StreamWrapper(stream)


def _key(name: Any) -> Any:
    return os.fspath(name) if isinstance(name, os.PathLike) else name


def _hashed(file: Any, hasher: Any) -> Iterator[bytes]:
    """The rest of `file` in pieces, which `hasher` sees first. Text is taken as UTF-8."""
    while chunk := file.read(CHUNK):
        hasher.update(data := chunk.encode() if isinstance(chunk, str) else chunk)
        yield data


def _feed(file: Any, hasher: Any) -> None:
    for _ in _hashed(file, hasher):
        pass
