"""Our loaders under Hugging Face's Accelerate. The loader never imports this module."""

from __future__ import annotations

from datapipes._errors.checks import require

require("accelerate", "accelerate")

import functools
from itertools import count
from pathlib import Path
from typing import Any, overload

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch.optim import Optimizer

from dataloader2 import DataLoader, DataLoader2
from dataloader2._trainers.gathering import gather_for_metrics
from dataloader2._trainers.optimizers import before_saving, being_prepared, sharded_in
from dataloader2._trainers.prepared import PreparedLoader, was_saved
from dataloader2._trainers.sharing import EitherLoader, share_of, tell_deepspeed

__all__ = ["prepare"]


@overload
def prepare(accelerator: Accelerator, loader: EitherLoader, *, checkpoint: bool = True) -> PreparedLoader: ...
@overload
def prepare(accelerator: Accelerator, loader: Optimizer) -> AcceleratedOptimizer: ...
def prepare(accelerator: Accelerator, loader: Any, *, checkpoint: bool = True) -> Any:
    """What `accelerator.prepare` does for torch's loader, for a `DataLoader` or a `DataLoader2`.

    The result gives this process's share on its device. `accumulate` steps on an epoch's last batch,
    `gather_for_metrics` gives each sample once, and `load_state` continues where `save_state` was called.

    Args:
        loader: either loader, or a `ShardedOptimizer`, whose state `save_state` then collects.
        checkpoint: False leaves this loader out of `save_state` and `load_state`. The others are matched by
            the order in which they were prepared.

    >>> from dataloader2 import DataLoader
    >>> list(prepare(Accelerator(cpu=True), DataLoader(range(3), batch_size=2)))
    [tensor([0, 1]), tensor([2])]
    """
    if isinstance(loader, PreparedLoader):
        return loader
    if sharded_in(loader) is not None:
        _checkpoints_of(accelerator)
        with being_prepared(loader):
            return accelerator.prepare(loader)
    if not isinstance(loader, DataLoader | DataLoader2):
        raise TypeError(
            f"prepare takes dataloader2's loaders and ShardedOptimizer, got {type(loader).__module__}."
            f"{type(loader).__name__}. Give models, optimizers and torch's loaders to accelerator.prepare."
        )
    prepared = PreparedLoader(accelerator, loader, share_of(accelerator, loader))
    checkpoints = _checkpoints_of(accelerator)
    if checkpoint:
        checkpoints.loaders.append(prepared)
    tell_deepspeed(accelerator, loader.batch_size)
    return prepared


def _checkpoints_of(accelerator: Accelerator) -> _Checkpoints:
    if not hasattr(accelerator, "_dataloader2_checkpoints"):
        accelerator._dataloader2_checkpoints = _Checkpoints(accelerator)
        accelerator.gather_for_metrics = functools.partial(gather_for_metrics, accelerator)
    return accelerator._dataloader2_checkpoints


class _Checkpoints:
    """Has `save_state` write a file for each loader and process, and `load_state` read them."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self.loaders: list[PreparedLoader] = []
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)

    def _save(self, models: Any, weights: Any, folder: str) -> None:
        before_saving(self._accelerator)
        for number, loader in enumerate(self.loaders):
            loader.save(_stem(folder, number))

    def _load(self, models: Any, folder: str) -> None:
        saved = next(number for number in count() if not was_saved(_stem(folder, number)))
        if self.loaders and saved != len(self.loaders):
            raise ValueError(
                f"{folder} holds the states of {saved} loaders, and {len(self.loaders)} are prepared. "
                "Prepare the same loaders before load_state as before save_state, or leave one out with "
                "prepare(accelerator, loader, checkpoint=False)."
            )
        for number, loader in enumerate(self.loaders):
            loader.load(_stem(folder, number))


def _stem(folder: str, number: int) -> Path:
    return Path(folder, f"dataloader2_{number}")
