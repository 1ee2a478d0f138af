"""`gather_for_metrics` for batches of unequal sizes, of which any may be filler."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply

from dataloader2._trainers.prepared import PreparedLoader


def gather_for_metrics(
    accelerator: Accelerator,
    input_data: Any,
    use_gather_object: bool = False,
    *,
    interleave: bool = False,
    fields: bool = False,
) -> Any:
    """The real rows of all ranks, rank after rank or, with `interleave`, one of each in turn.

    Gathered as objects, the members of `input_data` are rows, or with `fields` hold one row for each sample.
    """
    loader = accelerator.gradient_state.active_dataloader
    if not isinstance(loader, PreparedLoader):
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    if accelerator.num_processes == 1:
        return input_data
    real = 0 if loader.repeats_a_peer() else loader.real
    if not use_gather_object and _only_tensors(input_data):
        return recursively_apply(lambda each: _gather_rows(accelerator, each, real, interleave), input_data)
    members = list(input_data)[:real]
    if fields and real:
        members = [field[:real] for field in input_data]
    shares = gather_object([members])
    items = [item for share in shares for item in share]
    return [items[place] for place in _in_turn(map(len, shares))] if interleave else items


def _only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda each: each, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _gather_rows(
    accelerator: Accelerator, tensor: torch.Tensor, real: int | None, interleave: bool
) -> torch.Tensor:
    rows = torch.atleast_1d(tensor).detach()[:real]
    counts = accelerator.gather(torch.tensor([len(rows)], device=rows.device)).tolist()
    if not any(counts):
        return rows
    padded = torch.cat([rows, rows.new_zeros(max(counts) - len(rows), *rows.shape[1:])])
    shares = accelerator.gather(padded).chunk(len(counts))
    gathered = torch.cat([share[:count] for share, count in zip(shares, counts)])
    return gathered[_in_turn(counts)] if interleave else gathered


def _in_turn(counts: Iterable[int]) -> list[int]:
    """Where each share's first row is, then each one's second, and so on, with the shares end to end."""
    turns = [turn for count in counts for turn in range(count)]
    return sorted(range(len(turns)), key=turns.__getitem__)
