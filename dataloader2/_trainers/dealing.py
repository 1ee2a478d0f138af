"""Deals the batches of one sampler or dataset out to the ranks in turn, and knows which samples are filler.

A *round* is one batch for each rank. Only the last round of a pass can be short.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from dataloader2._drop_in.arguments import Wrapper
from dataloader2._drop_in.source import tell_epoch
from dataloader2._drop_in.stream import samples_digest


@dataclass(frozen=True)
class Deal:
    rank: int
    ranks: int
    size: int | None  # of a full batch. Without one, no batch is short, and whole batches are the filler
    even: bool  # a short round is filled up
    drop_last: bool

    def rounds(self, batches: Iterable[Any]) -> Iterator[list[Any]]:
        rest = iter(batches)
        while taken := list(islice(rest, self.ranks)):
            yield taken
            if len(taken) < self.ranks:
                return

    def is_short(self, taken: list[Any]) -> bool:
        return len(taken) < self.ranks or (self.size is not None and len(taken[-1]) < self.size)

    def hand(self, taken: list[Any], spare: list[Any]) -> tuple[Any, int | None] | None:
        """This rank's batch of a round, if any, and how many of its samples are real, if not all."""
        own = (taken[self.rank], None) if self.rank < len(taken) else None
        if not self.is_short(taken):
            return own
        if self.drop_last:
            return None
        if not self.even:
            return own
        if self.size is None:
            return own or (spare[(self.rank - len(taken)) % len(spare)], 0)
        samples, start = list(chain(*taken)), self.rank * self.size
        filled = list(islice(chain(samples, cycle(chain(*spare))), start, start + self.size))
        real = max(0, len(samples) - start)
        return filled, real if real < self.size else None

    def steps(self, batches: int) -> int:
        full, rest = divmod(batches, self.ranks)
        return full + (not self.drop_last and rest > (0 if self.even else self.rank))


class DealtSampler(Wrapper):
    """This rank's share of a sampler of batches, filled up from the first round as Accelerate does it."""

    wraps = "batches"

    def __init__(self, batches: Any, deal: Deal) -> None:
        self.batches, self.deal = batches, deal
        self.real = -1  # samples in the pass's last batch, once that is read and if it holds filler

    def __iter__(self) -> Iterator[Any]:
        self.real, first = -1, None
        copies = (keys.copy() if type(keys) is list else keys for keys in self.batches)  # it may reuse them
        for taken in self.deal.rounds(copies):
            first = first or taken
            if hand := self.deal.hand(taken, first):
                self.real = -1 if hand[1] is None else hand[1]
                yield hand[0]

    def __len__(self) -> int:
        return self.deal.steps(len(self.batches))

    def set_epoch(self, epoch: int) -> None:
        tell_epoch(epoch, self.batches, getattr(self.batches, "sampler", None))


class Hand(NamedTuple):
    """What a loader over a `DealtDataset` gives."""

    batch: Any
    real: int | None
    digest: int | None  # of a stream's first round, for the ranks to compare


class DealtDataset(Wrapper, IterableDataset[Hand]):
    """This rank's batches of an iterable dataset that every rank reads whole."""

    wraps = "dataset"

    def __init__(self, dataset: Any, batch_size: int | None, deal: Deal) -> None:
        self.dataset, self.batch_size, self.deal = dataset, batch_size, deal
        self._exhausted = self._loaded_exhausted = False

    def set_epoch(self, epoch: int) -> None:
        tell_epoch(epoch, self.dataset)

    def __iter__(self) -> Iterator[Hand]:
        self._exhausted, self._loaded_exhausted = self._loaded_exhausted, False
        if not self._exhausted:
            for number, taken in enumerate(self.deal.rounds(self._batches())):
                digest = samples_digest(taken[0], 0) if number == 0 else None
                if hand := self.deal.hand(taken, taken):
                    yield Hand(*hand, digest)
        self._exhausted = False

    def _batches(self) -> Iterator[Any]:
        _show_to_worker(self.dataset)
        samples = (
            each for each in self.dataset
        )  # `islice` would start a dataset that is its own iterator afresh
        if self.batch_size is None:
            yield from samples
        else:
            while len(batch := list(islice(samples, self.batch_size))) == self.batch_size:
                yield batch
            self._exhausted = True
            if batch and not self.deal.drop_last:
                yield batch
        self._exhausted = True

    def __len__(self) -> int:
        full, rest = divmod(len(self.dataset), self.batch_size or 1)
        return self.deal.steps(full + bool(rest and not self.deal.drop_last))


class StatefulDealtDataset(DealtDataset):
    """Its state says if the dataset has reached its end, where the dataset's own may be back at the start."""

    def state_dict(self) -> dict[str, Any]:
        return {"dataset": self.dataset.state_dict(), "exhausted": self._exhausted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.dataset.load_state_dict(state["dataset"])
        self._exhausted = self._loaded_exhausted = state["exhausted"]


@dataclass
class CollateHand:
    collate: Callable[[Any], Any]

    def __call__(self, hand: Hand) -> Hand:
        return hand._replace(batch=self.collate(hand.batch))


@dataclass
class InitWorker:
    """Runs the user's `worker_init_fn`, which expects the user's dataset in `get_worker_info()`."""

    init: Callable[[int], None]

    def __call__(self, worker_id: int) -> None:
        worker = get_worker_info()
        if worker is not None and isinstance(worker.dataset, DealtDataset):
            _show_to_worker(worker.dataset.dataset)
        self.init(worker_id)


def _show_to_worker(dataset: Any) -> None:
    if (worker := get_worker_info()) is not None:
        object.__setattr__(worker, "dataset", dataset)  # it is frozen
