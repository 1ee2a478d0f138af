"""DataLoader2, with persistent workers like torch's. Threads also try working ahead, and no workers."""

from __future__ import annotations

from functools import partial
from typing import Any

from benchmarks.loaders import Resumable, read_and_save, restore
from benchmarks.rows import SHUFFLE_BUFFER, Row
from benchmarks.samples import parse_line
from dataloader2 import DataLoader2
from datapipes import no_global_draws
from datapipes.iter import IterableWrapper
from reading_service import InProcessReadingService, MultiProcessingReadingService, ThreadedReadingService

VERSION = "DataLoader2"

_SERVICES = {
    "processes": lambda row: MultiProcessingReadingService(row.workers, persistent_workers=row.persistent),
    "threads": lambda row: ThreadedReadingService(row.workers, persistent_workers=True),
    "threads, next epoch": lambda row: ThreadedReadingService(row.workers, prefetch_next_epoch=True),
    "in process": lambda row: InProcessReadingService(),
}


def setups(row: Row, mode: str) -> dict[str, Any]:
    if not row.workers:
        if mode != "processes":
            return {}
        mode = "in process"
    if row.task == "resume":
        return {
            mode: Resumable(
                "ours",
                lambda data, steps: _save(_build(row, "in process", data), steps),
                lambda data, state: restore(_build(row, mode, data), state),
            )
        }
    names = [name for name in _SERVICES if name.startswith(mode)]
    if mode == "threads" and row.cheap and row.task == "speed":
        names.append("in process")  # as Grain tries no threads
    return {name: partial(_build, row, name) for name in names}


def _save(loader: DataLoader2[Any], steps: int) -> tuple[Any, Any]:
    loader.seek(steps - 1)
    return read_and_save(loader, 1)


def _build(row: Row, mode: str, data: Any) -> DataLoader2[Any]:
    pipe = IterableWrapper(no_global_draws(data) if row.declared else data, row.deepcopy)
    pipe = pipe.shuffle().sharding_filter()
    if row.data == "text":
        lines = pipe.open_files(encoding="utf-8").readlines(return_path=False).map(parse_line)
        pipe = lines.shuffle(buffer_size=SHUFFLE_BUFFER).batch(row.batch)
    elif row.data == "tar":
        samples = pipe.open_files("b").load_from_tar().webdataset().shuffle(buffer_size=SHUFFLE_BUFFER)
        pipe = samples.decode().batch(row.batch).collate()
    elif row.batch:
        pipe = pipe.batch(row.batch).collate()
    return DataLoader2(pipe, reading_service=_SERVICES[mode](row), seed=0)


def remove_metering() -> None:
    """Patch the engine, in this process and its forks, to neither time nor count its stages."""
    from datapipes._core.meters import Meter, Tally

    for owner, name, replacement in [
        (Meter, "timed", lambda meter, function, size: function),
        (Meter, "timed_items", lambda meter, items, **how: items),
        (Meter, "charge", lambda meter, seconds, outputs: None),
        (Tally, "drain", lambda tally: {}),
    ]:
        getattr(owner, name)  # fails if the engine has renamed it
        setattr(owner, name, replacement)
