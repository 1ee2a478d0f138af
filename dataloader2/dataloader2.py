"""What the training loop holds: epochs, the saved state, and the iterator."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, NoReturn, TypeVar

import torch

from dataloader2._attributes import batching_at_end, samples_of
from dataloader2._driver import Loader
from dataloader2._passes import Passes
from dataloader2._pipe_driver import PipeDriver
from dataloader2._seeking import locate, seek
from dataloader2._state import (
    RANDOMNESS_STATE_KEY_NAME,
    READING_SERVICE_STATE_KEY_NAME,
    SERIALIZED_DATAPIPE_KEY_NAME,
)
from dataloader2.adapter import Adapter
from dataloader2.statistics import Stats
from datapipes._core.cursor import END
from datapipes._core.graph import clone
from datapipes._core.index import Location
from datapipes._core.pipe import as_pipe
from datapipes._errors.checks import at_least
from reading_service import InProcessReadingService, ReadingServiceInterface
from reading_service.interface import check_service, members_of
from reading_service.seed_generator import check_seed

__all__ = [
    "RANDOMNESS_STATE_KEY_NAME",
    "READING_SERVICE_STATE_KEY_NAME",
    "SERIALIZED_DATAPIPE_KEY_NAME",
    "DataLoader2",
    "DataLoader2Iterator",
    "PauseIteration",
]

T_co = TypeVar("T_co", covariant=True)

_NEEDS_PIPE = (
    "A state holds a position, not a pickled pipeline. Build the pipeline again and pass it, as in "
    "DataLoader2(datapipe).load_state_dict(state) or from_state(state, reading_service, datapipe=datapipe)."
)


class DataLoader2(Loader, Generic[T_co]):
    """Reads a pipeline, one epoch for each loop, wherever its reading service says.

    Args:
        datapipe: a pipe, a dataset or any iterable.
        datapipe_adapter_fn: an `Adapter`, or several, applied to a private copy of the pipeline.
        reading_service: where the work runs; by default in this process.
        seed: decides every shuffle and draw. By default one is drawn from torch's generator.
        local: under a process group, read everything on this rank, with no `DistributedReadingService`.

    >>> from datapipes.iter import IterableWrapper
    >>> loader = DataLoader2(IterableWrapper(range(5)).batch(2).collate(), seed=0)
    >>> list(loader), loader.epoch
    ([tensor([0, 1]), tensor([2, 3]), tensor([4])], 1)
    """

    _driver: PipeDriver

    def __init__(
        self,
        datapipe: Iterable[T_co] | torch.utils.data.Dataset[T_co],
        datapipe_adapter_fn: Adapter | Iterable[Adapter] | None = None,
        reading_service: ReadingServiceInterface | None = None,
        *,
        seed: int | None = None,
        local: bool = False,
    ) -> None:
        if datapipe is None:
            raise TypeError(f"DataLoader2 needs a datapipe, got None. {_NEEDS_PIPE}")
        if isinstance(datapipe_adapter_fn, ReadingServiceInterface):
            raise TypeError("The second argument is for adapters. Pass the service as reading_service=.")
        if isinstance(datapipe_adapter_fn, int):
            raise TypeError(
                "The second argument is for adapters, and the batch size belongs to the pipe: "
                f"IterableWrapper(dataset).batch({datapipe_adapter_fn}).collate()."
            )
        self.datapipe = as_pipe(datapipe)
        adapters = [datapipe_adapter_fn] if callable(datapipe_adapter_fn) else datapipe_adapter_fn or []
        for adapter in adapters:
            self.datapipe = as_pipe(adapter(clone(self.datapipe)))
        service = InProcessReadingService() if reading_service is None else check_service(reading_service)
        self.reading_service, self.local = service, local
        self._passes = Passes(self.datapipe, service, local)
        self._driver = PipeDriver(self._passes, service, None if seed is None else check_seed(seed))
        self._finalize = self._passes.end_with(self)

    # What training code reads of torch's loader. They can be set, which changes nothing but them.

    @functools.cached_property
    def dataset(self) -> Any:
        """The dataset or container that the samples come from, or else the pipe that gives them."""
        return samples_of(self.datapipe)

    @functools.cached_property
    def batch_size(self) -> int | None:
        """The size given to the last `batch`, or None if batches are made in another way or not at all."""
        batching = batching_at_end(self.datapipe)
        return None if batching is None else batching.size

    @functools.cached_property
    def drop_last(self) -> bool:
        """Whether that `batch` drops a short last batch."""
        batching = batching_at_end(self.datapipe)
        return batching is not None and batching.drop_last

    @functools.cached_property
    def num_workers(self) -> int:
        """How many workers the reading service asks for."""
        return sum(getattr(each, "num_workers", 0) for each in members_of(self.reading_service))

    @property
    def initial_seed(self) -> int:
        """The seed in use. On several ranks it is rank 0's, from the first batch on."""
        return self._driver.seed

    @property
    def multiprocessing_context(self) -> NoReturn:
        """Raises: it is read only to build torch's loader from this one, which would give other data."""
        raise TypeError(
            "A DataLoader2 cannot be rebuilt as torch's loader, as Accelerate's skip_first_batches() would "
            "do. After dataloader2.accelerate.prepare(accelerator, loader), load_state() needs no skipping."
        )

    batch_sampler = None  # Lightning reads it of any validation loader that has a `sampler`

    @property
    def sampler(self) -> _Epochs:
        """Has `set_epoch`, where Lightning and loops written for `DistributedSampler` look for it."""
        return _Epochs(self)

    def seed(self, seed: int) -> None:
        """Start the sequence of epochs of `seed` afresh. A restored position with that seed is kept."""
        self._driver.reseed(check_seed(seed))

    def seek(self, step: int) -> None:
        """Make the next batch number `step` of this epoch, counted from 0, forwards or backwards.

        A loop that is running goes on from there. On several ranks, all must call it alike. An indexed
        pipeline loads nothing for it; any other is read up to that step.

        >>> loader = DataLoader2(range(5))
        >>> loader.seek(3)
        >>> list(loader)
        [3, 4]
        """
        self._start_reading()
        seek(self._driver, at_least(0, "step", step))

    def locate(self, step: int) -> list[list[Location]]:
        """For each sample of this rank's batch number `step`, where it is stored. Nothing is loaded.

        A `Location` has `source`, `file` and `index`. A packed row has one for each of its documents,
        and a step that only pads has no samples.
        The pipeline must be indexed and drop no samples; otherwise a `TypeError` says what is in the way.

        >>> DataLoader2(["a", "b", "c"]).locate(2)
        [[Location(source='IterableWrapper(list)', file=None, index=2)]]
        """
        self._check_open()
        return locate(self._driver, at_least(0, "step", step))

    def __iter__(self) -> DataLoader2Iterator[T_co]:
        self._check_open()
        return DataLoader2Iterator(self, None)

    def _check_open(self) -> None:
        if self._passes.finished:
            raise RuntimeError(
                "This loader was shut down. Make a new one, and load the state if you need it."
            )

    def _start_reading(self) -> None:
        self._check_open()
        self._finalize = self._passes.end_with(self)

    def __len__(self) -> int:
        """This rank's batches in a whole epoch. Raises `TypeError` if that is unknown."""
        return self._passes.watchdog.call(self._passes.engine().length, self._driver.progress)

    def __bool__(self) -> bool:
        return True

    def explain(self) -> str:
        """The pipeline's class, and which stages run where."""
        return self._passes.engine().explain(self._driver.progress)

    def stats(self) -> Stats:
        """What this rank's stages and workers have done so far. Prints as a table."""
        times = self._driver.times
        return Stats.of(self._passes.engine(), times.batches, times.waited, times.worked, times.starting)

    @classmethod
    def from_state(
        cls,
        state: Mapping[str, Any],
        reading_service: ReadingServiceInterface | None,
        *,
        datapipe: Any = None,
        local: bool = False,
    ) -> DataLoader2[Any]:
        """A loader over `datapipe` that continues from `state`."""
        if datapipe is None:
            raise TypeError(f"from_state needs datapipe=. {_NEEDS_PIPE}")
        loader = cls(datapipe, reading_service=reading_service, seed=0, local=local)
        loader.load_state_dict(state)
        return loader

    def shutdown(self) -> None:
        """End the workers. The state and the statistics can still be read."""
        self._finalize()
        if self._driver.current is not None:
            self._driver.current.close()

    def __enter__(self) -> DataLoader2[T_co]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as `torch.multiprocessing.spawn` makes, has the same position and no workers yet."""
        service = copy.copy(self.reading_service)
        return _rebuild, (type(self), self.datapipe, service, self.local, self.state_dict())


def _rebuild(
    cls: Any, datapipe: Any, service: ReadingServiceInterface, local: bool, state: dict[str, Any]
) -> Any:
    loader = object.__new__(cls)
    DataLoader2.__init__(loader, datapipe, reading_service=service, seed=0, local=local)
    loader.load_state_dict(state)
    return loader


@dataclasses.dataclass
class _Epochs:
    loader: DataLoader2[Any]

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)


class PauseIteration(StopIteration):
    """Ends a loop for the time being: an iterator has reached its `limit`."""


class DataLoader2Iterator(Iterator[T_co]):
    """One pass of a loader, which starts at the first `next()`.

    >>> batches = iter(DataLoader2(range(5)))
    >>> batches.limit(2)
    >>> list(batches)
    [0, 1]
    >>> batches.resume()
    >>> list(batches)
    [2, 3]
    """

    def __init__(self, dataloader: DataLoader2[T_co], iterator_id: int | None) -> None:
        self.dataloader, self.iterator_id = dataloader, iterator_id
        dataloader._driver.open_loop()
        self._limit: int | None = None
        self._given = 0
        self._ended = False

    def __next__(self) -> T_co:
        loader = self.dataloader
        driver = loader._driver
        if self._ended:
            raise StopIteration
        if self._limit is not None and self._given >= self._limit:
            raise PauseIteration
        if self.iterator_id is None or (driver.sought and self.iterator_id == driver.iterator_id):
            driver.check_loop()
            loader._start_reading()
            try:
                self.iterator_id = driver.begin()
            except StopIteration as error:  # from a hook or a source; it must not pass for an empty epoch
                raise RuntimeError("Starting the pass raised StopIteration.") from error
        this = driver.current
        if this is None or this.closed or self.iterator_id != driver.iterator_id:
            loader._check_open()
            raise RuntimeError(
                "This iterator's pass is over: it raised, or a new pass, set_epoch, seed or load_state_dict "
                "replaced it. Call iter(loader) again."
            )
        if (output := driver.next(this)) is END:
            self._ended = True
            raise StopIteration
        loader.is_padding = this.is_padding
        self._given += 1
        return output

    def limit(self, num_batches: int | None) -> None:
        """Report the end after every `num_batches` further batches, until `resume`. None lifts the limit."""
        self._limit = None if num_batches is None else at_least(0, "num_batches", num_batches)
        self._given = 0

    def resume(self) -> None:
        """Go on after a `limit` was reached."""
        self._given = 0
