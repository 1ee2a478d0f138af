"""Method forms of the map-style stages."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import datapipes

if TYPE_CHECKING:
    from datapipes.iter import IterDataPipe

T_co = TypeVar("T_co", covariant=True)


class MapMethods(Generic[T_co]):
    """Mixed into `MapDataPipe`."""

    def to_iter_datapipe(self, indices: Iterable[Any] | None = None) -> IterDataPipe[T_co]:
        """Yield the items at `indices`, by default all. See `MapToIterConverter`."""
        return datapipes.iter.MapToIterConverter(self, indices)
