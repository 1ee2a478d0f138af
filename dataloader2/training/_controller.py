"""The settings, the memory and the decisions of an adaptive batch size.

Everything that is saved is the same on all ranks at all times: it changes only by numbers that all
ranks know, or by rank 0's broadcast. Only the timings since the last decision are a rank's own.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dataloader2.training._noise import NoiseAverage, Reading
from dataloader2.training._planning import LR_RULES, BatchPlan, Layout, Shape, StepTimes, gain, search
from dataloader2.training._replicas import Replicas
from datapipes._errors.checks import at_least

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Settings:
    """The user's choices, which must be the same on all ranks."""

    base_batch_size: int
    max_batch_size: int
    micro_batch_range: tuple[int, int]
    lr_rule: str
    decide_every: int
    smoothing: float
    schedule: dict[int, int] | None

    def __post_init__(self) -> None:
        if self.micro_batch_range[0] > self.micro_batch_range[1]:
            raise ValueError(f"micro_batch_range must be (smallest, largest), got {self.micro_batch_range}")
        if (largest := max([self.base_batch_size, *(self.schedule or {}).values()])) > self.max_batch_size:
            source = "base_batch_size" if largest == self.base_batch_size else "a size in the schedule"
            raise ValueError(f"max_batch_size={self.max_batch_size} must be at least {largest}, {source}")
        if self.lr_rule not in LR_RULES:
            raise ValueError(f"lr_rule must be one of {['auto', *LR_RULES]}, got {self.lr_rule!r}")
        if not 0 <= self.smoothing < 1:
            raise ValueError(f"smoothing must be at least 0 and below 1, got {self.smoothing!r}")


