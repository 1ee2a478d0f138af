"""The arithmetic of `batch`, for the stage itself, for the planner and for workers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datapipes._core.meters import Meter


@dataclass(frozen=True, slots=True)
class Batching:
    """How items become batches. Where `parts` ranks split each batch, this rank gets number `part`."""

    size: int
    drop_last: bool
    wrapper: Callable[[list[Any]], Any]
    part: int = 0
    parts: int = 1

    @property
    def smallest(self) -> int:
        """A shorter batch is dropped."""
        return self.size if self.drop_last else self.parts

    def count(self, items: int) -> int:
        """How many batches so many items make."""
        return items // self.size + (items % self.size >= self.smallest)

    def own_part(self, size: int) -> slice:
        """This rank's part of a batch of `size`, cut as `torch.tensor_split` does."""
        each, spare = divmod(size, self.parts)
        start = self.part * each + min(self.part, spare)
        return slice(start, start + each + (self.part < spare))

    def batches(self, items: list[Any], meter: Meter) -> list[Any]:
        """The batches that these items make."""
        if len(items) > self.size:
            starts = range(0, len(items), self.size)
            return [
                batch for start in starts for batch in self.batches(items[start : start + self.size], meter)
            ]
        if len(items) < self.smallest:
            meter.drop(len(items))
            return []
        return [self.wrapper(items if self.parts == 1 else items[self.own_part(len(items))])]
