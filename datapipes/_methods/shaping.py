"""Method forms of the stages that reshape, group, branch and mix items."""

from __future__ import annotations

from typing import Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)


class ShapingMethods(Generic[T_co]):
    """Mixed into `IterDataPipe`."""
