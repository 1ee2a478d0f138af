"""Takes a loader's reading service through its life: set-up, each pass, and shutdown."""

from __future__ import annotations

import functools
import os
from multiprocessing.util import Finalize
from typing import Any

import torch.distributed as dist

from dataloader2._state import State
from datapipes._core.graph import clone
from datapipes._core.meters import Tally
from datapipes._plan.comparing import check_outline
from datapipes._plan.record import Outline, Record
from datapipes._plan.sources import epoch_takers, sources_of
from datapipes._plan.stage_plans import pinned_copy
from datapipes._plan.telling import note_numbers
from datapipes._stages import old_behaviour
from datapipes._threads.watchdog import Watchdog
from datapipes._torch_shim import IterPipe
from reading_service import (
    InProcessReadingService,
    MultiProcessingReadingService,
    RayReadingService,
    ThreadedReadingService,
)
from reading_service._engine.engine import Engine
from reading_service._engine.epoch_pass import EpochPass
from reading_service._engine.lasting import Lasting
from reading_service._hooks import call_hook, engine_class
from reading_service._ranks.agreement import epoch_seed
from reading_service._ranks.progress import Progress
from reading_service.distributed import DistributedReadingService
from reading_service.interface import ReadingServiceInterface, members_of, start_iteration, start_service
from reading_service.seed_generator import SeedGenerator

_OLD_RESULTS = (
    "If it was saved with our own CSV rows or bucketbatch, call compat.install(old_results=False). "
)


def _timeout(service: ReadingServiceInterface) -> float | None:
    """That of the service with workers. It also holds for the pipeline's code in this process."""
    with_workers = (MultiProcessingReadingService, ThreadedReadingService, RayReadingService)
    return next((each.timeout for each in members_of(service) if isinstance(each, with_workers)), None)


def _may_change(service: ReadingServiceInterface) -> bool:
    """Whether the service may give a pass another pipeline than the one that it was set up with."""
    if type(service) is InProcessReadingService:
        return service.reset_fn is not None
    if type(service) is MultiProcessingReadingService:
        return service.worker_reset_fn is not None
    return type(service).initialize_iteration is not ReadingServiceInterface.initialize_iteration


class Passes:
    """Holds all that needs ending. It knows nothing of the loader, so it can end when that is collected."""

    def __init__(self, pipe: IterPipe, service: ReadingServiceInterface, local: bool = False) -> None:
        self._users_pipe, self._service, self._local = pipe, service, local
        self.service_state: bytes | None = None  # loaded, and not yet given to the service
        self.finished = self.any_begun = False
        self._tally = Tally()
        self.profile = self._tally.profile
        self._record: Record | None = None  # as the latest pass or load found the pipeline
        self._lists: list[tuple[list[Any], int]] = []  # that it wraps, and their lengths then
        self._placed: IterPipe | None = None
        self._engine: Engine | None = None
        self._per_pass = False  # the engine runs a pipe that was changed for one pass
        self._open: EpochPass | None = None
        self.watchdog = Watchdog(_timeout(service))
        self._finalizers: dict[int, Finalize] = {}  # by process

    def end_with(self, loader: object) -> Finalize:
        """Shut down when `loader` is collected or this process exits. The result does it at once.

        Unlike `weakref.finalize`, it runs before multiprocessing waits for children, and in no forked child.
        So a child that begins a pass calls this again.
        """
        if os.getpid() not in self._finalizers:
            self._finalizers[os.getpid()] = Finalize(loader, self.shutdown, exitpriority=10)
        return self._finalizers[os.getpid()]

    @functools.cached_property
    def _lasting(self) -> Lasting:
        services = members_of(self._service)
        own_data = any(isinstance(each, DistributedReadingService) and not each.shard for each in services)
        return Lasting(pinned_copy(self._users_pipe), self._tally, own_data, self._local)

    def _own_rank(self) -> int | None:
        in_group = self._lasting.own_data and dist.is_available() and dist.is_initialized()
        return dist.get_rank() if in_group else None

    def record(self) -> Record:
        """For a state between epochs. Only a list is asked for its length again: others may be slow."""
        if self._record is None or any(len(data) != length for data, length in self._lists):
            self._keep(self.watchdog.call(lambda: self._lasting.outline()))
        assert self._record is not None
        return self._record

    def _keep(self, outline: Outline) -> None:
        wrapped = [source._wrapped() for source in sources_of(self._lasting.pipe)]
        self._record, self._lists = (
            Record(outline),
            [(data, len(data)) for data in wrapped if type(data) is list],
        )

    def memory(self) -> dict[str, Any] | None:
        """For a state: what the users' objects remembered when the epoch began, or else remember now."""
        return self._lasting.memories.stored(self._own_rank())

    def check(self, state: State) -> None:
        """Raise `StateRefused` if the state does not fit, as far as that shows before a pass."""
        outline = self.watchdog.call(lambda: self._lasting.outline())
        check_outline(state.record, outline, self._lasting.pipe, _OLD_RESULTS * old_behaviour.enabled)
        self._lasting.memories.check(state.memory, self._own_rank())
        if state.progress is not None and state.service is None:
            self.watchdog.call(self.engine().check, state.progress, state.seed, state.epoch)

    def load(self, state: State) -> None:
        """Give the users' objects and the service their parts of a state that was checked."""
        self._keep(state.record.outline)
        self._lasting.memories.load(state.memory)
        if state.memory is not None:
            note_numbers(epoch_takers(self._lasting.pipe))
        if state.service is not None and self._placed is not None:  # it is restored in place of its set-up
            self._stop()
            self._placed = self._engine = None
        self.service_state = state.service

    def leave_epoch(self) -> None:
        if "_lasting" in vars(self):
            self._lasting.memories.leave_epoch()

    def engine(self) -> Engine:
        if self._placed is None:
            state = self.service_state
            self._placed = self.watchdog.call(
                call_hook, lambda pipe: start_service(self._service, pipe, state), clone(self._lasting.pipe)
            )
            self.service_state = None
        if self._engine is None:
            make = engine_class(self._placed)
            self._engine = self.watchdog.call(make, self._placed, self._lasting)
        return self._engine

    def knows_its_plan(self) -> bool:
        """False until a pass has shown what the service's hooks do to the pipeline."""
        return self.any_begun or not (
            self.engine().hooked or any(map(_may_change, members_of(self._service)))
        )

    def begin(self, seed: int, seed_given: bool, epoch: int, saved: Progress | None) -> EpochPass:
        return self.watchdog.call(self._begin, self.engine(), seed, seed_given, epoch, saved)

    def _begin(
        self, engine: Engine, seed: int, seed_given: bool, epoch: int, saved: Progress | None
    ) -> EpochPass:
        change = start_iteration(self._service, SeedGenerator(epoch_seed(seed, epoch)))
        if change is not None or self._per_pass:
            assert self._placed is not None
            engine.close()
            pipe, self._per_pass = call_hook(change, clone(self._placed)), change is not None
            self._engine = engine = engine_class(pipe)(pipe, self._lasting, self._per_pass)
        self._open = engine.begin(seed, seed_given, epoch, saved)
        self._lasting.memories.begin_pass()
        self._keep(self._open.start.record.outline)
        self.any_begun = True
        return self._open

    def end(self) -> None:
        this, self._open = self._open, None
        if this is not None:
            this.close()
            self._service.finalize_iteration()

    def _stop(self) -> None:
        try:
            self.end()
        finally:
            if self._engine is not None:
                self._engine.close()
            self._service.finalize()

    def shutdown(self) -> None:
        self.finished = True
        self.watchdog.close()
        self._stop()
