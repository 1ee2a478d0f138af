"""The driver of `DataLoader2`: one pass at a time, under one seed, and the way of its state."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from dataloader2 import _state
from dataloader2._driver import Bookmark, Driver, Pass, Start
from dataloader2._passes import Passes
from datapipes._core.cursor import END
from datapipes._core.position import Position
from datapipes._random.seeds import draw_seed
from datapipes._state.refusal import StateRefused
from reading_service._engine.epoch_pass import EpochPass
from reading_service._ranks.progress import Progress
from reading_service.interface import ReadingServiceInterface, checkpoint_of


class PipePass(Pass[Progress]):
    """Without `running`, it stands for a pass that a saved run had begun. An error closes it."""

    def __init__(self, start: Start[Progress], passes: Passes, running: EpochPass | None) -> None:
        super().__init__(start)
        self._passes, self._running = passes, running
        self.closed = running is None
        self.has_workers = running is not None and passes.engine().worker_count > 0
        self.is_padding = False
        self.progress = start.saved  # of which only the positions change in a pass
        self.positions: Callable[[], list[Position]] | None = None  # after the last batch, if it gave any

    def next(self) -> Any:
        running = self._running
        assert running is not None
        try:
            try:
                output, self.positions, self.is_padding = next(running.steps)
            finally:
                running.release()
        except StopIteration:
            return END
        except BaseException:
            running.release()  # again, since Ctrl-C may have landed in the first call
            self.close()  # the state stays at the last batch delivered
            raise
        self.progress = running.start
        self.step += 1
        return output

    def close(self) -> None:
        if not self.closed:
            self.closed, self._running = True, None
            self._passes.end()

    def here(self) -> Start[Progress]:
        if self.positions is None or self.progress is None:
            return self.start
        return Start(self.epoch, self.step, replace(self.progress, positions=self.positions()))


class PipeDriver(Driver[PipePass, Progress]):
    def __init__(self, passes: Passes, service: ReadingServiceInterface, seed: int | None) -> None:
        super().__init__("DataLoader2", passes.profile)
        self.passes, self._service = passes, service
        self.seed, self.seed_given = draw_seed() if seed is None else seed, seed is not None
        self.loaded: Start[Progress] | None = None  # in this epoch
        self.iterator_id = 0  # of the one iterator that may read
        self.sought = False  # the next batch comes from where `seek` went, whichever iterator asks
        self._encoder: _state.Encoder | None = None

    @property
    def running(self) -> PipePass | None:
        return None if self.current is None or self.current.closed else self.current

    @property
    def progress(self) -> Progress | None:
        """What the present or coming pass keeps to, unless that is as for a fresh epoch."""
        return self.coming.saved if self.current is None else self.current.progress

    def here(self) -> Start[Progress]:
        return self.coming if self.current is None else self.current.here()

    def move_to(self, start: Start[Progress]) -> None:
        if (running := self.running) is not None:
            self.iterator_id += 1
            running.close()
        if start.epoch != self.epoch:
            self.passes.leave_epoch()
        super().move_to(start)
        self.loaded, self.sought = None, False

    def finish(self, this: PipePass) -> None:
        self.move_to(Start(this.epoch + 1))

    def leave_used_pass(self) -> None:
        if not self.sought:
            super().leave_used_pass()

    def abandon(self) -> None:
        if self.current is None and self.coming.saved is not None:
            self.use(PipePass(self.coming, self.passes, None))

    def reseed(self, seed: int) -> None:
        if seed != self.seed or self.loaded is not self.coming:
            self.move_to(Start(0))
            self.passes.leave_epoch()
        self.seed, self.seed_given = seed, True

    def begin(self) -> int:
        """Start a pass, in place of any that has begun, and return its iterator's id."""
        self.leave_used_pass()
        self.iterator_id += 1
        if self.running is None:  # else `seek` has read up to here
            start = self.coming
            running = self.passes.begin(self.seed, self.seed_given, start.epoch, start.saved)
            self.seed = running.seed
            self.use(PipePass(start, self.passes, running))
        self.sought = False
        self.times.start_pass()
        return self.iterator_id

    def bookmark(self) -> Bookmark:
        progress, service = self.progress, self.passes.service_state
        positions = None if progress is None else progress.positions
        if self.current is not None and self.current.positions is not None:
            positions = self.current.positions()
        record = self.passes.record() if progress is None else progress.record
        parts = record, self.seed, self.epoch, progress, self.passes.memory()
        if self._encoder is None or not all(map(operator.is_, parts, self._encoder.made_from)):
            self._encoder = _state.Encoder(*parts)
        service = checkpoint_of(self._service) if service is None else service
        return functools.partial(self._encoder.encode, positions, self.step, service)

    def load(self, state: Mapping[str, Any]) -> None:
        saved = _state.decode(state)
        try:
            self.passes.check(saved)
        except StateRefused as error:
            coming = saved.epoch + (saved.progress is not None)
            calls = f"loader.seed({saved.seed}); loader.set_epoch({coming})"
            error.way_on = f"or start the next epoch without the state: {calls}"
            raise
        self.move_to(Start(saved.epoch, saved.step, saved.progress))
        self.seed, self.seed_given, self.loaded = saved.seed, True, self.coming
        self.passes.load(saved)
