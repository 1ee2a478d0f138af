"""Finding a column in a sample or a batch, and putting a result in its place."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from datapipes._errors.errors import never_skipped
from datapipes._stages.transform.mapping import with_result


def mistake(message: str) -> TypeError:
    """An error in the program, which no `on_error` skips."""
    return never_skipped(TypeError(message))


def changed(item: Any, input_col: Any, change: Callable[[Any], Any]) -> Any:
    """`change(item)`, or a copy of `item` in which that column is changed."""
    if input_col is None:
        return change(item)
    if not isinstance(item, Mapping | Sequence) or isinstance(item, str | bytes):
        raise mistake(
            f"input_col={input_col!r} needs tuples, lists or dicts, got {item!r:.100}. Leave it out."
        )
    if isinstance(input_col, list | tuple):
        return _one_of(item, input_col, change)
    return with_result(item, change(_column(item, input_col, f"input_col={input_col!r}")), input_col, None)


def _missing(item: Any, message: str) -> LookupError:
    """A tar sample may have lost a member. For any other item, the program has named the wrong column."""
    error = LookupError(message)
    return error if isinstance(item, Mapping) and "__key__" in item else never_skipped(error)


def _column(item: Any, key: Any, argument: str) -> Any:
    try:
        return item[key]
    except (LookupError, TypeError):
        present = list(item) if isinstance(item, Mapping) else list(range(len(item)))
        raise _missing(item, f"There is no {argument}. This item has {present!r:.300}.") from None


def _one_of(item: Any, keys: Sequence[Any], change: Callable[[Any], Any]) -> Any:
    """The result goes under the first key, so that all samples have the same."""
    found = [key for key in keys if key in item] if isinstance(item, Mapping) else []
    if len(found) != 1:
        present = list(item) if isinstance(item, Mapping) else item
        raise _missing(
            item,
            f"With input_col={keys!r}, an item must be a dict with exactly one of those keys, got "
            f"{present!r:.300}. For several files in an item, add a stage for each.",
        )
    return {key: value for key, value in item.items() if key != found[0]} | {keys[0]: change(item[found[0]])}


def changed_within(item: Any, name: Any, argument: str, change: Callable[[Any], Any]) -> Any:
    """`changed`, where a dotted name such as "objects.bbox" or "1.boxes" reaches into a nested field."""
    key, rest = name, ""
    if isinstance(name, str) and not isinstance(item, Mapping):
        key, _, rest = name.partition(".")
        key = int(key) if key.isdigit() else key
    elif isinstance(name, str) and name not in item:
        key = max((each for each in item if name.startswith(f"{each}.")), key=len, default=name)
        rest = name[len(key) + 1 :]
    column = _column(item, key, argument)
    result = changed_within(column, rest, argument, change) if rest else change(column)
    return with_result(item, result, key, None)
