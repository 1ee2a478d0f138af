"""Dividing a dataset into fixed parts, such as training and validation."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from fractions import Fraction
from typing import Any, TypeVar

from datapipes._core.base import kind_of, label, length_of, level_of, traits_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.graph import walk
from datapipes._core.index import BLOCK, Index
from datapipes._core.pipe import as_pipe
from datapipes._core.position import Position
from datapipes._core.seeded import Shuffling
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.checks import at_least
from datapipes._random.seeds import derive
from datapipes._sources.selection.parts import check_weights
from datapipes._sources.wrappers import IterableWrapper
from datapipes._stages.order.split_order import SeenItems
from datapipes._stages.order.split_rows import SplitRows
from datapipes._stages.order.stability import varies
from datapipes._torch_shim import IterPipe

T_co = TypeVar("T_co", covariant=True)


def _sizes(weights: list[Any], total: int) -> list[int]:
    """Whole numbers in proportion to `weights` that add up to `total`."""
    exact = [Fraction(float(weight)) for weight in weights]
    shares = [weight * total / sum(exact) for weight in exact]
    sizes = [math.floor(share) for share in shares]
    for place in sorted(range(len(sizes)), key=lambda i: sizes[i] - shares[i])[: total - sum(sizes)]:
        sizes[place] += 1
    return sizes


class Split(Stage[T_co]):
    """One of the pipes that `random_split` returns."""

    _stage_name = "random_split"
    _traits = Traits(Kind.GROUP, scans_index=True)

    def __init__(
        self, datapipe: Any, name: Hashable, ranks: range, total_length: int, seed: int, seen: SeenItems
    ) -> None:
        super().__init__(datapipe)
        self._known = seen  # shared by all the parts
        self.target, self.total_length, self._ranks = name, total_length, ranks
        self.override_seed(seed)

    def override_seed(self, seed: int) -> Split[T_co]:
        """Use another seed from now on. Give every split the same one, or they will overlap."""
        self.seed = at_least(-(2**63), "seed", seed)
        self._known_rows = SplitRows(self.total_length, derive(self.seed), self._ranks)
        return self

    def _rows(self) -> SplitRows:
        if self._known_rows.definition != (self.total_length, derive(self.seed), self._ranks):
            self.override_seed(self.seed)  # an attribute was assigned to
        return self._known_rows

    def _detail(self) -> str:
        return repr(self.target)

    def _settings(self) -> list[Any]:
        return [self.seed, self.total_length, self._ranks.start, self._ranks.stop]

    def __len__(self) -> int:
        return len(self._ranks)

    def _prepare(self, consumers: list[IterPipe]) -> None:
        self._check_order(planned=True)

    def _check_order(self, planned: bool) -> None:
        """Rows are assigned by position, so every reader must find each row at the same one."""
        for stage in walk(self.datapipe):
            if level_of(stage) and (planned or traits_of(stage).applied_shard[1] > 1):
                raise self._overlap(stage, "gives each worker and rank other rows", "Shard")
            if isinstance(stage, IterableWrapper) and isinstance(stage.iterable, set | frozenset):
                raise self._overlap(stage, "has another order in each process. Sort it first", "")
            # A random_map leaves rows in place, unless a later stage goes by its result.
            if varies(stage) and (kind_of(stage) is not Kind.ITEM or isinstance(stage, Shuffling)):
                raise self._overlap(stage, "gives another order in each epoch", "Shuffle or mix")
            if traits_of(stage).filters or kind_of(stage) in (Kind.EXPAND, Kind.OPAQUE):
                for earlier in walk(stage)[:-1]:
                    if varies(earlier):
                        raise self._overlap(earlier, f"may change what {label(stage)} gives", "Draw")

    def _overlap(self, stage: IterPipe, reason: str, verb: str) -> ValueError:
        fix = f" {verb} after random_split(), on each split." if verb else ""
        return ValueError(
            f"random_split() could put a row in two splits: {label(stage)} is before it and {reason}.{fix}"
        )

    def _indexed(self, ctx: ReadContext) -> Index | None:
        if ctx.plain:
            self._check_order(planned=False)
        source = ctx.index(self.datapipe, holes=True)
        if source is None or source.length != self.total_length:
            return None
        return source.through(len(self), self._rows())

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        if (index := self._indexed(ctx)) is not None:
            return ctx.scan(self, index, at)
        taken, inner = at or (0, None)
        # A row that on_error skips keeps its number, or one failure would move all later rows between splits.
        source = self._known.watching(ctx, self.datapipe).open(self.datapipe, inner, holes=True)
        total, rows = self.total_length, self._rows()

        def items() -> Iterator[Any]:
            nonlocal taken
            mine: list[bool] = []
            for item in source.items:
                if taken >= total:
                    raise ValueError(
                        f"random_split() got more than total_length={total} rows. Pass the true number"
                        + (
                            ", with those that on_error skips or a filter next to it drops."
                            if source.holes
                            else "."
                        )
                    )
                if not mine or not taken % BLOCK:
                    mine = rows.contains(taken - taken % BLOCK, BLOCK).tolist()
                taken += 1
                if mine[(taken - 1) % BLOCK]:
                    yield item
            if taken < total:
                raise ValueError(
                    f"random_split() got {taken} rows, not total_length={total}, so the parts are smaller "
                    "than their len(). Pass the true number."
                )

        return Cursor(items(), lambda: (taken, source.position()), source.origin, source.holes)


class RandomSplitter:
    """Divide a pipe at random into parts of fixed size: a list in the order of `weights`, or only `target`.

    The parts follow from `seed` and each row's position alone, so they are the same in every epoch and
    loader. Rows keep their order. A shuffle or a sharding point before the split is refused, and so is
    an iterable that turns out to give another order on a later pass.

    >>> train, valid = RandomSplitter(range(10), {"train": 0.8, "valid": 0.2}, seed=0)
    >>> len(train), sorted([*train, *valid]) == list(range(10))
    (8, True)
    """

    def __new__(
        cls,
        source_datapipe: Any,
        weights: Mapping[Any, float],
        seed: int,
        total_length: int | None = None,
        target: Any = None,
    ) -> Any:
        source = as_pipe(source_datapipe)
        values = check_weights(weights)
        if target is not None and target not in weights:
            raise KeyError(f"target must be one of {list(weights)}, got {target!r}.")
        if total_length is None:
            try:
                total_length = length_of(source)
            except TypeError as error:
                raise TypeError("random_split() needs the number of rows. Pass total_length=.") from error
        total, start = at_least(0, "total_length", total_length), 0
        splits: dict[Any, Split[Any]] = {}
        seen = SeenItems()
        for name, size in zip(weights, _sizes(values, total)):
            splits[name] = Split(source, name, range(start, start + size), total, seed, seen)
            start += size
        return list(splits.values()) if target is None else splits[target]
