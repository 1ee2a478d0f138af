"""The base of the stages that decode or crop one column of each sample."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from datapipes._core.context import ReadContext
from datapipes._core.item_stage import ItemStage
from datapipes._core.seeded import Seeded
from datapipes._core.skips import OnError
from datapipes._core.traits import Kind, Traits
from datapipes._formats.media_types import Medium
from datapipes._stages.media.columns import changed
from datapipes._stages.media.files import column_of

Draws = np.random.Generator | None  # the sample's own generator, for a stage that draws


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}.")
    return float(value)


class MediaStage(Seeded, ItemStage[Any]):
    """Define `_one(value, rng)`. A column that holds a list gives a list, with other draws for each."""

    _medium: ClassVar[Medium]
    _each = True

    def __init__(self, datapipe: Any, input_col: Any, draws: bool, on_error: OnError) -> None:
        super().__init__(datapipe, on_error=on_error)
        self.input_col = input_col
        self._traits = Traits(Kind.ITEM, takes_rng=draws)

    def _function(self, ctx: ReadContext) -> Callable[..., Any]:
        return self._sample

    def _sample(self, item: Any, rng: Draws = None) -> Any:
        if (column := column_of(item, self.input_col, self._medium)) is None:
            return self._one(item, rng)

        def each(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [self._one(part, rng) for part in value]
            return self._one(value, rng)

        return changed(item, column, each)

    def _one(self, value: Any, rng: Draws) -> Any:
        raise NotImplementedError
