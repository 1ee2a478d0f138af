"""Small pipes and a seeded pass, for the tests of the shaping stages."""

from itertools import islice

from datapipes._core.draws import Turn
from datapipes._core.facts import annotate
from datapipes._core.graph import clone
from datapipes._core.run import Run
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
    """A private, annotated graph that is read as a loader reads it."""

    def __init__(self, pipe):
        self.pipe = clone(pipe)
        annotate(self.pipe)

    def read(self, at=None, count=None, **settings):
        turn = Turn()
        run = Run(**{"seed": 0, "turn": turn, **settings})
        try:
            cursor = run.open(self.pipe, at)
            items = list(islice(cursor.items, count))
            self.position, self.dropped = cursor.position(), run.count(self.pipe).dropped
            return items
        finally:
            turn.release()
            run.close()
