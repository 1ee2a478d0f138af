"""An item's type survives the common stages. `mypy` checks this file; nothing runs it."""

from typing import Any

from typing_extensions import assert_type

from datapipes.iter import IterableWrapper, IterDataPipe
from datapipes.map import MapDataPipe, SequenceWrapper


def text_of(number: int) -> str:
    return str(number)


def halves(text: str) -> list[float]:
    return [len(text) / 2] * 2


def iterable_pipes() -> None:
    numbers = IterableWrapper([1, 2, 3]).shuffle().sharding_filter()
    texts = assert_type(numbers.map(text_of), IterDataPipe[str])
    floats = assert_type(texts.flatmap(halves), IterDataPipe[float])
    assert_type(numbers.map(lambda number: number > 1), IterDataPipe[bool])
    assert_type(numbers.zip(texts), IterDataPipe[tuple[int, str]])
    assert_type(numbers.zip(texts, floats), IterDataPipe[tuple[int, str, float]])
    for batch in texts.filter(bool).batch(2):
        assert_type(batch, list[str])
    # A function of the wrong type is an error. Were it not, mypy would report the comment as unused.
    texts.map(text_of)  # type: ignore[arg-type]


def map_style_pipes() -> None:
    numbers = assert_type(SequenceWrapper([1, 2, 3]), SequenceWrapper[int])
    assert_type(numbers.map(text_of), MapDataPipe[str])


def sources_of_unknown_items(dataset: object) -> None:
    assert_type(IterableWrapper(dataset), IterableWrapper[Any])
    assert_type(SequenceWrapper(dataset).map(text_of), MapDataPipe[str])
