"""Small pipes and a seeded pass, for the tests of the shaping stages."""

from itertools import islice

from dataloader2 import DataLoader2
from datapipes._core.context import ReadContext, Reader, Seeds
from datapipes._core.graph import clone
from datapipes._plan.stage_plans import plan_stages
from datapipes._random.rng_streams import GlobalRngOwner
from datapipes.iter import IterableWrapper


def numbers(count):
    return IterableWrapper(range(count))


def stream(count):
    """`numbers` without random access."""
    return numbers(count).filter(lambda n: True)


class Calls:
    """The identity function, with a record of its arguments."""

    def __init__(self):
        self.seen = []

    def __call__(self, item):
        self.seen.append(item)
        return item


class Planned:
    """A private, plan_stagesd graph that is read as a loader reads it."""

    def __init__(self, pipe):
        self.pipe = clone(pipe)
        plan_stages(self.pipe)

    def read(self, at=None, count=None, **settings):
        turn = GlobalRngOwner()
        seeds = Seeds(settings.pop("seed", 0), settings.pop("epoch", 0), settings.pop("salt", ()), owner=turn)
        run = ReadContext(seeds, Reader(**settings))
        try:
            cursor = run.open(self.pipe, at)
            items = list(islice(cursor.items, count))
            self.position, self.dropped = cursor.position(), run.meter(self.pipe).count.dropped
            return items
        finally:
            turn.release()
            run.close()


def read(pipe, epochs=1):
    with DataLoader2(pipe, seed=0) as loader:
        return [list(loader) for _ in range(epochs)]


def in_two_lanes(count):
    return IterableWrapper(range(count)).sharding_filter(lanes=2)
