"""Exact resumes under Lightning's `Trainer`. The loader never imports this module."""

from __future__ import annotations

from datapipes._errors.checks import require

require("lightning.pytorch", "lightning")

import functools
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.utilities.seed import isolate_rng

from dataloader2._trainers.lightning_place import Marks, Place, draws_globally, global_generators, is_in_place
from datapipes._errors.private_names import check_private_names

__all__ = ["ExactResume"]


class ExactResume(Callback):
    """Makes a resumed `fit` train on exactly the batches that were left, with one loader or several.

    Without it, Lightning saves only rank 0's loaders, saves one that has no length a batch ahead, forgets
    which of several have been cycled, and miscounts epochs around `max_steps`.

    >>> callbacks = [ExactResume()]  # for Trainer(callbacks=callbacks), when saving and when resuming
    """

    _loaded: Place | None = None  # until the loaders are there
    _final: Place | None = None  # once `fit` has trained its last batch
    _before_read: Marks | None = None  # from before the batch that Lightning has read ahead
    _before_validation: str | None = None  # the global generators, while a validation runs
    _epoch = -1  # the last that began
    _built_for_resume = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        _check_private_names(trainer.fit_loop)
        self._loaded = self._final = None
        self._epoch = trainer.current_epoch - 1
        # No hook of a callback runs at these points, or none that also runs in a resumed epoch.
        for loop, name, wrapper in self._wrappers(trainer):
            setattr(loop, name, functools.partial(wrapper, getattr(type(loop), name).__get__(loop), trainer))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for loop, name, _ in self._wrappers(trainer):
            vars(loop).pop(name, None)

    def _wrappers(self, trainer: Any) -> list[tuple[Any, str, Callable[..., Any]]]:
        """Each runs in place of a loop's method, and first gets that method and the trainer."""
        fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        return [
            (fit, "setup_data", self._build_loaders),
            (fit, "on_advance_start", self._enter_epoch),
            (epoch, "on_run_start", self._start_reading),
            (epoch, "_on_before_fetch", self._before_fetch),
            (epoch.val_loop, "run", self._validate),
            (epoch.val_loop, "increment_progress_to_evaluation_end", self._validate),
        ]

    # Saving

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._before_read = None

    def _before_fetch(self, original: Any, trainer: Any) -> None:
        if trainer.fit_loop._data_fetcher.length is None:
            self._before_read = Marks(trainer.fit_loop._combined_loader)
        original()

    def _validate(self, validate: Any, trainer: Any) -> Any:
        """A resume may skip a validation, so none may move the generator that `DataLoader` shuffles by."""
        if not draws_globally(trainer.fit_loop._combined_loader):
            return validate()
        self._before_validation = global_generators()
        try:
            with isolate_rng():
                return validate()
        finally:
            self._before_validation = None

    def _place(self, trainer: Any) -> Place:
        loop, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop.batch_progress
        if self._epoch < 0:
            return Place(-1, True, [])
        ahead = bool(getattr(loop._data_fetcher, "batches", None))
        ended = loop.epoch_loop._num_ready_batches_reached() or not batches.current.ready
        ended = ended or (getattr(loop._data_fetcher, "done", False) and not ahead)  # before its length
        earlier = self._before_read if ahead and not ended else None
        marks = earlier or Marks(loop._combined_loader)
        return Place(
            self._epoch,
            ended,
            marks.states(),
            loop._last_train_dl_reload_epoch,
            marks.consumed,
            self._before_validation or global_generators(),
            global_generators(earlier.generators) if earlier and earlier.generators else None,
        )

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        with suppress(TypeError):  # a state that cannot be saved is no error until it is
            self._final = self._place(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("loops", {}).get("fit_loop", {})
        if not saved.get("state_dict", {}).get("combined_loader"):
            return
        place = self._loaded or self._final or self._place(trainer)
        place.write(checkpoint, trainer)
        saved["state_dict"]["combined_loader"] = place.states
        if not place.ended:  # Lightning counts an epoch that `max_steps` cut short as a whole one
            for epochs in saved["epoch_progress"].values():
                epochs["processed"] = epochs["completed"] = epochs["started"] - 1

    # Resuming

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("loops", {}).get("fit_loop")
        if saved is None or trainer.state.fn != "fit":
            return
        place = self._loaded = Place.read(checkpoint, trainer)
        self._epoch, self._built_for_resume = place.epoch, False
        saved["state_dict"]["combined_loader"] = [] if place.ended else place.states
        if place.ended:
            _close_finished_epoch(saved)

    def _build_loaders(self, original: Any, trainer: Any) -> None:
        """Ask for the loaders as in the epoch that made the saved ones, so that reloads keep their beat."""
        epochs, place = trainer.fit_loop.epoch_progress.current, self._loaded
        present = epochs.processed, epochs.completed
        if place is not None and place.built_in is not None and not self._built_for_resume:
            epochs.processed = epochs.completed = place.built_in
            self._built_for_resume = True
        try:
            original()
        finally:
            epochs.processed, epochs.completed = present

    def _enter_epoch(self, original: Any, trainer: Any) -> None:
        place = self._loaded
        if place is not None and place.ended and trainer.current_epoch > place.epoch:
            place.restore_between_epochs(trainer.fit_loop._combined_loader)
        original()

    def _start_reading(self, original: Any, trainer: Any, fetcher: Any) -> None:
        loop, place = trainer.fit_loop, self._loaded
        self._epoch = trainer.current_epoch
        if place is not None and place.ended and self._epoch == place.epoch:
            fetcher.batches, fetcher.done = [], True  # only its validation and its hooks are left
            return original(fetcher)
        self._loaded = None
        if place is not None and place.ended:
            if self._epoch > 0 and (loop.is_resuming or loop.epoch_loop.restarting):  # else Lightning does it
                iter(fetcher)
        elif place is not None and is_in_place(loop):
            place.restore_generators()
        elif place is not None:
            place.restore_inside_epoch(fetcher)
        loop._combined_loader_states_to_load = []
        original(fetcher)


def _close_finished_epoch(saved: dict[str, Any]) -> None:
    """Count a finished epoch as complete, where Lightning would enter it again or count on in it."""
    batches, epochs = saved["epoch_loop.batch_progress"], saved["epoch_progress"]
    in_last_step = batches["total"]["completed"] < batches["total"]["processed"]
    if in_last_step or epochs["total"]["processed"] == epochs["total"]["started"]:
        if in_last_step:
            batches["total"]["completed"] = batches["total"]["processed"]
            saved["epoch_loop.state_dict"]["_batches_that_stepped"] += 1  # the step that loggers show
        batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
        for counts in epochs.values():
            counts["ready"] = counts["completed"] = counts["processed"] = counts["started"]


def _check_private_names(loop: Any) -> None:
    check = functools.partial(check_private_names, "lightning", "by ExactResume")
    loaders = "_combined_loader", "_combined_loader_states_to_load", "_last_train_dl_reload_epoch"
    check(*loaders, "_data_fetcher", "is_resuming", of=loop)
    check("_on_before_fetch", "_num_ready_batches_reached", of=loop.epoch_loop)
    check("increment_progress_to_evaluation_end", of=loop.epoch_loop.val_loop)
    combined = "lightning.pytorch.utilities.combined_loader"
    fetcher = "lightning.pytorch.loops.fetchers:_PrefetchDataFetcher"
    check(f"{combined}:CombinedLoader._load_state_dicts", f"{combined}:_MaxSizeCycle", fetcher)
    check("batches", "length", "done", of=pkgutil.resolve_name(fetcher)())
    check("_consumed", "iterators", of=pkgutil.resolve_name(f"{combined}:_MaxSizeCycle")([]))
