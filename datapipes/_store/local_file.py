"""A local file that holds a descriptor only while it is being read."""

from __future__ import annotations

import codecs
import io
import json
import os
from collections.abc import Iterator
from typing import Any

from datapipes._store.streams import StreamWrapper

# The encodings that a file announces with a byte order mark.
MARKED = ("utf-8-sig", "utf-16", "utf-32")
ENCODING_FIX = "Pass the file's encoding, such as encoding='cp1252'"


def is_utf8(encoding: str | None) -> bool:
    """Whether `encoding` is the default, which gives way to any other that is stated."""
    return encoding is None or codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def encoding_of(start: bytes, stated: str | None) -> str:
    """The encoding of a file that starts with `start`. A byte order mark outranks the stated one."""
    found = json.detect_encoding(start)
    return found if stated is None or found in MARKED or is_utf8(stated) else stated


class LocalFile(StreamWrapper):
    """Opens on first use, and lets its descriptor go after a `read()` of all the rest.

    So a buffer may hold any number of them, and they can be sent to another process.
    """

    def __init__(self, path: str, mode: str, encoding: str | None, offset: int = 0) -> None:
        self.name = path
        self.mode = mode
        self.stated_encoding = encoding
        self.absolute_path = os.path.join(os.getcwd(), path)
        self._offset = offset

    @property
    def untouched(self) -> bool:
        """Whether opening the path again gives the same bytes as reading this stream."""
        return not (self.closed or self._offset or "file_obj" in vars(self))

    def connect(self) -> Any:
        """Open the file now."""
        if self.closed:
            raise ValueError(f"{self.name} was already closed.")
        file: Any = open(self.absolute_path, "rb")  # noqa: SIM115
        if "b" not in self.mode:
            file = io.TextIOWrapper(file, encoding_of(file.peek(4)[:4], self.stated_encoding))
        if self._offset:
            file.seek(self._offset)
        self.file_obj = file
        return file

    def release(self) -> None:
        """Give up the descriptor. The next use opens the file again at the same place."""
        if "file_obj" in vars(self) and self.file_obj.seekable():
            self._offset = self.file_obj.tell()
            vars(self).pop("file_obj").close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # probes for protocols must not open the file
            raise AttributeError(name)
        return self.connect() if name == "file_obj" else super().__getattr__(name)

    def _read(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self.file_obj, method)(*args)
        except UnicodeDecodeError as error:
            error.reason += f" in {self.name}. {ENCODING_FIX}, or use open_files('b') for bytes"
            raise

    def read(self, size: int | None = -1) -> Any:
        data = self._read("read", size)
        if size is None or size < 0:
            self.release()
        return data

    def readline(self, *args: Any) -> Any:
        return self._read("readline", *args)

    def readlines(self, *args: Any) -> Any:
        lines = self._read("readlines", *args)
        if not args:
            self.release()
        return lines

    # Callers keep these as bound methods, which must outlive a release.
    def seek(self, *args: Any) -> Any:
        return self.file_obj.seek(*args)

    def tell(self) -> Any:
        return self.file_obj.tell() if "file_obj" in vars(self) else self._offset

    def __next__(self) -> Any:
        if line := self.readline():
            return line
        self.release()
        raise StopIteration

    def __iter__(self) -> Iterator[Any]:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"absolute_path": self.absolute_path, "closed": self.closed}
        return (
            LocalFile,
            (self.name, self.mode, self.stated_encoding, 0 if self.closed else self.tell()),
            state,
        )

    def __repr__(self) -> str:
        return f"StreamWrapper<{self.name},mode={self.mode!r}>"
