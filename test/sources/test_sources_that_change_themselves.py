"""Sources that reorder themselves, in `set_epoch` or while they are read, or that keep their own place."""

import random
import threading

import pytest
from conformance import WITHOUT_THREADS, check_promises
from shaping_helpers import read
from torch.utils.data import ConcatDataset, Subset

from datapipes.iter import IterableWrapper
from datapipes.map import SequenceWrapper

SERVICES = {name: WITHOUT_THREADS[name] for name in ("in process", "3 processes")}


class Reordered:
    def __init__(self):
        self.items = list(range(8))

    def set_epoch(self, epoch):
        self.items = random.sample(range(8), 8)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.items[index]


@pytest.mark.slow
def test_draws_in_set_epoch_are_equal_in_all_workers():
    first, second = check_promises(lambda: IterableWrapper(Reordered()).sharding_filter(), SERVICES)
    assert first != second and sorted(second) == list(range(8))


def test_a_set_epoch_whose_order_depends_on_earlier_calls_is_refused():
    class Cumulative(Reordered):
        def set_epoch(self, epoch):
            random.Random(epoch).shuffle(self.items)

    with pytest.raises(RuntimeError, match=r"Cumulative.set_epoch\(0\) gives 'items' another order"):
        read(Cumulative())


@pytest.mark.parametrize(
    "wrap", [SequenceWrapper, lambda data: Subset(data, range(8)), lambda data: ConcatDataset([data])]
)
def test_set_epoch_reaches_a_wrapped_dataset(wrap):
    assert read(wrap(Reordered()), epochs=2) == read(Reordered(), epochs=2)


def test_each_lane_has_its_own_position_in_a_source_that_holds_a_lock():
    class Locked:
        def __init__(self):
            self.lock, self.place = threading.Lock(), 0

        def __iter__(self):
            while self.place < 9:
                self.place += 1
                yield self.place

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

    assert read(IterableWrapper(Locked(), stateful=True).sharding_filter(lanes=2)) == [list(range(1, 10))]
    source = Locked()
    source.rows = (row for row in range(9))
    with pytest.raises(TypeError, match=r"would share Locked.rows .*__deepcopy__"):
        read(IterableWrapper(source, stateful=True).sharding_filter(lanes=2))
