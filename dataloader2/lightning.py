"""Exact resumes under Lightning's `Trainer`. The loader never imports this module."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING, Any

from dataloader2.dataloader2 import DataLoader2
from datapipes._util.checks import require
from datapipes._util.private_names import check_private_names

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = require("lightning.pytorch", "lightning").Callback

__all__ = ["ExactResume"]


class ExactResume(Callback):
    """Makes a resumed `fit` train on exactly the batches that were left.

    Without it, Lightning saves a loader that has no length one batch ahead, counts an epoch that `max_steps`
    cut short as a whole one, and from the end of an epoch either does not load the loader's state or, with
    `max_steps`, skips an epoch's number.

    >>> callbacks = [ExactResume()]  # for Trainer(callbacks=callbacks), when saving and when resuming
    """

    _was_ahead = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        loop = "_combined_loader", "_combined_loader_states_to_load", "_data_fetcher"
        check_private_names("lightning", "by ExactResume", *loop, of=trainer.fit_loop)
        loading = "lightning.pytorch.utilities:CombinedLoader._load_state_dicts"
        fetcher = "lightning.pytorch.loops.fetchers:_PrefetchDataFetcher"
        check_private_names("lightning", "by ExactResume", loading, fetcher)
        check_private_names("lightning", "by ExactResume", "batches", of=pkgutil.resolve_name(fetcher)())

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("loops", {}).get("fit_loop")
        if saved is None or trainer.max_steps == -1:
            return
        # With `max_steps`, Lightning would enter a finished epoch again and count it twice.
        batches, epochs = saved["epoch_loop.batch_progress"], saved["epoch_progress"]
        if batches["is_last_batch"] and epochs["total"]["processed"] == epochs["total"]["started"]:
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
            for counts in epochs.values():
                counts["completed"] = counts["processed"]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loop = trainer.fit_loop
        if loop._combined_loader_states_to_load:
            loop._combined_loader._load_state_dicts(loop._combined_loader_states_to_load)
            loop._combined_loader_states_to_load = []
            iter(loop._data_fetcher)  # forgets the batch that it has read ahead, from the wrong epoch

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._was_ahead = self._is_ahead(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("loops", {}).get("fit_loop", {})
        states = saved.get("state_dict", {}).get("combined_loader")
        if not states:
            return
        if self._is_ahead(trainer):
            for place, loader in enumerate(filter(_is_stateful, trainer.fit_loop._combined_loader.flattened)):
                if isinstance(loader, DataLoader2):
                    states[place] = loader._state_at(loader._reached_before)
        batches = saved["epoch_loop.batch_progress"]
        if batches["current"]["ready"] and not batches["is_last_batch"]:
            for epochs in saved["epoch_progress"].values():
                epochs["processed"] = epochs["completed"] = epochs["started"] - 1

    def _is_ahead(self, trainer: Any) -> bool:
        fetcher = trainer.fit_loop._data_fetcher  # None once `fit` has returned
        return self._was_ahead if fetcher is None else bool(getattr(fetcher, "batches", None))


def _is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
