"""The earlier way to copy the items of users' iterables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from datapipes._samples.copying import copy_item


class Guard:
    @classmethod
    def of(cls, *args: Any, **kwargs: Any) -> Guard:
        return cls()

    def stream(self, items: Iterator[Any]) -> Iterator[Any]:
        return map(copy_item, items)
