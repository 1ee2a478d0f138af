"""The default service: all work happens in the training process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from datapipes._errors.checks import at_least
from datapipes.iter import Prefetcher
from reading_service._hooks import call_hook_here
from reading_service.interface import PipeFunction, ReadingServiceInterface, chained
from reading_service.seed_generator import SeedGenerator


class InProcessReadingService(ReadingServiceInterface):
    """Runs the pipeline in the training process, as each batch is asked for.

    Args:
        prefetch_cnt: read so many outputs ahead on a thread, as a final `prefetch` does.
        init_fn: `init_fn(datapipe, worker_info)` returns the pipe to read; called once.
        reset_fn: `reset_fn(datapipe, worker_info, seed_generator)` returns the pipe for one pass.
    """

    def __init__(
        self,
        prefetch_cnt: int = 0,
        init_fn: Callable[..., Any] | None = None,
        reset_fn: Callable[..., Any] | None = None,
    ) -> None:
        self.prefetch_cnt = at_least(0, "prefetch_cnt", prefetch_cnt)
        self.init_fn, self.reset_fn = init_fn, reset_fn

    def initialize(self, datapipe: Any) -> Any:
        datapipe = call_hook_here(self.init_fn, datapipe)
        return Prefetcher(datapipe, self.prefetch_cnt) if self.prefetch_cnt else datapipe

    def initialize_iteration(
        self, seed_generator: SeedGenerator, iter_reset_fn: PipeFunction | None = None
    ) -> PipeFunction | None:
        if self.reset_fn is None:
            return iter_reset_fn
        return chained(iter_reset_fn, lambda pipe: call_hook_here(self.reset_fn, pipe, seed_generator))
