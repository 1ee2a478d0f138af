"""Streams that can be sent to another process."""

from __future__ import annotations

import io
from typing import Any

from datapipes._store.reading import can_seek, close
from datapipes._store.streams import StreamWrapper
from datapipes._store.whole import read_whole

# Above the usual size of a shard, since a listing that only one process can read sends whole shards.
MAX_SENT_BYTES = 4 * 2**30


class Portable(StreamWrapper):
    """A stream that goes to another process as its contents, which then have to fit in memory."""

    def _contents(self) -> Any:
        if (contents := read_whole(self.file_obj, MAX_SENT_BYTES)) is None:
            raise ValueError(
                f"{self.name} has more than the {MAX_SENT_BYTES:,} bytes that a stream may take to another "
                "process. Open and read it in the same process, with both stages after sharding_filter()."
            )
        return contents

    def __reduce__(self) -> tuple[Any, ...]:
        file = self.file_obj
        if can_seek(file) and isinstance(file.read(0), bytes):
            at = file.tell()
            file.seek(0)
            twin: Any = io.BytesIO(self._contents())
            file.seek(at)
            twin.seek(at)
        else:
            rest = self._contents()
            close(file)
            self.file_obj = twin = io.StringIO(rest) if isinstance(rest, str) else io.BytesIO(rest)
        return StreamWrapper, (twin, None, self.name)
