"""What the training loop holds: epochs, the saved state, and the iterator."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from time import perf_counter
from typing import Any, Generic, TypeVar

import torch

from dataloader2 import _state
from dataloader2._attributes import batching_at_end, samples_of
from dataloader2._callers import report_rebuilding
from dataloader2._passes import Passes
from dataloader2._seeking import Bookmark, locate, seek
from dataloader2._state import (
    RANDOMNESS_STATE_KEY_NAME,
    READING_SERVICE_STATE_KEY_NAME,
    SERIALIZED_DATAPIPE_KEY_NAME,
)
from dataloader2.adapter import Adapter
from dataloader2.statistics import LoopTimes, Stats
from datapipes._core.graph import clone
from datapipes._core.index import Location
from datapipes._core.pipe import as_pipe
from datapipes._errors.checks import at_least
from datapipes._errors.errors import LEAVE
from datapipes._random.seeds import draw_seed
from datapipes._torch_shim import profiler_enabled
from reading_service import InProcessReadingService, ReadingServiceInterface
from reading_service._engine.engine import EpochPass
from reading_service._ranks.progress import Progress
from reading_service.interface import check_service, checkpoint_of, members_of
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


class DataLoader2(Generic[T_co]):
    """Reads a pipeline, one epoch for each loop, wherever its reading service says.

    Args:
        datapipe: a pipe, a dataset or any iterable.
        datapipe_adapter_fn: an `Adapter`, or several, applied to a private copy of the pipeline.
        reading_service: where the work runs; by default in this process.
        seed: decides every shuffle and draw. By default one is drawn from torch's generator.

    >>> from datapipes.iter import IterableWrapper
    >>> loader = DataLoader2(IterableWrapper(range(5)).batch(2).collate(), seed=0)
    >>> list(loader), loader.epoch
    ([tensor([0, 1]), tensor([2, 3]), tensor([4])], 1)
    """

    def __init__(
        self,
        datapipe: Iterable[T_co] | torch.utils.data.Dataset[T_co],
        datapipe_adapter_fn: Adapter | Iterable[Adapter] | None = None,
        reading_service: ReadingServiceInterface | None = None,
        *,
        seed: int | None = None,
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
        self.reading_service = service
        self._seed = draw_seed() if seed is None else check_seed(seed)
        self._seed_given = seed is not None
        self._epoch = 0
        self._restored: Progress | None = None  # where the coming pass starts
        self._just_loaded = False
        self._pass: EpochPass | None = None
        self._begun = False  # a pass of this epoch has started, though it may have failed since
        self._reached: tuple[Progress, Any] | None = None  # the pass's start, and its positions since
        self._reached_before: tuple[Progress, Any] | None = None  # one batch earlier
        self._encoder: _state.Encoder | None = None
        self._iterator_id = 0
        self._loaded_at: Bookmark | None = None  # in this epoch
        self._sought = False  # the next batch comes from where `seek` went, whichever iterator asks
        self._step, self._times = 0, LoopTimes()
        self.is_padding = False
        """Whether the last batch only repeats an earlier one, under `uneven="pad"`."""
        self._passes = Passes(self.datapipe, service)
        self._finalize = self._passes.end_with(self)

    @property
    def epoch(self) -> int:
        """The number of the current pass, or of the coming one."""
        return self._epoch

    @property
    def step(self) -> int:
        """How many batches of that epoch are behind. After a resume, a progress bar starts here."""
        return self._step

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
        return self._seed

    @property
    def multiprocessing_context(self) -> None:
        """None, since the reading service starts the workers."""
        report_rebuilding(fatal=True)

    batch_sampler = None  # Lightning reads it of any validation loader that has a `sampler`

    @property
    def sampler(self) -> _Epochs:
        """Has `set_epoch`, where Lightning and loops written for `DistributedSampler` look for it."""
        return _Epochs(self)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass epoch `epoch`. The present epoch's number changes nothing."""
        if at_least(0, "epoch", epoch) != self._epoch:
            self._move_to(int(epoch))

    def seed(self, seed: int) -> None:
        """Start the sequence of epochs of `seed` afresh. A restored position with that seed is kept."""
        if check_seed(seed) != self._seed or not self._just_loaded:
            self._move_to(0)
        self._seed, self._seed_given = int(seed), True

    def seek(self, step: int) -> None:
        """Make the next batch number `step` of this epoch, counted from 0, forwards or backwards.

        A loop that is running goes on from there. On several ranks, all must call it alike. An indexed
        pipeline loads nothing for it; any other is read up to that step.

        >>> loader = DataLoader2(range(5))
        >>> loader.seek(3)
        >>> list(loader)
        [3, 4]
        """
        self._check_open()
        seek(self, at_least(0, "step", step))

    def locate(self, step: int) -> list[list[Location]]:
        """For each sample of this rank's batch number `step`, where it is stored. Nothing is loaded.

        A `Location` has `source`, `file` and `index`. A packed row has one for each of its documents,
        and a step that only pads has no samples.
        The pipeline must be indexed and drop no samples; otherwise a `TypeError` says what is in the way.

        >>> DataLoader2(["a", "b", "c"]).locate(2)
        [[Location(source='IterableWrapper(list)', file=None, index=2)]]
        """
        self._check_open()
        return locate(self, at_least(0, "step", step))

    def _move_to(self, epoch: int) -> None:
        if self._pass is not None:
            self._iterator_id += 1
        self._close_pass()
        self._epoch, self._restored, self._reached = epoch, None, None
        self._reached_before, self._step = None, 0
        self._begun = self._just_loaded = self._sought = False
        self._loaded_at = None

    def _close_pass(self) -> None:
        self._pass = None
        self._passes.end()

    def __iter__(self) -> DataLoader2Iterator[T_co]:
        self._check_open()
        return DataLoader2Iterator(self, None)

    def _check_open(self) -> None:
        if self._passes.finished:
            raise RuntimeError(
                "This loader was shut down. Make a new one, and load the state if you need it."
            )

    def _begin(self) -> int:
        """Start a pass, in place of any that has begun, and return its iterator's id."""
        self._check_open()
        self._finalize = self._passes.end_with(self)
        self._leave_begun_pass()
        self._iterator_id += 1
        if self._pass is None:  # else `seek` has read up to here
            self._pass = self._passes.begin(self._seed, self._seed_given, self._epoch, self._restored)
        self._seed, self._begun, self._just_loaded, self._sought = self._pass.seed, True, False, False
        self._times.start_pass()
        return self._iterator_id

    def _leave_begun_pass(self) -> None:
        if self._begun and not self._sought:
            self._move_to(self._epoch + 1)

    def _next(self, this: EpochPass) -> Any:
        start = perf_counter()
        try:
            try:
                if (profile := self._passes.profile).on:
                    step = profile.call(next, this.steps, only_waits=self._passes.engine().worker_count > 0)
                else:
                    step = next(this.steps)
                output, positions, self.is_padding = step
            finally:
                this.release()
        except StopIteration:
            self._move_to(self._epoch + 1)
            raise
        except BaseException:
            this.release()  # again, since Ctrl-C may have landed in the first call
            self._close_pass()  # the state stays at the last batch delivered
            raise
        self._reached_before, self._reached = self._reached, (this.start, positions)
        self._step += 1
        self._times.delivered(start)
        return output

    def __len__(self) -> int:
        """This rank's batches in a whole epoch. Raises `TypeError` if that is unknown."""
        return self._passes.watchdog.call(self._passes.engine().length, self._progress_start())

    def __bool__(self) -> bool:
        return True

    def _progress_start(self) -> Progress | None:
        return self._reached[0] if self._reached else self._restored

    def explain(self) -> str:
        """The pipeline's class, and which stages run where."""
        return self._passes.engine().explain(self._progress_start())

    def stats(self) -> Stats:
        """What this rank's stages and workers have done so far. Prints as a table."""
        times = self._times
        return Stats.of(self._passes.engine(), times.batches, times.waited, times.worked, times.starting)

    def profile(self, on: bool = True) -> None:
        """Start or stop sampling the workers' stacks, so that `stats()` shows the lines that take the time.

        It may be called at any moment, also inside the loop, and changes no batch.
        """
        self._passes.profile.on = on

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch received, for all ranks. It neither communicates nor reads."""
        return self._state_at(self._reached)

    def _state_at(self, reached: tuple[Progress, Any] | None) -> dict[str, Any]:
        start, positions = self._restored, None if self._restored is None else self._restored.positions
        if reached is not None:
            start, positions = reached[0], reached[1]()
        parts = self._passes.latest_outline(start is not None).stages, self._seed, self._epoch, start
        if self._encoder is None or not all(map(operator.is_, parts, self._encoder.made_from)):
            self._encoder = _state.Encoder(*parts)
        service = self._passes.service_state
        step = self._step - (reached is not self._reached)
        return self._encoder.encode(
            positions, step, checkpoint_of(self.reading_service) if service is None else service
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a state. A damaged one, or another pipeline's, is refused and changes nothing."""
        state = _state.decode(state_dict)
        outline = self._passes.take_outline()
        try:
            outline.check(state.pipeline)
            if state.progress is not None and state.service is None:
                self._passes.watchdog.call(
                    self._passes.engine().check, state.progress, state.seed, state.epoch
                )
        except ValueError as error:
            if LEAVE not in str(error):
                raise
            coming = state.epoch + (state.progress is not None)
            calls = f"loader.seed({state.seed}); loader.set_epoch({coming})"
            instead = f"or start the next epoch without the state: {calls}"
            raise ValueError(str(error).replace(LEAVE, instead)) from None
        self._move_to(state.epoch)
        self._seed, self._seed_given, self._restored, self._just_loaded = (
            state.seed,
            True,
            state.progress,
            True,
        )
        self._passes.outline, self._step = outline, state.step
        self._loaded_at = Bookmark(state.progress, state.step) if state.progress else None
        self._passes.restore_service(state.service)

    @classmethod
    def from_state(
        cls,
        state: Mapping[str, Any],
        reading_service: ReadingServiceInterface | None,
        *,
        datapipe: Any = None,
    ) -> DataLoader2[Any]:
        """A loader over `datapipe` that continues from `state`."""
        if datapipe is None:
            raise TypeError(f"from_state needs datapipe=. {_NEEDS_PIPE}")
        loader = cls(datapipe, reading_service=reading_service, seed=0)
        loader.load_state_dict(state)
        return loader

    def shutdown(self) -> None:
        """End the workers. The state and the statistics can still be read."""
        self._pass = None
        self._finalize()

    def __enter__(self) -> DataLoader2[T_co]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as `torch.multiprocessing.spawn` makes, has the same position and no workers yet."""
        service = copy.copy(self.reading_service)
        return _rebuild, (type(self), self.datapipe, service, self.state_dict())


def _rebuild(cls: Any, datapipe: Any, service: ReadingServiceInterface, state: dict[str, Any]) -> Any:
    loader = object.__new__(cls)
    DataLoader2.__init__(loader, datapipe, reading_service=service, seed=0)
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
        self._limit: int | None = None
        self._given = 0
        self._ended = False

    def __next__(self) -> T_co:
        loader = self.dataloader
        if self._ended:
            raise StopIteration
        if self._limit is not None and self._given >= self._limit:
            raise PauseIteration
        if self.iterator_id is None or (loader._sought and self.iterator_id == loader._iterator_id):
            try:
                self.iterator_id = loader._begin()
            except StopIteration as error:  # from a hook or a source; it must not pass for an empty epoch
                raise RuntimeError("Starting the pass raised StopIteration.") from error
        this = loader._pass
        if this is None or self.iterator_id != loader._iterator_id:
            loader._check_open()
            raise RuntimeError(
                "This iterator's pass is over: it raised, or a new pass, set_epoch, seed or load_state_dict "
                "replaced it. Call iter(loader) again."
            )
        try:
            if profiler_enabled():
                with torch.profiler.record_function("DataLoader2.wait_for_batch"):
                    output = loader._next(this)
            else:
                output = loader._next(this)
        except StopIteration:
            self._ended = True
            raise
        self._given += 1
        return output

    def limit(self, num_batches: int | None) -> None:
        """Report the end after every `num_batches` further batches, until `resume`. None lifts the limit."""
        self._limit = None if num_batches is None else at_least(0, "num_batches", num_batches)
        self._given = 0

    def resume(self) -> None:
        """Go on after a `limit` was reached."""
        self._given = 0
