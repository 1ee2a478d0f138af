"""Takes samples from users' code so that they keep their values, and changing one changes nothing else.

The loader loads a whole batch before its first `map` sees any of it, and threads work ahead. Without a guard
that would show wherever code lends or reuses a buffer; `datapipes._samples.lending` has the terms.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import torch

from datapipes._core.base import label, plan_of
from datapipes._core.cursor import END
from datapipes._errors.errors import warn
from datapipes._samples.buffers import buffers_in
from datapipes._samples.columns import as_columns
from datapipes._samples.copying import copy_buffers
from datapipes._samples.lending import WHOLE, Lending, Verdict
from datapipes._torch_shim import AnyPipe

# A larger array that is only lent is likelier to be cropped than changed, and is not copied.
_LARGEST_LENT = 1 << 24
_LARGEST_REUSED = 1 << 28
# Small samples that may wait to be copied or sent as one. So many were watched, and none was written over.
HELD_TOGETHER = 64
_FEWEST_STACKED = 8

Copier = Callable[[Any], Any]


class Guard:
    """For the outputs of `code`, which is a function or a dataset.

    `exposed` says that something may change the outputs in place. `shared_by` names the stage, if several
    threads may call `code` at once.
    """

    def __init__(self, lending: Lending, code: object, exposed: bool, shared_by: str | None = None) -> None:
        self.lending, self._code, self._exposed, self._shared_by = lending, code, exposed, shared_by
        self.copier: Copier | None = None
        self.copies_later = False  # `HELD_TOGETHER` outputs may wait for `copies`, which is quicker
        self.settled = False  # the watching is over, and outputs need only the `copier`, if there is one
        if lending.verdict is not None:
            self._settle(lending.verdict)

    @classmethod
    def of(cls, stage: AnyPipe, code: object, kind: type | None = None, exposed: bool = True) -> Guard:
        """The guard for a stage's code. A stage that reads several classes of dataset has one for each."""
        plan = plan_of(stage)
        lendings = {} if plan.lendings is None else plan.lendings
        lending = lendings.setdefault(kind, Lending())
        if lending.verdict is not None and not lending.verdict.holds():
            lending = lendings[kind] = Lending()
        return cls(lending, code, exposed and not plan.copied_next, label(stage) if plan.on_threads else None)

    @property
    def idle(self) -> bool:
        return self.settled and self.copier is None

    def watches(self) -> bool:
        """Ask once before each call. If true, give its outputs to `Lending.watched`."""
        if not self.settled and (verdict := self.lending.decided(self._code)) is not None:
            self._settle(verdict)
        return not self.settled

    def _settle(self, verdict: Verdict) -> None:
        if keys := verdict.lent if self._exposed else verdict.reused:
            largest = _LARGEST_REUSED if verdict.reused else _LARGEST_LENT
            self.copier = _copier(largest, None if WHOLE in keys else keys, self._shared_by is not None)
            if self._shared_by and not verdict.reused:
                self.copies_later = verdict.calls >= HELD_TOGETHER
        self.settled, lending = True, self.lending
        if verdict.overwritten and self._shared_by and not lending.warned:
            lending.warned = True
            warn(
                f"{self._shared_by} writes each sample into {verdict.overwritten}, and its threads share "
                "that, so they overwrite each other's samples. Make a new one for each sample, or use "
                "MultiProcessingReadingService."
            )

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)`, with buffers of its own."""
        if not self.watches():
            return function(*arguments) if self.copier is None else self.copier(function(*arguments))
        given = list(buffers_in(arguments))
        output = self.lending.watched(function(*arguments), given)
        self.lending.forget_fresh_records()
        return output

    def copies(self, outputs: list[Any]) -> Iterable[Any]:
        """What the `copier` would make of each, for threads: a tensor's own copy costs them the GIL."""
        assert self.copier is not None
        columns = as_columns(outputs) if len(outputs) >= _FEWEST_STACKED else None
        return map(self.copier, outputs) if columns is None else columns

    def stream(self, items: Iterator[Any], source: Any = None) -> Iterator[Any]:
        """The same for an iterator, which was made from the item `source`."""
        return items if self.idle else chain.from_iterable(self._watched_first(items, source))

    def _watched_first(self, items: Iterator[Any], source: Any) -> Iterator[Any]:
        while not self.settled:
            if (item := self.call(lambda _: next(items, END), source)) is END:
                return
            yield (item,)
        yield items if self.copier is None else map(self.copier, items)


def _copier(largest: int, keys: frozenset[Any] | None, on_threads: bool) -> Copier:
    def any_sample(sample: Any) -> Any:
        return copy_buffers(sample, {}, largest, keys)

    def row_and_label(sample: Any) -> Any:
        if type(sample) is tuple and len(sample) == 2 and type(row := sample[0]) is torch.Tensor:
            try:
                if row.is_cpu and row.nbytes <= largest:
                    # `clone` lets go of the GIL, and winning it back takes longer than a small copy.
                    return torch.from_numpy(row.numpy().copy("K")) if on_threads else row.clone(), sample[1]
            except (TypeError, RuntimeError):  # it is sparse, or NumPy cannot hold it
                pass
        return any_sample(sample)

    return row_and_label if keys == {0} else any_sample
