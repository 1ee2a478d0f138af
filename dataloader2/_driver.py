"""What both loaders share: which epoch it is, how far its pass has come, and the calls that ask for that.

A *pass* is one way through an epoch. A `Driver` holds the pass that the loop last asked for a batch, or else
the `Start` of the coming one. Each loader has a subclass that begins passes and saves their places.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Generic, TypeVar

import torch

from dataloader2.statistics import LoopTimes
from datapipes._core.cursor import END
from datapipes._errors.checks import at_least
from datapipes._threads.profiling import Profile
from datapipes._torch_shim import profiler_enabled

S = TypeVar("S")
P = TypeVar("P", bound="Pass[Any]")
Bookmark = Callable[[], dict[str, Any]]  # writes out the state of the moment at which it was taken


@dataclass(frozen=True, eq=False)
class Start(Generic[S]):
    """Where a pass starts: at the beginning of an epoch, or at what a state has `saved`."""

    epoch: int
    step: int = 0
    saved: S | None = None


class Pass(ABC, Generic[S]):
    """`step` counts the batches of its epoch that are behind it."""

    has_workers = False
    used = False  # a batch was asked for. Trainers call `iter` just to see that they can
    closed = False

    def __init__(self, start: Start[S]) -> None:
        self.start, self.epoch, self.step = start, start.epoch, start.step

    @abstractmethod
    def next(self) -> Any:
        """The next batch, or END."""

    @abstractmethod
    def close(self) -> None:
        """Stop reading. Its place can still be saved."""


class Driver(ABC, Generic[P, S]):
    _empty_resumes = 0  # the passes of this process that a state had left at their very end

    def __init__(self, name: str, profile: Profile) -> None:
        self.current: P | None = None
        self.coming: Start[S] = Start(0)
        self.profile, self.times = profile, LoopTimes()
        self.earlier: deque[tuple[int, Bookmark]] = deque(maxlen=0)  # from before each of the latest reads
        self._loops: set[int] = set()  # that count, at each `iter` since the coming start was set
        self._waiting = f"{name}.wait_for_batch"

    @property
    def epoch(self) -> int:
        return (self.current or self.coming).epoch

    @property
    def step(self) -> int:
        return (self.current or self.coming).step

    @abstractmethod
    def bookmark(self) -> Bookmark:
        """Notes the present place, as cheaply as it can."""

    @abstractmethod
    def load(self, state: Mapping[str, Any]) -> None:
        """Check a state, and make it the coming start."""

    @abstractmethod
    def abandon(self) -> None:
        """Have the next pass leave an epoch that is begun, here or by the run that saved the loaded state."""

    def move_to(self, start: Start[S]) -> None:
        self.current, self.coming, self._loops = None, start, set()

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.move_to(Start(epoch))

    def open_loop(self) -> None:
        self._loops.add(Driver._empty_resumes)

    def forget_loops(self) -> None:
        self._loops.clear()

    def check_loop(self) -> None:
        """An unread loop spends no epoch. But that of a `zip` whose first loader had ended was meant to."""
        if self.coming.step and len(self._loops) > 1:
            epoch = self.coming.epoch
            raise RuntimeError(
                f"The loader stands at step {self.coming.step} of epoch {epoch}, and an earlier loop over it "
                "read nothing, as in zip() with a loader that had ended. So this loop may mean the rest of "
                f"that epoch, or epoch {epoch + 1}. Call loader.set_epoch(epoch) right before each loop."
            )

    def leave_used_pass(self) -> None:
        """Before a pass begins. One that nobody asked for a batch has not spent its epoch."""
        if self.current is not None and self.current.used:
            self.move_to(Start(self.current.epoch + 1))

    def use(self, this: P) -> None:
        """The state follows the pass that was last asked, unless a loaded state waits for its own."""
        if self.coming.saved is None or this.start is self.coming:
            self.current, self.coming, this.used = this, Start(this.epoch), True

    def finish(self, this: P) -> None:
        this.close()
        if this is self.current:
            self.move_to(Start(this.epoch + 1))

    def next(self, this: P) -> Any:
        """The next batch of a pass, or END."""
        asked = perf_counter()
        if this is not self.current or not this.used:
            self.use(this)
        if self.earlier.maxlen:
            self.earlier.append((self.step, self.bookmark()))
        read = this.next
        if self.profile.on:
            read = functools.partial(self.profile.call, read, only_waits=this.has_workers)
        if profiler_enabled():
            with torch.profiler.record_function(self._waiting):
                batch = read()
        else:
            batch = read()
        if batch is END:
            Driver._empty_resumes += 0 < this.start.step == this.step
            self.finish(this)
        else:
            self.times.delivered(asked)
        return batch

    def state(self, step: int | None) -> dict[str, Any]:
        if step is None or step == self.step:
            return self.bookmark()()
        for kept, bookmark in reversed(self.earlier):
            if kept == step:
                return bookmark()
        raise ValueError(
            f"The loader is at step {self.step} of epoch {self.epoch}, and has kept no state of step "
            f"{step!r}. Before the loop, call loader.keep_states(n) with the number of batches that are read "
            "ahead of it."
        )


def length_or_none(value: Any) -> int | None:
    """Samplers, and so loaders, say that they have none with any kind of error."""
    try:
        return len(value)
    except Exception:
        return None


class Loader:
    """The calls that `DataLoader` and `DataLoader2` share, and all that a trainer needs of either."""

    _driver: Driver[Any, Any]

    is_padding = False
    """Whether the last batch only repeats an earlier one, under `uneven="pad"`."""
    draws_globally = False
    """Whether the order follows the global generators, as that of `DataLoader` does."""

    @property
    def epoch(self) -> int:
        """The number of the current pass, or of the coming one."""
        return self._driver.epoch

    @property
    def step(self) -> int:
        """How many batches of that epoch are behind. After a resume, a progress bar starts here."""
        return self._driver.step

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass epoch `epoch`. A loaded position in that epoch is kept, and any other dropped.

        `DataLoader` also tells the samplers and the dataset that have a `set_epoch`.
        """
        self._driver.set_epoch(at_least(0, "epoch", epoch))
        self._driver.forget_loops()

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """The position after the last batch received. It reads nothing and sends no message.

        Args:
            step: the position after so many batches of the epoch instead; see `keep_states`.
        """
        return self._driver.state(step)

    def keep_states(self, count: int) -> None:
        """Let `state_dict(step=)` go back by up to `count` batches, for a wrapper that reads so far ahead.

        >>> from dataloader2 import DataLoader
        >>> loader = DataLoader(range(4), batch_size=None)
        >>> loader.keep_states(1)
        >>> batches = iter(loader)
        >>> trained_on, read_ahead = next(batches), next(batches)
        >>> loader.load_state_dict(loader.state_dict(step=1))
        >>> list(loader)
        [1, 2, 3]
        """
        self._driver.earlier = deque(self._driver.earlier, at_least(0, "count", count))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next pass continue from a state. A damaged one, or another loader's, is refused."""
        self._driver.load(state_dict)
        self._driver.earlier.clear()

    def abandon_pass(self) -> None:
        """Have the next loop start a new epoch if this one is begun, here or in a loaded state."""
        self._driver.abandon()

    def use_global_generators(self) -> None:
        """After a load, draw from the global generators as they are, and not from the state's copies.

        Call it if you restore those generators yourself, from a later moment than that of the state.
        `DataLoader2` draws from none, so there it does nothing.
        """

    def profile(self, on: bool = True) -> None:
        """Start or stop sampling the workers' stacks, so that `stats()` shows the lines that take the time.

        It may be called at any moment, also inside the loop, and changes no batch.
        """
        self._driver.profile.on = on
