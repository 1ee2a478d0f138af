"""Workers as threads of the training process."""

from __future__ import annotations

from typing import Any

from reading_service._protocol.placement import WorkerService
from reading_service._transport.threads import ThreadBackend
from reading_service._worker_count import DEFAULT_PREFETCH_BYTES, DEFAULT_TIMEOUT, WorkerCount, worker_count


class ThreadedReadingService(WorkerService):
    """Runs the body on threads: for work that waits, or that releases the GIL.

    Threads share your dataset and the global generators, so only the draws of `random_map` repeat.

    Args:
        num_workers: how many threads, or "auto".
        timeout: seconds that a worker, or your code in this process, may give nothing; None for no limit.
        prefetch_bytes: how far each worker may run ahead. It may by one batch, or two if the loop waits.
        prefetch_next_epoch: from the second pass on, idle workers start the next epoch, which then misses
            what you change in between. It implies `persistent_workers`. By default they do so only for
            indexed sources that none of your code follows.
        persistent_workers: keep the workers from epoch to epoch, with what they hold then.
    """

    def __init__(
        self,
        num_workers: WorkerCount,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        prefetch_bytes: int = DEFAULT_PREFETCH_BYTES,
        prefetch_next_epoch: bool | None = None,
        persistent_workers: bool = False,
    ) -> None:
        count = worker_count(num_workers)
        super().__init__(count, timeout, prefetch_bytes, prefetch_next_epoch, persistent_workers)

    def initialize(self, datapipe: Any) -> Any:
        return self._placed(datapipe, ThreadBackend, threads=True)
