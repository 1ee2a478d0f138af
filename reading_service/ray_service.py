"""Workers as actors of a Ray cluster. Ray is imported only when the service is made."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from datapipes._errors.checks import at_least, require
from reading_service._protocol.placement import WorkerService
from reading_service._worker_count import DEFAULT_PREFETCH_BYTES, DEFAULT_TIMEOUT, check_timeout

# A reply through the object store costs milliseconds of processor time, so a request aims at 0.1 s of work.
_REQUEST_SCALE = 25
# The loader names, ends and replaces its actors itself.
_RESERVED = (
    "concurrency_groups",
    "get_if_exists",
    "lifetime",
    "max_concurrency",
    "max_pending_calls",
    "max_restarts",
    "max_task_retries",
    "name",
)


class RayReadingService(WorkerService):
    """Runs the body on Ray actors, for preprocessing that outgrows one machine. A dead one is replaced.

    Args:
        num_workers: how many actors. With 0 the work stays in the training process.
        address: the cluster to join. By default the one that this process has joined, or else the one in
            `RAY_ADDRESS`, or else a new local one.
        actor_options: Ray's options for each actor, such as `num_cpus`, `resources` or `runtime_env`.
        timeout: seconds that a worker, or your code in this process, may give nothing; None for no limit.
        max_restarts: how often a worker is replaced at one position before the loader raises.
        start_timeout: seconds that Ray may take to place an actor and load the pipeline; None for no limit.
        prefetch_bytes: how far each worker may run ahead. It may by one batch, or two if the loop waits.
        prefetch_next_epoch: from the second pass on, idle workers start the next epoch, which then misses
            what you change in between. It implies `persistent_workers`. By default they do so only for
            indexed sources that none of your code follows.
        persistent_workers: keep the workers from epoch to epoch, with what they hold then.

    Nothing connects or starts before the first batch is asked for:

    >>> RayReadingService(8, actor_options={"num_cpus": 1}).num_workers
    8
    """

    def __init__(
        self,
        num_workers: int,
        *,
        address: str | None = None,
        actor_options: Mapping[str, Any] | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        max_restarts: int = 3,
        start_timeout: float | None = 300.0,
        prefetch_bytes: int = DEFAULT_PREFETCH_BYTES,
        prefetch_next_epoch: bool | None = None,
        persistent_workers: bool = False,
    ) -> None:
        count = at_least(0, "num_workers", num_workers)
        super().__init__(count, timeout, prefetch_bytes, prefetch_next_epoch, persistent_workers)
        if not isinstance(address, str | None):
            raise TypeError(f'address must be a string such as "auto" or "host:6379", got {address!r}.')
        self.address, self.start_timeout = address, check_timeout(start_timeout, "start_timeout")
        self.max_restarts = at_least(0, "max_restarts", max_restarts)
        if not isinstance(actor_options, Mapping | None):
            raise TypeError(f'actor_options must be a dict such as {{"num_cpus": 1}}, got {actor_options!r}.')
        self.actor_options = dict(actor_options or {})
        for name in _RESERVED:
            if name in self.actor_options:
                raise ValueError(
                    f"actor_options cannot set {name!r}: the loader runs, replaces and ends its actors "
                    "itself. Leave it out."
                )
        require("ray", "ray")
        from reading_service._transport.actors import actor_class

        actor_class(self.actor_options)

    def initialize(self, datapipe: Any) -> Any:
        from reading_service._transport.actors import ActorBackend

        backend = functools.partial(
            ActorBackend, self.address, self.actor_options, self.start_timeout, self.max_restarts
        )
        return self._placed(datapipe, backend, max_restarts=self.max_restarts, request_scale=_REQUEST_SCALE)
