"""What the built-in services add to a pipeline: a mark that says where it runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from datapipes.iter.counting import PassStage

if TYPE_CHECKING:
    from reading_service._engine.pool import Crew
    from reading_service._engine.protocol import Setup


@dataclass(frozen=True)
class Workers:
    """The settings of a service that has workers."""

    count: int
    make_crew: Callable[[Setup, int], Crew]
    threads: bool = False
    timeout: float | None = None
    max_restarts: int = 0
    prefetch_count: int | None = None
    prefetch_bytes: int = 1 << 27
    order_scale: int = 1  # larger orders, where a message costs more than on a local pipe
    next_epoch: bool = False
    init_fn: Callable[..., Any] | None = None
    reset_fn: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Share:
    """This process's place among the ranks. The default is a single process."""

    index: int = 0
    count: int = 1
    peer: int = 0  # among the ranks that read the same shard
    peers: int = 1
    split: bool = False
    shard: bool = True
    uneven: str = "drop"
    timeout: float = 1800
    members: tuple[int, ...] = ()  # the global ranks with this peer index, by shard
    everyone: tuple[int, ...] = ()  # the global ranks of all peers too

    @property
    def rank(self) -> int:
        """The share of the data that this process reads."""
        return self.index if self.shard else 0

    @property
    def ranks(self) -> int:
        return self.count if self.shard else 1


class Placement(PassStage[Any]):
    """Passes items through. A plan reads its `setting`: `Workers`, or a function that returns a `Share`."""

    _stage_name = "reading_service"

    def __init__(self, datapipe: Any, setting: Workers | Callable[[], Share]) -> None:
        super().__init__(datapipe)
        self.setting: Any = setting
        self.has_workers = isinstance(setting, Workers)
