"""What the built-in services add to a pipeline: a mark that says where it runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from datapipes._core.stage import TransparentStage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._torch_shim import IterPipe
from reading_service._protocol.backend import WorkerBackend
from reading_service._protocol.messages import Setup
from reading_service._worker_count import check_timeout
from reading_service.interface import ReadingServiceInterface


@dataclass(frozen=True)
class Workers:
    """The settings of a service that has workers."""

    count: int
    make_backend: Callable[[Setup, int], WorkerBackend]
    threads: bool = False
    timeout: float | None = None
    max_restarts: int = 0
    prefetch_count: int | None = None
    prefetch_bytes: int = 1 << 27
    request_scale: int = 1  # larger requests, where a message costs more than on a local pipe
    persistent: bool = False  # the workers live on, and keep their copies of users' objects
    next_epoch: bool | None = False  # they start the next epoch early. None: if nothing can have changed
    init_fn: Callable[..., Any] | None = None
    reset_fn: Callable[..., Any] | None = None


@dataclass(frozen=True)
class RankInfo:
    """This process's place among the ranks. The default is a single process."""

    index: int = 0
    count: int = 1
    peer: int = 0  # among the ranks that read the same shard
    peers: int = 1
    split: bool = False
    shard: bool = True
    uneven: str = "drop"
    uneven_given: bool = False  # if not, only a pass that is known to be for training may drop samples
    timeout: float = 1800
    members: tuple[int, ...] = ()  # the global ranks with this peer index, by shard
    everyone: tuple[int, ...] = ()  # the global ranks of all peers too

    @property
    def rank(self) -> int:
        """The shard that this process reads."""
        return self.index if self.shard else 0

    @property
    def ranks(self) -> int:
        return self.count if self.shard else 1


class _Local:
    """Holds a value that stays in this process: a pickled copy holds None."""

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _Local, ()


class WorkerPlacement(TransparentStage[Any]):
    """Marks that the stages before it run on workers."""

    _stage_name = "reading_service"
    _traits = Traits(Kind.TRANSPARENT, ends_body=True)

    def __init__(self, datapipe: IterPipe, workers: Workers) -> None:
        super().__init__(datapipe)
        self._workers = _Local(workers)

    @property
    def workers(self) -> Workers:
        return self._workers.value


class RankPlacement(TransparentStage[Any]):
    """Marks that the stages before it are divided among ranks."""

    _stage_name = "reading_service"
    _traits = Traits(Kind.TRANSPARENT, evens_ranks=True)

    def __init__(self, datapipe: IterPipe, find_rank: Callable[[], RankInfo]) -> None:
        super().__init__(datapipe)
        self._find_rank = _Local(find_rank)

    def rank_info(self) -> RankInfo:
        return self._find_rank.value()


class WorkerService(ReadingServiceInterface):
    """The arguments that the services with workers share."""

    def __init__(
        self, count: int, timeout: float | None, nbytes: int, next_epoch: bool | None, persistent: bool
    ) -> None:
        self.num_workers, self.timeout = count, check_timeout(timeout)
        self.prefetch_bytes = at_least(1, "prefetch_bytes", nbytes)
        self.prefetch_next_epoch, self.persistent_workers = next_epoch, persistent

    def _placed(self, datapipe: Any, make_backend: Callable[[Setup, int], WorkerBackend], **more: Any) -> Any:
        more |= {"persistent": self.persistent_workers, "next_epoch": self.prefetch_next_epoch}
        workers = Workers(
            self.num_workers, make_backend, timeout=self.timeout, prefetch_bytes=self.prefetch_bytes, **more
        )
        return WorkerPlacement(datapipe, workers) if self.num_workers else datapipe
