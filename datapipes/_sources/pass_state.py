"""What an iterable carries from one pass to the next, although each pass reads a copy of it.

The copy has lists of its own, so an order that is drawn from the global generators depends on the seed and
the epoch alone. But an iterable may also count its passes, and make its order from that count.
And a sampler without `set_epoch` has only its lists to remember its last order by.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from datapipes._core.base import has_method
from datapipes._random.global_rng import global_draws


def handing_back(original: Any, twin: Any, items: Iterable[Any]) -> Iterator[Any]:
    """`items`, which `twin` makes. Numbers that it changes once in a pass are changed in `original` too."""
    return chain.from_iterable(_in_parts(original, twin, items))


def _in_parts(original: Any, twin: Any, items: Iterable[Any]) -> Iterator[Iterable[Any]]:
    at_start, draws = _numbers(twin), global_draws()
    iterator = iter(items)
    first = list(islice(iterator, 1))
    drew, at_first = draws != global_draws(), _numbers(twin)
    yield first
    second = list(islice(iterator, 1))
    # What moves with each item is a position in the pass, which the next one must not inherit.
    counters = {name for name, value in _numbers(twin).items() if not second or at_first.get(name) == value}

    def hand_back() -> None:
        now = _numbers(twin)
        changed = {name: now[name] for name in counters if name in now and now[name] != at_start.get(name)}
        if changed or (isinstance(original, Sampler) and not has_method(original, "set_epoch")):
            vars(original).update(changed if drew else {**_reordered(original, twin), **changed})

    hand_back()
    yield second
    yield iterator
    hand_back()


def _numbers(source: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(source).items() if type(value) is int}


def _reordered(original: Any, twin: Any) -> dict[str, Any]:
    """The twin's lists that still have all their items."""
    return {
        name: own.copy()
        for name, value in vars(original).items()
        if (type(value) is list or (type(value) is np.ndarray and value.ndim == 1))
        and (own := vars(twin).get(name)) is not value
        and type(own) is type(value)
        and len(own) == len(value)
    }
