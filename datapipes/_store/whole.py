"""Taking in a whole stream of unknown size, in memory or in a temporary file, up to a limit.

A few megabytes of compressed data can hold gigabytes. So memory is spent on a large stream only once it is
known to end within the limit.
"""

from __future__ import annotations

import errno
import io
import marshal
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import IO, Any

from datapipes._store.reading import CHUNK, can_seek, chunks, read_up_to, unwrapped

# So much is kept in memory before the size is known.
ON_TRUST = 64 * 2**20
# Of a temporary copy. The archives of the usual public datasets are smaller.
MAX_COPY_BYTES = 256 * 2**30


def joined(pieces: Iterable[Any], empty: Any, limit: int) -> Any:
    """The pieces of text or bytes as one, or None as soon as they are longer than `limit`."""
    kept, size, waiting = [], 0, 0
    with ExitStack() as stack:
        for piece in pieces:
            if (size := size + len(piece)) > limit:
                return None
            if size <= ON_TRUST:
                kept.append(piece)
                continue
            if not waiting:
                file = stack.enter_context(tempfile.TemporaryFile())
            marshal.dump(piece, file)
            waiting += 1
        if waiting:
            file.seek(0)
            kept += [marshal.load(file) for _ in range(waiting)]
    return empty.join(kept)


def read_whole(stream: Any, limit: int) -> Any:
    """The rest of a stream, or None if that is longer than `limit`."""
    file = unwrapped(stream)
    start = file.read() if type(file) is io.BytesIO else read_up_to(stream, min(limit + 1, ON_TRUST))
    if len(start) > limit:
        return None
    if len(start) < ON_TRUST or type(file) is io.BytesIO:
        return start
    if isinstance(file, io.BufferedReader) and can_seek(file):
        first = file.tell() - len(start)
        del start
        file.seek(first + limit)
        if file.read(1):
            return None
        file.seek(first)
        return file.read()
    return joined(chain([start], iter(partial(stream.read, CHUNK), start[:0])), start[:0], limit)


@contextmanager
def temporary_space(name: Any) -> Iterator[None]:
    """Around writes to a temporary file: a full disk's error says which disk, and for what."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            error.errno,
            f"{tempfile.gettempdir()} has no room for a copy of {name}. Set TMPDIR to a larger disk.",
        ) from error


def temporary_copy(name: Any, data: Any) -> IO[bytes]:
    """A nameless file with the rest of a stream, which is then closed, or with an iterator's pieces."""
    with ExitStack() as unless_done, temporary_space(name):
        copy = unless_done.enter_context(tempfile.TemporaryFile())
        for piece in chunks(data):
            copy.write(piece)
            if copy.tell() > MAX_COPY_BYTES:
                raise ValueError(
                    f"{name} cannot seek, and has more than the {MAX_COPY_BYTES:,} bytes that a temporary "
                    "copy may have. Save it with save_to_disk(), and open that file."
                )
        copy.seek(0)
        unless_done.pop_all()
    return copy


def seekable(name: Any, stream: Any) -> Any:
    """`stream` if it can seek, or else a temporary copy."""
    return stream if can_seek(stream) else temporary_copy(name, stream)
