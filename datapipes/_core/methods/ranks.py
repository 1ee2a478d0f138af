"""Method forms of the stages that work with other ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

from datapipes._core.methods.late import stages

if TYPE_CHECKING:
    from datapipes.iter import IterDataPipe

T_co = TypeVar("T_co", covariant=True)


class RankMethods(Generic[T_co]):
    """Mixed into `IterDataPipe`."""

    def fullsync(self, timeout: float = 1800) -> IterDataPipe[T_co]:
        """Stop on all ranks when the first of them runs out. See `FullSync`."""
        return stages.FullSync(self, timeout)
