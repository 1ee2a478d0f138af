"""The wrapper in which open files travel through a pipeline."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from datapipes._errors.masking import mask

# Deeper than any real sample; it also ends the search in a container that holds itself.
_DEEPEST = 10
# A copy or a pickle must be of the wrapper. Other special names, such as NumPy's `__array__`, are the file's.
_NOT_FORWARDED = frozenset({"file_obj", "__copy__", "__deepcopy__", "__getstate__", "__setstate__"})


class StreamWrapper:
    """A file that is closed when nothing refers to it any more. Other attributes are the file's own.

    A stream made with `parent_stream` keeps that one open. An in-memory stream can be pickled.

    >>> import io
    >>> file = io.BytesIO(b"abc")
    >>> StreamWrapper(file).read(), file.closed
    (b'abc', True)
    """

    # Defaults, so that a wrapper whose constructor failed can still be collected.
    closed = False
    parent_stream: StreamWrapper | None = None
    child_counter = 0
    close_on_last_child = False

    def __init__(
        self, file_obj: Any, parent_stream: StreamWrapper | None = None, name: str | None = None
    ) -> None:
        if parent_stream is not None:
            if not isinstance(parent_stream, StreamWrapper):
                raise TypeError(f"parent_stream must be a StreamWrapper, got {parent_stream!r:.100}.")
            parent_stream.child_counter += 1
        self.file_obj = file_obj
        self.parent_stream = parent_stream
        self.name = name

    @classmethod
    def close_streams(cls, v: Any, depth: int = 0) -> None:
        """Close every wrapper in `v`, through any nesting of lists, tuples and dicts."""
        if isinstance(v, StreamWrapper):
            v.close()
        elif depth < _DEEPEST and isinstance(v, dict | list | tuple):
            for part in v.values() if isinstance(v, dict) else v:
                cls.close_streams(part, depth + 1)

    def close(self, *args: Any, **kwargs: Any) -> None:
        """Close the file, and a parent that was waiting for its last child. A second call does nothing."""
        if self.closed:
            return
        self.closed = True
        try:
            if close := getattr(vars(self).get("file_obj"), "close", None):
                close(*args, **kwargs)
        finally:
            if (parent := self.parent_stream) is not None:
                parent.child_counter -= 1
                if parent.close_on_last_child:
                    parent.autoclose()

    def autoclose(self) -> None:
        """Close as soon as no child stream is open, which may be now."""
        self.close_on_last_child = True
        if not self.child_counter:
            self.close()

    # Real methods hold the wrapper while they run; a forwarded one would let it close the file first.
    def read(self, *args: Any, **kwargs: Any) -> Any:
        return self.file_obj.read(*args, **kwargs)

    def readline(self, *args: Any) -> Any:
        return self.file_obj.readline(*args)

    def readlines(self, *args: Any) -> Any:
        return self.file_obj.readlines(*args)

    def __iter__(self) -> Iterator[Any]:
        # Not `yield from`, which would close the file when a loop over it is left early.
        for line in self.file_obj:  # noqa: UP028
            yield line

    def __next__(self) -> Any:
        return next(self.file_obj)

    def __getattr__(self, name: str) -> Any:
        if name in _NOT_FORWARDED:
            raise AttributeError(name)
        return getattr(self.file_obj, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(vars(self).get("file_obj"))})

    def __enter__(self) -> StreamWrapper:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # cloudpickle would turn an open text file into a copy of all its contents.
        if isinstance(self.file_obj, io.TextIOWrapper | io.BufferedReader | io.FileIO):
            raise TypeError(f"{self!r} is an open file and cannot be pickled. Read it in an earlier stage.")
        return type(self), (self.file_obj, None, self.name)

    def __repr__(self) -> str:
        name = "" if self.name is None else f"{self.name},"
        return f"StreamWrapper<{name}{mask(repr(self.file_obj))}>"


def validate_pathname_binary_tuple(data: Any) -> None:
    """Raise `TypeError` unless `data` is `(name, stream)`. Stages written for torchdata call it."""
    is_pair = isinstance(data, tuple) and len(data) == 2
    if not (is_pair and isinstance(data[0], str) and isinstance(data[1], io.IOBase | StreamWrapper)):
        raise TypeError(f"Expected a (name, stream) tuple, as open_files() gives, got {data!r:.100}.")


def janitor(obj: Any) -> None:
    """Close every `StreamWrapper` in `obj`, through any nesting of lists, tuples and dicts.

    >>> import io
    >>> sample = {"image": StreamWrapper(io.BytesIO())}
    >>> janitor(sample)
    >>> sample["image"].closed
    True
    """
    StreamWrapper.close_streams(obj)
