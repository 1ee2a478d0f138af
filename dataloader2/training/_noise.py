"""The gradient noise scale (McCandlish et al., 2018), estimated from the gradients of training itself.

A step has n micro-batches over all ranks, and M samples. With L the mean of their squared gradient
norms and T the squared norm of their mean gradient, these are unbiased:

    signal = (n T - L) / (n - 1)     the squared norm of the true gradient
    noise  = (L - T) M / (n - 1)     the trace of the per-sample covariance

Both are linear in L. So each rank notes its own (L, T) at every step, on the device and without
waiting for it, and the ranks average their notes only at a decision. A step that is unusable on one
rank is noted as NaN, which the average carries to all of them.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class Reading(NamedTuple):
    """What one step showed. ``lagged`` marks a reading that compares two steps, which biases it."""

    mean_square: float
    square_of_mean: float
    parts: int
    batch_size: int
    lagged: bool


@dataclass
class NoiseAverage:
    """Running averages of signal and noise. Their ratio is taken, and clamped, only on reading.

    They age per step, whatever its size. The signal of early training is orders of magnitude above that
    of later steps, so a long memory would hold the estimate down long after the truth has risen.
    """

    signal: float = 0.0
    noise: float = 0.0
    weight: float = 0.0
    lagged: bool = False

    def add(self, reading: Reading, keep: float) -> None:
        """Blend in a reading, keeping the share ``keep`` of the past."""
        mean_square, square_of_mean, parts, batch_size, lagged = reading
        if self.lagged and not lagged:
            self.signal = self.noise = self.weight = 0.0
        self.lagged = lagged
        samples = 2 * batch_size if lagged else batch_size
        self.signal = keep * self.signal + (1 - keep) * (parts * square_of_mean - mean_square) / (parts - 1)
        self.noise = keep * self.noise + (1 - keep) * (mean_square - square_of_mean) * samples / (parts - 1)
        self.weight = keep * self.weight + (1 - keep)

    @property
    def scale(self) -> float | None:
        """The noise scale in samples: None before any reading, and infinite while no signal shows."""
        if not self.weight:
            return None
        if self.noise <= 0:
            return 0.0
        return self.noise / self.signal if self.signal > 0 else math.inf


class GradientMeter:
    """Takes one note per step from the gradients, while it is attached to the parameters."""

    def __init__(self, device: torch.device, replicas: int, scaler: Any) -> None:
        self._device = device
        self._replicas = replicas
        self._scaler = scaler
        self._params: list[torch.Tensor] = []
        self._notes: list[tuple[torch.Tensor, int, int, bool]] = []
        self._parts = 0
        self._seen: set[int] = set()
        self._squares: list[torch.Tensor] = []
        self._previous: tuple[dict[int, torch.Tensor], torch.Tensor, Any] | None = None

    def attach(self, params: list[torch.Tensor], cleanup: ExitStack) -> None:
        """Watch ``params`` until ``cleanup`` closes."""
        self._params = params
        cleanup.callback(self._detach)
        for index, param in enumerate(params):
            # A tensor hook sees the local gradient of one micro-batch, before accumulation and DDP.
            hook = param.register_hook(functools.partial(self._on_gradient, index))
            cleanup.callback(hook.remove)

    def begin_step(self, micro_batches: int) -> None:
        """Start a step of ``micro_batches`` on each rank."""
        self._parts = micro_batches * self._replicas
        self._squares = []
        self._seen.clear()

    def end_micro_batch(self) -> bool:
        """Return whether a backward pass ran since the last call."""
        ran = bool(self._seen)
        self._seen.clear()
        return ran

    @torch.no_grad()
    def end_step(self, batch_size: int, usable: bool) -> None:
        """Note the step. The gradients must be as ``backward`` left them: not unscaled, not clipped."""
        parts, self._parts = self._parts, 0
        previous, self._previous = self._previous, None
        gradients = {index: p.grad for index, p in enumerate(self._params) if p.grad is not None}
        note = None
        if usable and gradients:
            # Asking the scaler for the number itself would wait for the device.
            scale = self._scaler.scale(torch.ones((), device=self._device)) if self._scaler else 1.0
            square = self._sum([_dot(gradient, gradient) for gradient in gradients.values()]) / scale**2
            if parts > 1:
                # The hooks saw each of the a gradients divided by a, and L is the mean over them.
                mean_square = self._sum(self._squares) * (parts // self._replicas / scale**2)
                note = torch.stack([mean_square, square])
            else:
                if previous is not None:
                    old, old_square, old_scale = previous
                    products = [_dot(gradient, old[i]) for i, gradient in gradients.items() if i in old]
                    mean_square = (square + old_square) / 2
                    product = self._sum(products) / (scale * old_scale)
                    note = torch.stack([mean_square, (mean_square + product) / 2])
                self._previous = {i: gradient.clone() for i, gradient in gradients.items()}, square, scale
        if note is None:
            note = torch.full((2,), math.nan, device=self._device)
        self._notes.append((note, max(parts, 2), batch_size, parts == 1))

    def forget_previous(self) -> None:
        """Keep the next step from being compared with the last, which had another size."""
        self._previous = None

    def take_readings(self, average: Callable[[torch.Tensor], torch.Tensor]) -> list[Reading]:
        """Return the usable steps since the last call, given a function that averages over the ranks."""
        notes, self._notes = self._notes, []
        if not notes:
            return []
        # One type on all ranks, even on one whose notes are all NaN. Apple's GPUs have no float64.
        dtype = torch.float32 if self._device.type == "mps" else torch.float64
        rows = average(torch.stack([note[0] for note in notes]).to(dtype)).tolist()
        return [
            Reading(row[0], row[1], *note[1:])
            for row, note in zip(rows, notes, strict=True)
            if math.isfinite(row[0] + row[1])
        ]

    def _on_gradient(self, index: int, gradient: torch.Tensor | None) -> None:
        if not self._parts or gradient is None:
            return
        if index in self._seen and self._parts > 1:
            warnings.warn(
                "A parameter got two gradients in one micro-batch, so the batch size cannot adapt. "
                "Add up the losses and call backward() once; checkpoint with use_reentrant=False.",
                stacklevel=1,
            )
            self._squares.append(torch.full((), math.nan))
        self._seen.add(index)
        if self._parts > 1:
            gradient = gradient.detach()
            self._squares.append(_dot(gradient, gradient))

    def _sum(self, terms: list[torch.Tensor]) -> torch.Tensor:
        if not terms:
            return torch.full((), math.nan, device=self._device)
        return torch.stack([term.to(self._device) for term in terms]).sum()

    def _detach(self) -> None:
        self._params, self._parts, self._previous = [], 0, None


def _dot(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if left.element_size() < 4:  # Squares overflow half precision.
        left, right = left.float(), right.float()
    if left.is_sparse:
        return (left.coalesce() * right.coalesce()).coalesce().values().sum()
    if left.is_complex():
        return torch.vdot(left.flatten(), right.flatten()).real
    return torch.dot(left.flatten(), right.flatten())
