"""A batch size that follows the gradient noise scale: the public class and its loop over a loader.

Invariants:

- Nothing is read ahead of the step being handed out, so between steps the loader's own state says
  exactly what has been trained on.
- A step's chunks are all read before its first forward pass. Ranks get equally many chunks, so they
  agree on the number of micro-batches, in the last step too.
- Whether ranks communicate never depends on a clock or on a value that only one of them knows.
"""

from __future__ import annotations

import functools
import itertools
import time
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from dataloader2.training._chunks import count_samples, join_chunks
from dataloader2.training._controller import Controller, Settings
from dataloader2.training._noise import GradientMeter
from dataloader2.training._planning import BatchPlan
from dataloader2.training._replicas import Replicas
from dataloader2.training._step import RateScaler, Step
from datapipes._errors.checks import at_least


class AdaptiveBatchSize:
    """Choose the batch size with the most training progress per second, and scale the rate to match.

    The loader's batches are chunks: micro-batches are joined from them, and steps are accumulated from
    micro-batches. The loss must be a mean over independently drawn samples.

    Args:
        model: The model; with several ranks, its ``DistributedDataParallel`` wrapper.
        optimizer: Its optimizer, with the learning rate tuned for ``base_batch_size``.
        base_batch_size: Samples per step over all ranks at the start. Adaptation never goes below it.
        max_batch_size: The most samples per step over all ranks.
        micro_batch_range: The fewest and most samples per forward pass on one rank. Memory is not
            probed, so the most must fit.
        lr_rule: ``"adascale"``, ``"adamscale"`` (its square root), ``"sqrt"``, ``"linear"`` or
            ``"none"``. ``"auto"`` is ``"adamscale"`` for an optimizer with an ``eps`` option, such as
            Adam, and otherwise ``"adascale"``.
        decide_every: Optimizer steps between decisions.
        schedule: ``{first step: batch size}``, to follow instead of adapting.
        scaler: The ``GradScaler``, if the loss is scaled.
        smoothing: How much of the noise statistics each step keeps. 0.98 remembers about 50 steps.
        clock: Returns seconds. Only rank 0's is used.

    >>> model = torch.nn.Linear(3, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    >>> adapt = AdaptiveBatchSize(model, optimizer, 4, 16, (4, 8), schedule={2: 16})
    >>> for step in adapt.steps(torch.ones(28, 3).split(4)):
    ...     optimizer.zero_grad()
    ...     for batch in step:
    ...         (model(batch).square().mean() * step.weight).backward()
    ...     optimizer.step()
    ...     print(step.batch_size, end=";")
    4;4;16;4;
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        base_batch_size: int,
        max_batch_size: int,
        micro_batch_range: tuple[int, int],
        *,
        lr_rule: str = "auto",
        decide_every: int = 50,
        schedule: Mapping[int, int] | None = None,
        scaler: torch.amp.GradScaler | None = None,
        smoothing: float = 0.98,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}. "
                "If that wraps one, pass the inner optimizer."
            )
        if not isinstance(micro_batch_range, Sequence) or len(micro_batch_range) != 2:
            raise TypeError(f"micro_batch_range must be (smallest, largest), got {micro_batch_range!r}")
        if schedule is not None:
            if not isinstance(schedule, Mapping):
                raise TypeError(f"schedule must be a dict of {{first step: batch size}}, got {schedule!r}")
            schedule = {
                at_least(0, "a step in the schedule", step): at_least(1, "a size in the schedule", size)
                for step, size in schedule.items()
            }
        if lr_rule == "auto":
            lr_rule = "adamscale" if "eps" in optimizer.param_groups[0] else "adascale"
        low, high = (at_least(1, "each end of micro_batch_range", end) for end in micro_batch_range)
        settings = Settings(
            base_batch_size=at_least(1, "base_batch_size", base_batch_size),
            max_batch_size=at_least(1, "max_batch_size", max_batch_size),
            micro_batch_range=(low, high),
            lr_rule=lr_rule,
            decide_every=at_least(1, "decide_every", decide_every),
            smoothing=float(smoothing),
            schedule=schedule,
        )
        self._optimizer = optimizer
        params = self._trainable()
        if set(params).isdisjoint(model.parameters()):
            raise ValueError(
                "The optimizer trains none of the model's parameters; pass the model's optimizer"
            )
        self._device = params[0].device
        self._clock = clock
        self._replicas = Replicas(model, self._device)
        self._meter = GradientMeter(self._device, self._replicas.count, scaler)
        self._controller = Controller(settings, self._replicas)
        self._step: Step | None = None
        self._resumed = False
        # Weak, so that leaving the loop early closes the pass and removes its hooks.
        self._pass: Callable[[], Generator[Step, None, None] | None] = lambda: None

    @property
    def plan(self) -> BatchPlan:
        """The present plan, the same on all ranks. Reading it never searches and never communicates."""
        if self._controller.plan is None:
            raise RuntimeError(
                "There is no plan before the first batch. Read it inside `for step in adapt.steps(loader):`"
            )
        return self._controller.plan

    @property
    def noise_scale(self) -> float | None:
        """The gradient noise scale in samples as of the last decision, or None before there is one.

        It is infinite while the noise hides the gradient altogether.
        """
        return self._controller.noise.scale

    @property
    def progress(self) -> float:
        """How many steps of ``base_batch_size`` the training so far is worth. Base rate schedules on it."""
        return self._controller.progress

    def steps(
        self,
        loader: Iterable[Any],
        *,
        join: Callable[[list[Any]], Any] = join_chunks,
        count: Callable[[Any], int] = count_samples,
    ) -> Iterator[Step]:
        """Make one pass over ``loader``, yielding a ``Step`` per optimizer step. Only this decides.

        All ranks must call it, with loaders of equally many batches. The first batch sets the chunk
        size. For batches that are not tensors, arrays or lists of strings in nested containers, pass
        ``join`` (from a list of batches to one) and ``count`` (from a batch to its number of samples).
        A pass that is still open is closed.
        """
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(f"loader must be an iterable of batches, got {type(loader).__name__}")
        self._close_pass()
        steps = self._run(loader, join, count)
        self._pass = weakref.ref(steps)
        return steps

    def state_dict(self) -> dict[str, Any]:
        """Return the state in plain numbers, the same on all ranks, without communicating.

        Take it after ``optimizer.step()``, together with the loader's. Measurements since the last
        decision are not part of it.
        """
        if self._step is not None:
            self._step._require_finished("take a state")
        return self._controller.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from a state. Call it on all ranks.

        On another number of ranks or chunk size, the first step moves to the nearest size that fits.
        """
        self._controller.load_state_dict(state_dict)
        self._close_pass()
        self._meter.take_readings(lambda notes: notes)
        self._resumed = True

    def _run(
        self, loader: Iterable[Any], join: Callable[[list[Any]], Any], count: Callable[[Any], int]
    ) -> Generator[Step, None, None]:
        controller = self._controller
        chunks = ((chunk, at_least(0, "count(batch)", count(chunk))) for chunk in loader)
        ahead = list(itertools.islice(chunks, 1))
        chunk_size, remaining = self._agree_on_pass(loader, [size for _, size in ahead])
        self._resumed = False
        if not ahead:
            return
        controller.begin_pass(chunk_size)
        with ExitStack() as cleanup:
            cleanup.callback(setattr, self, "_step", None)
            self._meter.attach(self._trainable(), cleanup)
            rates = RateScaler(self._optimizer, cleanup)
            last_shape = None
            while True:
                if controller.due:
                    controller.decide(self._meter.take_readings(self._replicas.average))
                plan = self.plan
                shape = plan.micro_batch_size, plan.accumulation_steps
                if shape != last_shape:
                    self._meter.forget_previous()
                needed = plan.micro_batch_size * plan.accumulation_steps // controller.chunk
                started = self._now()
                taken, ahead = ahead + list(itertools.islice(chunks, needed - len(ahead))), []
                fetched = self._clock()
                remaining -= len(taken)
                step = self._make_step(taken, join, may_be_last=remaining <= 0 or len(taken) < needed)
                if step is None:
                    return
                ended = len(taken) < needed
                del taken
                self._step = step
                rates.follow(step)
                yield step
                step._require_finished("start the next step")
                if ended:
                    return
                # The first step of a pass or of a shape pays for starting workers and warming caches.
                if shape == last_shape and step.batch_size == plan.batch_size:
                    controller.time_step(fetched - started, self._now() - fetched)
                last_shape = shape

    def _agree_on_pass(self, loader: Any, first: list[int]) -> tuple[int, int]:
        """Return the chunk size, and how many chunks the pass has (0 if that is not known)."""
        try:
            length = len(loader) if first else 0
        except (TypeError, NotImplementedError):
            length = -1
        controller = self._controller
        facts = {**vars(controller.settings), "the steps done": controller.steps, "len(loader)": length}
        reports = self._replicas.gather((facts, first, self._resumed))
        for name in facts:
            values = [report[0][name] for report in reports]
            if any(value != values[0] for value in values):
                raise ValueError(
                    f"The ranks disagree about {name}: {values}. Give them all the same arguments, the same "
                    "state and equally many batches, as DistributedReadingService does by default."
                )
        size = max((size for _, sizes, _ in reports for size in sizes), default=1)
        resumed = any(report[2] for report in reports)
        return at_least(1, "the size of the first batch", size), 0 if resumed else max(length, 0)

    def _make_step(
        self, taken: list[tuple[Any, int]], join: Callable[[list[Any]], Any], may_be_last: bool
    ) -> Step | None:
        controller, replicas, plan = self._controller, self._replicas, self.plan
        sizes = [size for _, size in taken]
        if max(sizes, default=0) > controller.chunk:
            raise ValueError(
                f"A batch has {max(sizes)} samples but the first had {controller.chunk}. Only the last "
                "batches may differ, by being shorter: filter before .batch(n), not after it."
            )
        # A rank cannot see that another's last batch is short, so they add up wherever that may be.
        total = plan.batch_size
        if may_be_last or replicas.count == 1:
            total, chunks, squares = replicas.add_up([sum(sizes), len(sizes), len(sizes) ** 2])
            if chunks**2 != squares * replicas.count:  # Equal only if all the counts are.
                raise ValueError(
                    "The loader ended earlier on some ranks than on others. Give them equally many "
                    'batches, as DistributedReadingService does with uneven="drop" or "pad".'
                )
        if not taken:
            return None
        whole = total == plan.batch_size == sum(sizes) * replicas.count
        if whole and controller.settings.schedule is not None and total != controller.wanted:
            warnings.warn(
                f"The schedule asks for {controller.wanted} samples per step; the nearest size that batches "
                f"of {controller.chunk} on {replicas.count} rank(s) make within the bounds is {total}.",
                stacklevel=3,
            )
        factor = plan.lr_factor
        if total < plan.batch_size:  # The plan's rate is too high for a few samples; the base rate is usual.
            factor = controller.lr_factor(
                max(total, min(plan.batch_size, controller.settings.base_batch_size))
            )
        each = plan.micro_batch_size // controller.chunk
        micro_batches = [
            ([chunk for chunk, _ in taken[start : start + each]], sum(sizes[start : start + each]))
            for start in range(0, len(taken), each)
        ]
        on_end = functools.partial(self._end_step, total, whole)
        return Step(micro_batches, total, factor, join, replicas, self._meter, on_end)

    def _end_step(self, batch_size: int, whole: bool, trained: bool) -> None:
        self._meter.end_step(batch_size, usable=whole and trained)
        self._controller.count_step(batch_size)

    def _now(self) -> float:
        if self._device.type != "cpu" and self._controller.settings.schedule is None:
            torch.accelerator.synchronize(self._device)  # Or the clock would time only the launches.
        return self._clock()

    def _trainable(self) -> list[torch.Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"] if p.requires_grad]

    def _close_pass(self) -> None:
        if (steps := self._pass()) is not None:
            steps.close()
