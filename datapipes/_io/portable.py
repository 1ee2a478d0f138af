"""Streams that can be sent to another process."""

from __future__ import annotations

import io
from typing import Any

from datapipes._io.reading import can_seek, close
from datapipes._io.streams import StreamWrapper


class Portable(StreamWrapper):
    """A stream that goes to another process as its contents, which then have to fit in memory."""

    def __reduce__(self) -> tuple[Any, ...]:
        file = self.file_obj
        if can_seek(file) and isinstance(file.read(0), bytes):
            at = file.tell()
            file.seek(0)
            twin: Any = io.BytesIO(file.read())
            file.seek(at)
            twin.seek(at)
        else:
            rest = file.read()
            close(file)
            self.file_obj = twin = io.StringIO(rest) if isinstance(rest, str) else io.BytesIO(rest)
        return StreamWrapper, (twin, None, self.name)
