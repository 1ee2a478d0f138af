"""The bases of stages with one input."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from datapipes._core.base import length_of
from datapipes._core.chains import Chained
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.index import Index
from datapipes._core.pipe import IterDataPipe, as_pipe
from datapipes._core.position import Position
from datapipes._core.skips import OnError, check_on_error
from datapipes._core.traits import Kind, Traits

T_co = TypeVar("T_co", covariant=True)


class Stage(Chained, IterDataPipe[T_co]):
    """A stage with one input, `datapipe`."""

    _input_names: ClassVar[tuple[str, ...]] = ("datapipe",)

    def __init__(self, datapipe: Any) -> None:
        self.datapipe = as_pipe(datapipe)
        self._follow(self.datapipe)

    @property
    def source_datapipe(self) -> IterDataPipe[Any]:
        return self.datapipe

    @source_datapipe.setter
    def source_datapipe(self, datapipe: IterDataPipe[Any]) -> None:
        self.datapipe = datapipe


class FallibleStage(Stage[T_co]):
    """A stage that can skip the samples on which it fails."""

    on_error: OnError = "raise"

    def __init__(self, datapipe: Any, *, on_error: OnError = "raise") -> None:
        super().__init__(datapipe)
        self.on_error = check_on_error(on_error)

    def _declare(self) -> Traits:
        return self._traits if self.on_error == "raise" else replace(self._traits, skips=True)


class TransparentStage(Stage[T_co]):
    """A stage that leaves its stream as it is."""

    _traits = Traits(Kind.TRANSPARENT)

    def __len__(self) -> int:
        return length_of(self.datapipe)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        return ctx.open(self.datapipe, at, holes=True)

    def _indexed(self, ctx: ReadContext) -> Index | None:
        return ctx.index(self.datapipe, holes=True)
