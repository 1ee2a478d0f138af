"""Ctrl-C leaves the training loop's global generators as they were, wherever it lands."""

import itertools
import random
import sys

import pytest

from dataloader2 import DataLoader2
from datapipes.iter import IterableWrapper

FILES = ("rng_streams.py", "global_rng.py", "dataloader2.py", "sources.py")


class Draws:
    def set_epoch(self, epoch):
        random.random()

    def __iter__(self):
        yield from (random.random(), random.random())


def interrupt_at(count):
    """A trace function that raises before that line, among those of the code that swaps generators."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(FILES):
            return None
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return trace

    return trace


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
def test_an_interrupt_at_any_line_gives_the_generators_back():
    before, tracer = random.getstate(), sys.gettrace()
    for count in itertools.count():
        loader = DataLoader2(IterableWrapper(Draws()).map(lambda n: n + random.random()), seed=0)
        batches = iter(loader)
        try:
            sys.settrace(interrupt_at(count))
            next(batches)
            break
        except KeyboardInterrupt:
            assert random.getstate() == before, f"after an interrupt at line {count}"
        finally:
            sys.settrace(tracer)
    assert count > 50
