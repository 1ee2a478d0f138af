"""One optimizer step as the training loop sees it: its micro-batches, their weights and its rate."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from dataloader2.training._noise import GradientMeter
from dataloader2.training._replicas import Replicas

_LOOP = "`for batch in step: (loss_fn(model, batch) * step.weight).backward()`"


class Step:
    """The micro-batches of one optimizer step, from ``AdaptiveBatchSize.steps``. Iterate it once, fully.

    Under DDP, all but the last micro-batch run under ``no_sync``.

    Attributes:
        batch_size: The samples in this step over all ranks. The last step of a pass may have fewer
            than planned.
        lr_factor: The plan's factor, or that for the smaller size in such a step.
    """

    def __init__(
        self,
        micro_batches: list[tuple[list[Any], int]],
        batch_size: int,
        lr_factor: float,
        join: Callable[[list[Any]], Any],
        replicas: Replicas,
        meter: GradientMeter,
        on_end: Callable[[bool], None],
    ) -> None:
        self.batch_size = batch_size
        self.lr_factor = lr_factor
        self._micro_batches = micro_batches
        self._join = join
        self._replicas = replicas
        self._meter = meter
        self._on_end = on_end
        self._weight: float | None = None
        self._weight_was_read = False
        self._started = False
        self._finished = False
        self._context = ExitStack()

    @property
    def weight(self) -> float:
        """What to multiply the present micro-batch's mean loss by, for the mean over the whole step."""
        if self._weight is None:
            raise RuntimeError(f"step.weight belongs to a micro-batch. Read it inside the loop: {_LOOP}")
        self._weight_was_read = True
        return self._weight

    def __iter__(self) -> Iterator[Any]:
        if self._started:
            raise RuntimeError(
                "A step can be iterated once, inside its own turn of `for step in adapt.steps(loader):`"
            )
        self._started = True
        return self._run()

    def _run(self) -> Generator[Any, None, None]:
        self._meter.begin_step(len(self._micro_batches))
        trained = True
        while self._micro_batches:
            chunks, samples = self._micro_batches.pop(0)
            batch = self._join(chunks)
            del chunks  # Lets the loader reuse their memory.
            self._weight = samples * self._replicas.count / self.batch_size if samples else 0.0
            self._weight_was_read = False
            with self._context:
                self._context.enter_context(
                    self._replicas.no_sync() if self._micro_batches else nullcontext()
                )
                yield batch
            if self._weight is None:
                raise RuntimeError("This step's pass has ended. Use `for step in adapt.steps(loader):`")
            self._weight = None
            if not self._meter.end_micro_batch():
                trained = False
            elif not self._weight_was_read:
                raise RuntimeError(f"The loss was not multiplied by step.weight. Write {_LOOP}")
        self._finished = True
        self._on_end(trained)

    def _require_finished(self, action: str) -> None:
        if not self._finished:
            raise RuntimeError(
                f"Cannot {action} while micro-batches of this step are unused. First run to its end {_LOOP}"
            )

    def _expire(self) -> None:
        """Leave ``no_sync``, even if a traceback keeps the iterator alive, and refuse further use."""
        self._context.close()
        self._started, self._weight, self._micro_batches = True, None, []


class RateScaler:
    """Multiplies the learning rates during ``optimizer.step()`` only, so schedulers see the base rates."""

    def __init__(self, optimizer: torch.optim.Optimizer, cleanup: ExitStack) -> None:
        self._step: Step | None = None
        self._rates: list[tuple[dict[str, Any], Any]] = []
        self._depth = 0  # The hooks fire twice when a subclass's step calls its parent's.
        cleanup.callback(self.follow, None)
        cleanup.callback(optimizer.register_step_pre_hook(self._before).remove)
        cleanup.callback(optimizer.register_step_post_hook(self._after).remove)

    def follow(self, step: Step | None) -> None:
        """Use the factor of ``step`` from now on, and undo what a failed ``optimizer.step()`` left."""
        self._restore()
        if self._step is not None:
            self._step._expire()
        self._step = step

    def _before(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        step = self._step
        if step is None:
            return
        if step._started:  # If not, a closure may be about to run it.
            step._require_finished("call optimizer.step()")
        self._depth += 1
        if self._depth == 1 and step.lr_factor != 1:
            self._rates = [(group, group["lr"]) for group in optimizer.param_groups]
            for group, rate in self._rates:
                group["lr"] = rate * step.lr_factor

    def _after(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if self._depth <= 0:
            self._restore()

    def _restore(self) -> None:
        for group, rate in self._rates:
            group["lr"] = rate
        self._rates, self._depth = [], 0