class Controller:
    """Holds the plan and what it is chosen from."""

    def __init__(self, settings: Settings, replicas: Replicas) -> None:
        self.settings = settings
        self.plan: BatchPlan | None = None
        self.noise = NoiseAverage()
        self.steps = 0
        self.progress = 0.0
        self.chunk = 0
        # The size last chosen. The plan is as near to it as the chunks and ranks of this pass allow.
        self.wanted = settings.base_batch_size
        self._replicas = replicas
        self._times = StepTimes()
        self._window: list[tuple[float, float]] = []
        self._decided_at = 0
        self._layout = self._make_layout(1)
        if not self._layout.feasible:
            raise self._infeasible("")

    def begin_pass(self, first_chunk: int) -> None:
        """Fit the plan to a pass whose first batch has ``first_chunk`` samples."""
        layout = self._make_layout(first_chunk)
        if not layout.feasible and first_chunk < self.chunk:  # A resumed pass may have only its short end.
            layout = self._make_layout(self.chunk)
        if not layout.feasible:
            raise self._infeasible(f" made of the loader's batches of {first_chunk}")
        if layout != self._layout or layout.chunk != self.chunk:
            self._layout, self.chunk = layout, layout.chunk
        elif self.plan is not None and self._is_allowed(self.plan):
            return
        self._adopt(self._replicas.ask_first(self._plan_for_wanted))

    @property
    def due(self) -> bool:
        """Whether to decide before the next step. It follows from the step count alone."""
        if self.steps == self._decided_at:
            return False
        return self.steps % self.settings.decide_every == 0 or self.steps in (self.settings.schedule or ())

    def decide(self, readings: list[Reading]) -> None:
        """Take in the steps since the last decision, and adopt rank 0's choice."""
        for reading in readings:
            self.noise.add(reading, self.settings.smoothing)
        choice, timings = self._replicas.ask_first(lambda: (self._choose(), self._times.rows()))
        self._times = StepTimes(timings)
        self._decided_at = self.steps
        self._adopt(choice)

    def count_step(self, batch_size: int) -> None:
        """Count a finished step."""
        self.steps += 1
        if batch_size:
            self.progress += gain(batch_size, self.settings.base_batch_size, self.noise.scale)

    def time_step(self, waiting: float, working: float) -> None:
        """Record the seconds that a whole step waited for data, and those it spent on the rest."""
        self._window.append((waiting, working))

    def lr_factor(self, batch_size: int) -> float:
        """Return the factor for a step of ``batch_size``."""
        base = self.settings.base_batch_size
        return LR_RULES[self.settings.lr_rule](batch_size / base, gain(batch_size, base, self.noise.scale))

    def _choose(self) -> tuple[BatchPlan, int]:
        assert self.plan is not None
        if self.settings.schedule is not None:
            return self._plan_for_wanted()
        shape = Shape(self.plan.micro_batch_size, self.plan.accumulation_steps)
        if self._window:
            # Waits come in bursts, so they need the mean. The median of the rest leaves out the rare
            # step in which the loop also validates or saves.
            waiting, working = zip(*self._window, strict=True)
            seconds = statistics.fmean(waiting) + statistics.median(working)
            if not 0 <= seconds < math.inf:
                raise ValueError(f"The clock says that a step took {seconds} s; pass a monotonic one")
            if seconds > 0:
                self._times.add(shape, seconds)
                if self.noise.scale is not None:
                    shape = search(self._layout, shape, self._times.fit(shape), self.noise.scale)
        plan = self._plan_for(shape)
        return plan, self.wanted if plan.batch_size == self.plan.batch_size else plan.batch_size

    def _plan_for_wanted(self) -> tuple[BatchPlan, int]:
        wanted, schedule = self.wanted, self.settings.schedule
        if schedule is not None:
            begun = [step for step in schedule if step <= self.steps]
            wanted = schedule[max(begun)] if begun else self.settings.base_batch_size
        split = self._layout.split and wanted > self.settings.base_batch_size
        return self._plan_for(self._layout.nearest(wanted, split)), wanted

    def _plan_for(self, shape: Shape) -> BatchPlan:
        size = self._layout.size(shape)
        return BatchPlan(shape.micro, shape.passes, size, self.lr_factor(size))

    def _adopt(self, choice: tuple[BatchPlan, int]) -> None:
        self.plan, self.wanted = choice
        self._window.clear()

    def _is_allowed(self, plan: BatchPlan) -> bool:
        """Check a plan that may have been saved under other settings or on other ranks."""
        layout, shape = self._layout, Shape(plan.micro_batch_size, plan.accumulation_steps)
        return (
            self.settings.schedule is None
            and plan == self._plan_for(shape)
            and layout.micro_range[0] <= shape.micro <= layout.micro_range[1]
            and layout.smallest <= plan.batch_size <= layout.largest
        )

    def _make_layout(self, chunk: int) -> Layout:
        settings = self.settings
        adapts = settings.schedule is None
        needs_noise = adapts or settings.lr_rule in ("adascale", "adamscale")
        return Layout(
            chunk=chunk,
            replicas=self._replicas.count,
            micro_range=settings.micro_batch_range,
            smallest=settings.base_batch_size if adapts else 1,
            largest=settings.max_batch_size,
            split=needs_noise and self._replicas.count == 1,
        )

    def _infeasible(self, made_of: str) -> ValueError:
        layout = self._layout
        fix = "Widen the bounds" + (
            ", or batch the pipeline by a divisor of a size in that range" * bool(made_of)
        )
        return ValueError(
            f"No batch size from {layout.smallest} to {layout.largest} divides among {layout.replicas} "
            f"rank(s) into micro-batches{made_of} within micro_batch_range={layout.micro_range}. {fix}."
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the state. Its keys are fixed and its tuples opaque, as distributed checkpoints need."""
        return {
            "version": _FORMAT_VERSION,
            "base_batch_size": self.settings.base_batch_size,
            "replicas": self._replicas.count,
            "steps": self.steps,
            "progress": self.progress,
            "chunk": self.chunk,
            "wanted": self.wanted,
            "plan": dataclasses.astuple(self.plan) if self.plan else (),
            "noise": dataclasses.astuple(self.noise),
            "timings": self._times.rows(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a state, or raise and change nothing."""
        if not isinstance(state, Mapping) or state.keys() != self.state_dict().keys():
            found = list(state) if isinstance(state, Mapping) else type(state).__name__
            if not isinstance(state, Mapping) or state.get("version", _FORMAT_VERSION) == _FORMAT_VERSION:
                raise ValueError(f"Expected what AdaptiveBatchSize.state_dict() returns, got {found}")
        if state["version"] != _FORMAT_VERSION:
            raise ValueError(
                f"The state has format version {state['version']!r} and this release reads "
                f"{_FORMAT_VERSION}. Load it with the release that saved it."
            )
        if state["base_batch_size"] != self.settings.base_batch_size:
            raise ValueError(
                f"The state was saved with base_batch_size={state['base_batch_size']!r}, not "
                f"{self.settings.base_batch_size}. The learning rate and progress refer to it; pass the same."
            )
        try:
            steps, chunk = (at_least(0, key, state[key]) for key in ("steps", "chunk"))
            wanted = at_least(1, "wanted", state["wanted"])
            progress = _finite(state["progress"])
            signal, noise, weight, lagged = state["noise"]
            average = NoiseAverage(_finite(signal), _finite(noise), _finite(weight), bool(lagged))
            plan = None
            if state["plan"]:
                micro, passes, size = (at_least(1, "plan", number) for number in state["plan"][:-1])
                plan = BatchPlan(micro, passes, size, _finite(state["plan"][-1]))
            times = StepTimes(state["timings"])
            if not all(_finite(number) > 0 for row in times.rows() for number in row):
                raise ValueError(f"timings must be positive, got {state['timings']!r}")
        except (TypeError, ValueError) as error:
            raise ValueError(f"The state is damaged ({error}). Load an earlier checkpoint.") from error
        self.steps, self.progress, self.chunk, self.wanted = steps, progress, chunk, wanted
        self.plan, self.noise = plan, average
        self._times = times if state["replicas"] == self._replicas.count else StepTimes()
        self._layout = self._make_layout(max(chunk, 1))
        self._decided_at = 0
        self._window.clear()


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"expected a finite number, got {value!r}")
    return float(value)
