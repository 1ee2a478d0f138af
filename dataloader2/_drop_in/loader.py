"""`DataLoader`, which takes the place of torch's, and its iterator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.util import Finalize
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler

from dataloader2._callers import report_rebuilding
from dataloader2._drop_in import saved
from dataloader2._drop_in.fetching import COLLATE, DATASET
from dataloader2._drop_in.pinning import pins
from dataloader2._drop_in.run import Epoch, Run
from dataloader2._drop_in.workers import DefaultPrefetch
from dataloader2.statistics import Stats, dataset_stats
from datapipes._core.base import function_name, has_method
from datapipes._core.cursor import END
from datapipes._errors.checks import at_least
from datapipes._errors.errors import warn
from datapipes._torch_shim import pin_as_torch, profiler_enabled

T_co = TypeVar("T_co", covariant=True)
_START_METHOD: Any = torch.utils.data.DataLoader.multiprocessing_context  # a property, whose setter is kept


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """`torch.utils.data.DataLoader`, with its arguments and its order, that resumes and outlives its workers.

    Args:
        snapshot_every_n_steps: how often a worker asks an `IterableDataset` for its `state_dict`, as in
            torchdata's `StatefulDataLoader`. A resume reads the batches since then again, and drops them.

    >>> loader = DataLoader(range(5), batch_size=2)
    >>> first, state = next(iter(loader)), loader.state_dict()
    >>> resumed = DataLoader(range(5), batch_size=2)
    >>> resumed.load_state_dict(state)
    >>> resumed.step, list(resumed)
    (1, [tensor([2, 3]), tensor([4])])
    """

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
            dataset,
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
        self._run = Run(self)

    def _get_iterator(self) -> Any:
        self.check_worker_number_rationality()
        return DataLoaderIterator(self)

    @_START_METHOD.getter
    def multiprocessing_context(self) -> Any:
        """How workers are started, as in torch."""
        report_rebuilding(fatal=False)
        return super().multiprocessing_context

    # Programs for torch's loader may keep values of their own under these two names.

    @property
    def epoch(self) -> int:
        """The number of the current pass, or of the coming one."""
        return vars(self).get("epoch", self._run.epoch)

    @epoch.setter
    def epoch(self, value: int) -> None:
        vars(self)["epoch"] = value

    @property
    def step(self) -> int:
        """How many batches of that epoch are behind. After a resume, a progress bar starts here."""
        return vars(self).get("step", self._run.step)

    @step.setter
    def step(self, value: int) -> None:
        vars(self)["step"] = value

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass epoch `epoch`, and tell the samplers and the dataset that have a `set_epoch`.

        A loaded position in that epoch is kept, and one in any other is dropped.
        """
        if at_least(0, "epoch", epoch) != self._run.epoch:
            self._run.leave(self, int(epoch))
        inner = getattr(self.batch_sampler, "sampler", None)
        takers = {id(each): each for each in (self.batch_sampler, inner, self.sampler, self.dataset)}
        for taker in takers.values():
            if has_method(taker, "set_epoch"):
                taker.set_epoch(epoch)  # type: ignore[union-attr]

    def state_dict(self) -> dict[str, Any]:
        """This rank's position after the last batch received. It draws nothing and starts no worker."""
        return saved.encode(self._run.save(self))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next iterator continue from a state. With an empty dict it starts an epoch instead."""
        if isinstance(state_dict, Mapping) and not state_dict:
            self._run.leave(self, self._run.epoch)
        else:
            self._run.load(self, saved.decode(state_dict))
            self._iterator = None  # persistent workers are somewhere else

    def stats(self) -> Stats:
        """What the dataset, `collate_fn` and the workers have done so far. Prints as a table."""
        run = self._run
        counts = {
            type(self.dataset).__name__: run.tally[DATASET],
            function_name(self.collate_fn): run.tally[COLLATE],
        }
        restarts = run.past_restarts + (0 if run.torch_workers is None else run.torch_workers.pool.restarts)
        return dataset_stats(counts, run.times, self.num_workers, restarts, run.tally.profile)

    def profile(self, on: bool = True) -> None:
        """Start or stop sampling the workers' stacks, so that `stats()` shows the lines that take the time.

        It may be called at any moment, also inside the loop, and changes no batch.
        """
        self._run.tally.profile.on = on

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts a new pass, as a copy of torch's loader does, or the state that is loaded."""
        return {**vars(self), "_iterator": None, "_run": self._run.handover()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._run = Run(self, state["_run"])


class DataLoaderIterator(Iterator[T_co]):
    """One pass or, with `persistent_workers`, each pass in turn. Its workers end when it is dropped."""

    def __init__(self, loader: DataLoader[T_co]) -> None:
        if not loader.num_workers and loader.timeout:
            raise AssertionError(f"timeout={loader.timeout} needs workers. Leave it out, or set num_workers.")
        if loader.num_workers and loader.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0.")
        self._run, self._persistent, self._pins = loader._run, loader.persistent_workers, pins(loader)
        self._epoch: Epoch | None = None
        self._finalize: Finalize[Any] | None = None
        self._reset(loader)

    def _reset(self, loader: DataLoader[T_co]) -> None:
        """torch's `DataLoader.__iter__` calls it for each further pass of persistent workers."""
        self._sampler, self._dataset = loader._index_sampler, loader.dataset
        self._promised = (
            loader._IterableDataset_len_called if isinstance(self._dataset, IterableDataset) else None
        )
        self._epoch = self._run.begin(loader, self._epoch, self._pins)
        if self._finalize is not None:
            self._finalize.cancel()
        # Unlike `weakref.finalize`, this runs before multiprocessing waits for children, and in no child.
        self._finalize = Finalize(self, self._epoch.abandon, exitpriority=10)
        self._run.times.start_pass()

    def __next__(self) -> T_co:
        run, epoch, start = self._run, self._epoch, perf_counter()
        assert epoch is not None
        if epoch.closed:
            raise StopIteration
        if run.current is not epoch or not epoch.used:
            run.use(epoch)
        read = epoch.batches.next
        if (profile := run.tally.profile).on:
            read = functools.partial(profile.call, read, only_waits=epoch.torch_workers is not None)
        if profiler_enabled():
            with torch.profiler.record_function("DataLoader.wait_for_batch"):
                batch = read()
        else:
            batch = read()
        if batch is END:
            run.end(epoch, finished=True)
            if not self._persistent:
                self._shutdown_workers()
            raise StopIteration
        if self._pins and epoch.torch_workers is None:
            batch = pin_as_torch(batch)
        if self._promised is not None and epoch.batches.step > self._promised:
            warn(
                f"Length of IterableDataset {self._dataset} was reported to be {self._promised}, but "
                f"{epoch.batches.step} batches have come. With workers, each must take its own share by "
                "get_worker_info()."
            )
        run.times.delivered(start)
        return batch

    def __len__(self) -> int:
        return len(self._sampler)

    def __getstate__(self) -> Any:
        raise NotImplementedError("A loader's iterator cannot be pickled. Save loader.state_dict().")

    def _shutdown_workers(self) -> None:
        """Private in torch too, where it is the usual way to end persistent workers."""
        assert self._finalize is not None
        self._finalize()
