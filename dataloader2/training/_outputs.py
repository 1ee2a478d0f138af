"""Gathering and averaging the outputs of ranks that each hold a slice of one batch.

All tensors of a call pass through one autograd node, in the order of their paths. Every rank thus
issues the same collectives in the backward pass, whichever of the outputs its loss uses.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from dataloader2._collectives import device_for, device_types, gather_objects
from datapipes._samples.nested import map_tensors

T = TypeVar("T")


def gather_outputs(outputs: T, group: dist.ProcessGroup | None = None) -> T:
    """Join every tensor in ``outputs`` with those of the other ranks of ``group``, along dimension 0.

    The slices come in rank order and may differ in length. A 0-dimensional tensor becomes one entry
    per rank. Values that are not tensors stay this rank's own. All ranks of the group (by default the
    world) must make the call, and then all or none must call ``backward``. Each result is on its input's
    device, whichever devices the group's backend takes.

    Gradients flow back and are summed over the ranks. So when each rank computes the same loss from
    the result, DDP's average is the gradient that one process gets from the whole batch.

    Without a process group there is one slice:

    >>> gather_outputs({"scores": torch.ones(2), "loss": torch.tensor(0.5), "split": "train"})
    {'scores': tensor([1., 1.]), 'loss': tensor([0.5000]), 'split': 'train'}
    """
    tensors: dict[str, torch.Tensor] = {}
    map_tensors(tensors.__setitem__, outputs, "outputs")
    tensors = {path: t if t.dim() else t[None] for path, t in sorted(tensors.items())}
    if dist.is_available() and dist.is_initialized():
        if dist.get_rank(group) < 0:
            raise ValueError(f"rank {dist.get_rank()} is not in `group`; pass the group of its own replica")
        device, types = device_for(group, (t.device for t in tensors.values())), device_types(group)
        lengths = _exchange_lengths(tensors, group, device)
        sent = [t if t.device.type in types else t.to(device) for t in tensors.values()]
        gathered = _Gather.apply(group, lengths, *sent) if tensors else ()
        tensors = {path: new.to(t.device) for (path, t), new in zip(tensors.items(), gathered, strict=True)}
    result: T = map_tensors(lambda path, _: tensors[path], outputs, "outputs")
    return result


def reduce_outputs(outputs: T, weights: torch.Tensor | Sequence[float] | None = None) -> T:
    """Average every tensor in ``outputs`` over dimension 0. This does not communicate.

    0-dimensional tensors and values that are not tensors pass through. Nothing is guessed from a
    tensor's length, so pass only what should be averaged. ``weights`` has one entry per row; give the
    slice sizes when the rows are the means of unequal slices.

    >>> reduce_outputs({"loss": torch.tensor([1.0, 5.0]), "epoch": 3}, weights=[3, 1])
    {'loss': tensor(2.), 'epoch': 3}
    """
    shares = None if weights is None else torch.as_tensor(weights, device=getattr(weights, "device", "cpu"))
    if shares is not None and not (shares.dim() == 1 and (shares >= 0).all() and shares.sum() > 0):
        raise ValueError(f"weights must be a flat sequence of numbers >= 0, not all 0; got {weights!r}")

    def average(path: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() == 0:
            return tensor
        if not (tensor.is_floating_point() or tensor.is_complex()):
            tensor = tensor.to(torch.get_default_dtype())
        if shares is None:
            return tensor.mean(0)
        if len(tensor) != len(shares):
            raise ValueError(
                f"{path} has {len(tensor)} rows but there are {len(shares)} weights; "
                "reduce it in a call of its own"
            )
        wide = shares.to(tensor.device, torch.promote_types(tensor.dtype, torch.float32))
        used = (shares > 0).to(tensor.device)  # The mean of an empty slice is NaN, and must not spread.
        return torch.einsum("i,i...->...", (wide / wide.sum())[used].to(tensor.dtype), tensor[used])

    result: T = map_tensors(average, outputs, "outputs")
    return result


def _exchange_lengths(
    tensors: dict[str, torch.Tensor], group: dist.ProcessGroup | None, device: torch.device
) -> list[list[int]]:
    """Return each tensor's length on each rank. Raises on all ranks if they differ in anything else."""
    tracked = torch.is_grad_enabled()
    kinds = {
        path: f"rows of shape {tuple(t.shape[1:])}, {t.dtype}, requires_grad={tracked and t.requires_grad}"
        for path, t in tensors.items()
    }
    reports = gather_objects((kinds, [len(tensor) for tensor in tensors.values()]), group, device)
    first = reports[0][0]
    for rank, (other, _) in enumerate(reports):
        for path in sorted(first.keys() | other.keys()):
            if first.get(path) != other.get(path):
                raise ValueError(
                    f"{path} has {first.get(path, 'no tensor')} on rank 0 of the group but "
                    f"{other.get(path, 'no tensor')} on rank {rank}. Pass the same tensors on every rank, "
                    "padded so that only dimension 0 differs."
                )
    return [list(column) for column in zip(*(lengths for _, lengths in reports), strict=True)]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, lengths: list[list[int]], *tensors: torch.Tensor) -> Any:
        rank = dist.get_rank(group)
        ctx.group = group
        ctx.rows = [slice(sum(sizes[:rank]), sum(sizes[: rank + 1])) for sizes in lengths]
        results = []
        for tensor, sizes in zip(tensors, lengths, strict=True):
            padded = tensor.new_zeros((max(sizes), *tensor.shape[1:]))  # The backends want equal shapes.
            padded[: len(tensor)] = tensor
            slices = [torch.empty_like(padded) for _ in sizes]
            dist.all_gather(slices, padded, group=group)
            results.append(torch.cat([part[:size] for part, size in zip(slices, sizes, strict=True)]))
        needed = ctx.needs_input_grad[2:]
        ctx.mark_non_differentiable(*(r for r, need in zip(results, needed, strict=True) if not need))
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        results: list[torch.Tensor | None] = []
        for gradient, rows, need in zip(gradients, ctx.rows, ctx.needs_input_grad[2:], strict=True):
            if need:
                total = gradient.clone(memory_format=torch.contiguous_format)
                dist.all_reduce(total, group=ctx.group)
            results.append(total[rows] if need else None)
        return None, None, *results
