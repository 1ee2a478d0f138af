"""`DataLoader`, which takes the place of torch's, and its iterator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.util import Finalize
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

from dataloader2._driver import Loader
from dataloader2._drop_in.arguments import Arguments, DefaultPrefetch, unwrapped
from dataloader2._drop_in.driver import TorchDriver
from dataloader2._drop_in.fetching import COLLATE, DATASET
from dataloader2._drop_in.passes import TorchPass
from dataloader2.statistics import Stats, dataset_stats
from datapipes._core.base import function_name
from datapipes._core.cursor import END
from datapipes._errors.checks import at_least
from datapipes._errors.errors import warn
from datapipes._sources.indexed.source import Source
from datapipes._sources.lookup import SourceRows
from datapipes._torch_shim import pin_as_torch

T_co = TypeVar("T_co", covariant=True)


class DataLoader(Loader, torch.utils.data.DataLoader[T_co]):
    """`torch.utils.data.DataLoader`, with its arguments and its order, that resumes and outlives its workers.

    Args:
        dataset: as in torch. An indexed source, such as a `ParquetSource`, is a map-style dataset.
        snapshot_every_n_steps: how often a worker asks an `IterableDataset` for its `state_dict`, as in
            torchdata's `StatefulDataLoader`. A resume reads the batches since then again, and drops them.

    >>> loader = DataLoader(range(5), batch_size=2)
    >>> first, state = next(iter(loader)), loader.state_dict()
    >>> resumed = DataLoader(range(5), batch_size=2)
    >>> resumed.load_state_dict(state)
    >>> resumed.step, list(resumed)
    (1, [tensor([2, 3]), tensor([4])])
    """

    draws_globally = True
    multiprocessing_context = torch.utils.data.DataLoader.multiprocessing_context
    """How workers are started, as in torch."""

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        snapshot_every_n_steps: int | None = 1,
    ) -> None:
        super().__init__(
            SourceRows(dataset) if isinstance(dataset, Source) else dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if prefetch_factor is None and self.prefetch_factor is not None:
            self.prefetch_factor = DefaultPrefetch(self.prefetch_factor)
        if snapshot_every_n_steps is not None:
            at_least(0, "snapshot_every_n_steps", snapshot_every_n_steps)
        self.snapshot_every_n_steps = snapshot_every_n_steps
        self._epochs = TorchDriver(Arguments(self))

    @property
    def _driver(self) -> TorchDriver:  # type: ignore[override]
        self._epochs.given = Arguments(self)
        return self._epochs

    def _get_iterator(self) -> Any:
        self.check_worker_number_rationality()
        return DataLoaderIterator(self)

    # Programs for torch's loader may keep values of their own under these two names.

    @property
    def epoch(self) -> int:
        """The number of the current pass, or of the coming one."""
        return vars(self).get("epoch", self._epochs.epoch)

    @epoch.setter
    def epoch(self, value: int) -> None:
        vars(self)["epoch"] = value

    @property
    def step(self) -> int:
        """How many batches of that epoch are behind. After a resume, a progress bar starts here."""
        return vars(self).get("step", self._epochs.step)

    @step.setter
    def step(self, value: int) -> None:
        vars(self)["step"] = value

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next iterator continue from a state. With an empty dict it starts an epoch instead."""
        super().load_state_dict(state_dict)
        if state_dict:
            self._iterator = None  # persistent workers are somewhere else

    def use_global_generators(self) -> None:
        """After a load, draw from the global generators as they are, and not from the state's copies."""
        self._epochs.use_global_generators()

    def stats(self) -> Stats:
        """What the dataset, `collate_fn` and the workers have done so far. Prints as a table."""
        driver = self._epochs
        counts = {
            type(unwrapped(self.dataset)).__name__: driver.tally[DATASET],
            function_name(self.collate_fn): driver.tally[COLLATE],
        }
        return dataset_stats(counts, driver.times, self.num_workers, driver.restarts, driver.profile)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts a new pass, as a copy of torch's loader does, or the state that is loaded."""
        return {**vars(self), "_iterator": None, "_epochs": self._epochs.handover()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epochs = TorchDriver(Arguments(self), state["_epochs"])


class DataLoaderIterator(Iterator[T_co]):
    """One pass or, with `persistent_workers`, each pass in turn. Its workers end when it is dropped."""

    def __init__(self, loader: DataLoader[T_co]) -> None:
        if not loader.num_workers and loader.timeout:
            raise AssertionError(f"timeout={loader.timeout} needs workers. Leave it out, or set num_workers.")
        if loader.num_workers and loader.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0.")
        self._persistent, self._pins = loader.persistent_workers, _pins(loader)
        self._pass: TorchPass | None = None
        self._finalize: Finalize[Any] | None = None
        self._reset(loader)

    def _reset(self, loader: DataLoader[T_co], first_iter: bool = False) -> None:
        """torch's `DataLoader.__iter__` calls it for each further pass of persistent workers."""
        self._driver, self._sampler = loader._driver, loader._index_sampler
        self._begin(self._pass)
        self._driver.open_loop()

    def _begin(self, previous: TorchPass | None) -> TorchPass:
        this = self._pass = self._driver.begin(previous, self._pins)
        if self._finalize is not None:
            self._finalize.cancel()
        # Unlike `weakref.finalize`, this runs before multiprocessing waits for children, and in no child.
        self._finalize = Finalize(self, this.shutdown, exitpriority=10)
        return this

    def __next__(self) -> T_co:
        driver, this = self._driver, self._pass
        assert this is not None
        if this.closed:
            raise StopIteration
        if not this.used and driver.coming.saved is not None:
            driver.check_loop()
            if this.start is not driver.coming:
                self._shutdown_workers()  # it was made before the load, as by a subclass's constructor
                this = self._begin(None)
        if (batch := driver.next(this)) is END:
            if not self._persistent:
                self._shutdown_workers()
            raise StopIteration
        if self._pins and not this.has_workers:
            batch = pin_as_torch(batch)
        return batch

    def __len__(self) -> int:
        return len(self._sampler)

    def state_dict(self) -> dict[str, Any]:
        """The loader's, as in torchdata."""
        return self._driver.state(None)

    def __getstate__(self) -> Any:
        raise NotImplementedError("A loader's iterator cannot be pickled. Save loader.state_dict().")

    def _shutdown_workers(self) -> None:
        """Private in torch too, where it is the usual way to end persistent workers."""
        assert self._finalize is not None
        self._finalize()


def _pins(loader: DataLoader[Any]) -> bool:
    """Whether its batches are to be pinned. Warns where torch does."""
    if not loader.pin_memory:
        return False
    if loader.pin_memory_device:
        warn(f"pin_memory_device={loader.pin_memory_device!r} is deprecated and has no effect.")
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if device is None or device.type == "mps":
        warn("'pin_memory' argument is set as true but no accelerator that pins memory is found.")
        return False
    return True
