"""Finding the image in a sample or a batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from datapipes._stages.transform.mapping import with_result


def check_input_col(input_col: Any) -> Any:
    if isinstance(input_col, list | tuple):
        raise TypeError(f"input_col must be one index or key, got {input_col!r}. Add a stage for each.")
    return input_col


def changed(item: Any, input_col: Any, change: Callable[[Any], Any]) -> Any:
    """`change(item)`, or a copy of `item` in which that column is changed."""
    if input_col is None:
        return change(item)
    if not isinstance(item, Mapping | Sequence) or isinstance(item, str | bytes):
        raise TypeError(
            f"input_col={input_col!r} needs tuples, lists or dicts, got {item!r:.100}. Leave it out."
        )
    try:
        column = item[input_col]
    except (LookupError, TypeError):
        present = list(item) if isinstance(item, Mapping) else list(range(len(item)))
        raise LookupError(f"There is no input_col={input_col!r}. This item has {present!r:.300}.") from None
    return with_result(item, change(column), input_col, None)
