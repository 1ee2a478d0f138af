"""Workers as local processes that deliver through shared memory."""

from __future__ import annotations

import functools
import multiprocessing
from collections.abc import Callable
from multiprocessing.context import BaseContext
from typing import Any

from datapipes._errors.checks import at_least
from reading_service._hooks import check_init_fn
from reading_service._protocol.placement import WorkerService
from reading_service._transport.processes import ProcessBackend
from reading_service._worker_count import DEFAULT_PREFETCH_BYTES, DEFAULT_TIMEOUT, WorkerCount, worker_count
from reading_service.in_process import InProcessReadingService
from reading_service.interface import PipeFunction
from reading_service.seed_generator import SeedGenerator


class MultiProcessingReadingService(WorkerService):
    """Runs the body in worker processes, which start afresh in each epoch. A dead one is replaced.

    Args:
        num_workers: how many processes, or "auto". With 0 the work stays in the training process.
        multiprocessing_context: "fork", "forkserver", "spawn" or a context; by default the platform's.
        worker_prefetch_cnt: the most batches that a worker may run ahead. By default that follows from
            their cost and size.
        main_prefetch_cnt: accepted for old programs. Finished batches already wait in shared memory.
        worker_init_fn: `worker_init_fn(datapipe, worker_info)` returns the worker's pipe, when it starts.
        worker_reset_fn: the same with a third argument, a `SeedGenerator`; called for each epoch.
        timeout: seconds that a worker, or your code in this process, may give nothing; None for no limit.
        max_restarts: how often a worker is replaced at one position before the loader raises.
        prefetch_bytes: how far each worker may run ahead. It may by one batch, or two if the loop waits.
        prefetch_next_epoch: from the second pass on, idle workers start the next epoch, which then misses
            what you change in between. It implies `persistent_workers`. By default they do so only for
            indexed sources that none of your code follows.
        persistent_workers: keep the workers from epoch to epoch, with what they hold then.
    """

    def __init__(
        self,
        num_workers: WorkerCount = 0,
        multiprocessing_context: str | BaseContext | None = None,
        worker_prefetch_cnt: int | None = None,
        main_prefetch_cnt: int = 10,
        worker_init_fn: Callable[..., Any] | None = None,
        worker_reset_fn: Callable[..., Any] | None = None,
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        max_restarts: int = 3,
        prefetch_bytes: int = DEFAULT_PREFETCH_BYTES,
        prefetch_next_epoch: bool | None = None,
        persistent_workers: bool = False,
    ) -> None:
        count, context = worker_count(num_workers), multiprocessing_context
        super().__init__(count, timeout, prefetch_bytes, prefetch_next_epoch, persistent_workers)
        methods = multiprocessing.get_all_start_methods()
        if not isinstance(context, BaseContext | None) and context not in methods:
            raise ValueError(f"multiprocessing_context must be one of {methods}, got {context!r}.")
        self.multiprocessing_context, self.worker_prefetch_cnt = context, worker_prefetch_cnt
        if worker_prefetch_cnt is not None:
            self.worker_prefetch_cnt = at_least(0, "worker_prefetch_cnt", worker_prefetch_cnt)
        self.main_prefetch_cnt = at_least(0, "main_prefetch_cnt", main_prefetch_cnt)
        self.worker_init_fn, self.worker_reset_fn = check_init_fn(worker_init_fn), worker_reset_fn
        self.max_restarts = at_least(0, "max_restarts", max_restarts)

    def _without_workers(self) -> InProcessReadingService:
        return InProcessReadingService(0, self.worker_init_fn, self.worker_reset_fn)

    def initialize(self, datapipe: Any) -> Any:
        if not self.num_workers:
            return self._without_workers().initialize(datapipe)
        return self._placed(
            datapipe,
            functools.partial(ProcessBackend, self.multiprocessing_context, self.timeout),
            max_restarts=self.max_restarts,
            prefetch_count=None if self.worker_prefetch_cnt is None else max(1, self.worker_prefetch_cnt),
            init_fn=self.worker_init_fn,
            reset_fn=self.worker_reset_fn,
        )

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: PipeFunction | None = None
    ) -> PipeFunction | None:
        if self.num_workers:
            return iter_reset_fn
        return self._without_workers().initialize_iteration(seed_generator, iter_reset_fn)
