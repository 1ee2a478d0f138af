"""Batches that hold objects of the source or of the user's function."""

from dataloader2 import DataLoader2, ThreadedReadingService
from datapipes.iter import IterableWrapper


def test_a_collated_list_of_strings_is_not_the_sources_own():
    loader = DataLoader2(IterableWrapper([["a", "b"]]).collate())
    next(iter(loader)).clear()
    assert list(loader) == [["a", "b"]]


def test_threads_deliver_samples_that_hold_a_growing_dict():
    vocabulary = {}
    pipe = (
        IterableWrapper(range(2000))
        .sharding_filter()
        .map(lambda n: (vocabulary.setdefault(n, n), vocabulary))
    )
    with DataLoader2(pipe, reading_service=ThreadedReadingService(2)) as loader:
        assert [number for number, _ in loader] == list(range(2000))
