"""`seek` and `locate`: finding a step of the present epoch.

Steps are counted from a bookmark. That is the state that was loaded, if the step comes after it, since the
run may have had other ranks or another batch size until then. Otherwise it is the start of the epoch.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from datapipes._core.index import Location
from reading_service._engine.steps import Steps
from reading_service._ranks.progress import Progress

if TYPE_CHECKING:
    from dataloader2.dataloader2 import DataLoader2


class Bookmark(NamedTuple):
    progress: Progress | None  # None at the start of the epoch
    step: int


def seek(loader: DataLoader2[Any], step: int) -> None:
    here, loaded, iterator = _here(loader), loader._loaded_at, loader._iterator_id
    try:
        if not loader._passes.knows_its_plan():
            _go_to(loader, here)
            loader._begin()  # hooks show what they do only when a pass starts
        start, steps = _counted_from(loader, step, "seek")
        if steps.obstacle() is None and steps.knows_all_ranks:
            if (left := steps.left(start.step)) is not None and step > start.step + left:
                raise _past_the_end(step, start.step + left)
            _go_to(loader, Bookmark(steps.progress(step - start.step, start.step), step) if step else start)
        else:
            _replay(loader, here if here.step <= step else start, step)
    finally:
        loader._iterator_id = iterator  # so that a running loop goes on, also after an error
        loader._sought = loader._sought or not loader._begun
    loader._sought = True
    loader._loaded_at = loaded if loaded is not None and loaded.step <= step else None


def locate(loader: DataLoader2[Any], step: int) -> list[list[Location]]:
    if not loader._passes.knows_its_plan():
        raise RuntimeError(
            "The reading service may change the pipeline when a pass starts. Take a batch before locate()."
        )
    start, steps = _counted_from(loader, step, "locate")
    if (obstacle := steps.obstacle()) is not None:
        raise TypeError(
            f"locate() needs a pipeline whose steps follow from arithmetic, and here {obstacle}. To look "
            f"at the batch itself, call seek({step}) and read it."
        )
    if steps.ranks > 1 and not (loader._seed_given or loader._passes.any_begun):
        raise RuntimeError("The ranks agree on a seed at the first batch. Take one first, or pass seed=.")
    if (left := steps.left(start.step)) is not None and step >= start.step + left:
        raise _past_the_end(step, start.step + left)
    return loader._passes.watchdog.call(steps.locate, step - start.step)


def _counted_from(loader: DataLoader2[Any], step: int, method: str) -> tuple[Bookmark, Steps]:
    def steps_after(progress: Progress | None) -> Steps:
        passes = loader._passes
        return passes.watchdog.call(passes.engine().steps, loader._seed, loader._epoch, progress)

    if (loaded := loader._loaded_at) is None:
        return Bookmark(None, 0), steps_after(None)
    steps = steps_after(loaded.progress)
    if step >= loaded.step:
        return loaded, steps
    if step and steps.obstacle() is None and not steps.as_from_the_beginning(loaded.step):
        raise ValueError(
            f"{method}({step}) cannot count back past step {loaded.step:,}, where the state was loaded, "
            "because the run had another global batch size before. Use that size, or an earlier state."
        )
    return Bookmark(None, 0), steps_after(None)


def _here(loader: DataLoader2[Any]) -> Bookmark:
    if loader._reached is None:
        return Bookmark(loader._restored, loader._step)
    start, positions = loader._reached
    return Bookmark(replace(start, positions=positions()), loader._step)


def _go_to(loader: DataLoader2[Any], bookmark: Bookmark, epoch: int | None = None) -> None:
    loaded = loader._loaded_at
    loader._move_to(loader._epoch if epoch is None else epoch)
    (loader._restored, loader._step), loader._loaded_at = bookmark, loaded


def _replay(loader: DataLoader2[Any], start: Bookmark, step: int) -> None:
    """Leaves the pass open at that step. If the epoch is too short, the loader stays where it was."""
    here, epoch, loaded = _here(loader), loader._epoch, loader._loaded_at
    if loader._pass is None or start.step != here.step:
        if start.progress is None and (now := here.progress) is not None and now.lanes is not None:
            # The epoch keeps the lanes that it began with, whatever the number of workers is now.
            start = Bookmark(replace(now, positions=[None] * len(now.positions)), 0)
        _go_to(loader, start)
        loader._begin()
    try:
        while loader._step < step and loader._pass is not None:
            reached = loader._step
            loader._next(loader._pass)
    except StopIteration:
        _go_to(loader, here, epoch)
        loader._loaded_at = loaded
        raise _past_the_end(step, reached) from None
    except BaseException:
        _go_to(loader, here, epoch)
        raise


def _past_the_end(step: int, steps: int) -> IndexError:
    return IndexError(f"There is no step {step:,}: this epoch has {steps:,} batches, counted from 0.")
