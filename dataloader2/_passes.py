"""Takes a loader's reading service through its life: set-up, each pass, and shutdown."""

from __future__ import annotations

from typing import Any

from datapipes._core.graph import clone
from datapipes._core.tally import Tally
from reading_service._engine.engine import Engine, Pass
from reading_service._engine.hooks import call_hook
from reading_service._engine.lockstep import Evening
from reading_service._engine.progress import Progress
from reading_service._engine.supply import epoch_seed
from reading_service.interface import ReadingServiceInterface, start_service
from reading_service.seed_generator import SeedGenerator


class Passes:
    """Holds all that needs ending. It knows nothing of the loader, so it can end when that is collected."""

    def __init__(self, pipe: Any, service: ReadingServiceInterface) -> None:
        self._pipe, self._service = pipe, service
        self.service_state: bytes | None = None  # loaded, and not yet given to the service
        self.finished = False
        self._tally, self._evening = Tally(), Evening()
        self._placed: Any = None
        self._engine: Engine | None = None
        self._per_pass = False  # the engine runs a pipe that was changed for one pass
        self._open: Pass | None = None

    def engine(self) -> Engine:
        if self._placed is None:
            state = self.service_state
            self._placed = call_hook(
                lambda pipe: start_service(self._service, pipe, state), clone(self._pipe)
            )
            self.service_state = None
        if self._engine is None:
            self._engine = Engine(self._placed, self._tally, self._evening)
        return self._engine

    def begin(self, seed: int, seed_given: bool, epoch: int, saved: Progress | None) -> Pass:
        engine = self.engine()
        change = self._service.initialize_iteration(SeedGenerator(epoch_seed(seed, epoch)))
        if change is not None or self._per_pass:
            engine.close()
            self._engine = engine = Engine(call_hook(change, clone(self._placed)), self._tally, self._evening)
            self._per_pass = change is not None
        self._open = engine.begin(seed, seed_given, epoch, saved)
        return self._open

    def end(self) -> None:
        this, self._open = self._open, None
        if this is not None:
            this.close()
            self._service.finalize_iteration()

    def restore_service(self, state: bytes | None) -> None:
        """Have the service restored, in place of its set-up, when it is next needed."""
        if state is not None and self._placed is not None:
            self._stop()
            self._placed = self._engine = None
        self.service_state = state

    def _stop(self) -> None:
        try:
            self.end()
        finally:
            if self._engine is not None:
                self._engine.close()
            self._service.finalize()

    def shutdown(self) -> None:
        self.finished = True
        self._stop()
