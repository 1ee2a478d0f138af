"""Finding the image in a sample or a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from datapipes._stages.transform.mapping import with_result


def changed(item: Any, input_col: Any, change: Callable[[Any], Any]) -> Any:
    """`change(item)`, or a copy of `item` in which that column is changed."""
    if input_col is None:
        return change(item)
    if not isinstance(item, Mapping | Sequence) or isinstance(item, str | bytes):
        raise TypeError(
            f"input_col={input_col!r} needs tuples, lists or dicts, got {item!r:.100}. Leave it out."
        )
    if isinstance(input_col, list | tuple):
        return _one_of(item, input_col, change)
    try:
        column = item[input_col]
    except (LookupError, TypeError):
        present = list(item) if isinstance(item, Mapping) else list(range(len(item)))
        raise LookupError(
            f"There is no input_col={input_col!r}. This item has {present!r:.300}. If the key differs among "
            "samples, pass a list of all."
        ) from None
    return with_result(item, change(column), input_col, None)


def _one_of(item: Any, keys: Sequence[Any], change: Callable[[Any], Any]) -> Any:
    """The result goes under the first key, so that all samples have the same."""
    found = [key for key in keys if key in item] if isinstance(item, Mapping) else []
    if len(found) != 1:
        present = list(item) if isinstance(item, Mapping) else item
        raise LookupError(
            f"With input_col={keys!r}, an item must be a dict with exactly one of those keys, got "
            f"{present!r:.300}. For several images in an item, add a stage for each."
        )
    return {key: value for key, value in item.items() if key != found[0]} | {keys[0]: change(item[found[0]])}
