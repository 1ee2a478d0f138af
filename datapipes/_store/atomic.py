"""Files that appear whole or not at all."""

from __future__ import annotations

import glob
import itertools
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from datapipes._errors.masking import mask

# The folder, beside data, of what this library knows about it: indexes, and the disk cache's records.
FOLDER = ".datapipes"
# Earlier versions kept the file's extension at the end.
_PARTIAL = re.compile(r"\.[0-9a-f]{16}\.part(\.[^.]*)?")


def partial_name(tag: str | None = None) -> str:
    """Not from `random`, which a loader seeds alike in several processes."""
    return f".{tag or secrets.token_hex(8)}.part"


def is_partial(name: str) -> bool:
    """Whether a file with this name is still being written, or was left by a writer that was killed."""
    return _PARTIAL.fullmatch(name) is not None


def local_path(path: Any) -> str:
    if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
        raise ValueError(f"Expected a local path, got {mask(repr(path)):.200}. Make one with filepath_fn=.")
    return str(os.fspath(path))


def numbered_pattern(given: str | os.PathLike[str], example: str) -> str:
    """A local path with a place for one number."""
    pattern = os.fspath(given)
    if "://" in pattern:
        raise ValueError(f"pattern must be a local path, got {mask(pattern)!r}. Upload with save_by_fsspec.")
    try:
        pattern % 0
    except (TypeError, ValueError):
        raise ValueError(f"pattern needs one number, as in {example!r}, got {pattern!r}.") from None
    return pattern


def remove_numbered(pattern: str, companion: Callable[[str], str] | None = None) -> None:
    """Remove `pattern % 0`, `pattern % 1`, ... and their stored indexes, before another run's take the names.

    The last goes first, so that a later run finds whatever a killed one has left.
    """
    old = list(itertools.takewhile(os.path.exists, (pattern % number for number in itertools.count())))
    for path in reversed(old):
        folder, name = os.path.split(path)
        indexes = glob.glob(glob.escape(os.path.join(folder, FOLDER, name)) + ".*.index")
        for each in (*indexes, *([companion(path)] if companion else []), path):
            with suppress(FileNotFoundError):
                os.unlink(each)


@contextmanager
def atomic(path: str, tag: str | None = None, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Write beside `path`, then rename. A writer that holds a lock passes a `tag`, to reuse what a killed
    one left. The file gets no permission that `mode` lacks."""
    folder = os.path.dirname(path)
    os.makedirs(folder or ".", exist_ok=True)
    partial = os.path.join(folder, partial_name(tag))
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            with suppress(OSError):  # a private file stays private
                os.chmod(partial, os.stat(path).st_mode & (mode | 0o111))
            yield file
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise
