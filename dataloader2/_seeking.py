"""`seek` and `locate`: finding a step of the present epoch.

Steps are counted from the state that was loaded, if the step comes after it, since the run may have had other
ranks or another batch size until then. Otherwise they are counted from the start of the epoch.
"""

from __future__ import annotations

from dataclasses import replace

from dataloader2._driver import Start
from dataloader2._pipe_driver import PipeDriver
from datapipes._core.cursor import END
from datapipes._core.index import Location
from reading_service._engine.steps import Steps
from reading_service._ranks.progress import Progress


def seek(driver: PipeDriver, step: int) -> None:
    here, loaded, iterator = driver.here(), driver.loaded, driver.iterator_id
    try:
        if not driver.passes.knows_its_plan():
            _go_to(driver, here)
            driver.begin()  # hooks show what they do only when a pass starts
        start, steps = _counted_from(driver, step, "seek")
        if steps.obstacle() is None and steps.knows_all_ranks:
            if (left := steps.left(start.step)) is not None and step > start.step + left:
                raise _past_the_end(step, start.step + left)
            if step:
                start = Start(start.epoch, step, steps.progress(step - start.step, start.step))
            _go_to(driver, start)
        else:
            _replay(driver, here if here.step <= step else start, step)
    finally:
        driver.iterator_id = iterator  # so that a running loop goes on, also after an error
        driver.sought = driver.sought or driver.current is None
    driver.sought = True
    driver.loaded = loaded if loaded is not None and loaded.step <= step else None


def locate(driver: PipeDriver, step: int) -> list[list[Location]]:
    if not driver.passes.knows_its_plan():
        raise RuntimeError(
            "The reading service may change the pipeline when a pass starts. Take a batch before locate()."
        )
    start, steps = _counted_from(driver, step, "locate")
    if (obstacle := steps.obstacle()) is not None:
        raise TypeError(
            f"locate() needs a pipeline whose steps follow from arithmetic, and here {obstacle}. To look "
            f"at the batch itself, call seek({step}) and read it."
        )
    if steps.ranks > 1 and not (driver.seed_given or driver.passes.any_begun):
        raise RuntimeError("The ranks agree on a seed at the first batch. Take one first, or pass seed=.")
    if (left := steps.left(start.step)) is not None and step >= start.step + left:
        raise _past_the_end(step, start.step + left)
    return driver.passes.watchdog.call(steps.locate, step - start.step)


def _counted_from(driver: PipeDriver, step: int, method: str) -> tuple[Start[Progress], Steps]:
    def steps_after(progress: Progress | None) -> Steps:
        passes = driver.passes
        return passes.watchdog.call(passes.engine().steps, driver.seed, driver.epoch, progress)

    if (loaded := driver.loaded) is not None and loaded.saved is not None:
        steps = steps_after(loaded.saved)
        if step >= loaded.step:
            return loaded, steps
        if step and steps.obstacle() is None and not steps.as_from_the_beginning(loaded.step):
            raise ValueError(
                f"{method}({step}) cannot count back past step {loaded.step:,}, where the state was loaded, "
                "because the run had another global batch size before. Use that size, or an earlier state."
            )
    return Start(driver.epoch), steps_after(None)


def _go_to(driver: PipeDriver, start: Start[Progress]) -> None:
    """Move inside the epoch, and so keep what was loaded for it."""
    loaded = driver.loaded
    driver.move_to(start)
    driver.loaded = loaded


def _replay(driver: PipeDriver, start: Start[Progress], step: int) -> None:
    """Leaves the pass open at that step. If the epoch is too short, the loader stays where it was."""
    here, running = driver.here(), driver.running
    if running is None or start.step != here.step:
        if start.saved is None and (now := here.saved) is not None and now.lanes is not None:
            # The epoch keeps the lanes that it began with, whatever the number of workers is now.
            start = Start(start.epoch, 0, replace(now, positions=[None] * len(now.positions)))
        _go_to(driver, start)
        driver.begin()
        running = driver.running
    assert running is not None
    try:
        while running.step < step:
            if running.next() is END:
                raise _past_the_end(step, running.step)
    except BaseException:
        _go_to(driver, here)
        raise


def _past_the_end(step: int, steps: int) -> IndexError:
    return IndexError(f"There is no step {step:,}: this epoch has {steps:,} batches, counted from 0.")
