"""A list that collation leaves as it is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from datapipes._torch_shim import default_collate_fn_map


class Unstacked(list[Any]):
    """Values whose number differs from sample to sample, such as the images of a packed row.

    Collation would transpose lists of one length, and refuse others. Of these it makes a list of lists.
    """

    def __new__(cls, *values: Any) -> Unstacked:
        # torch learns of the type when there is a value of it, so that importing changes nothing there.
        default_collate_fn_map.setdefault(Unstacked, collate_unstacked)
        return super().__new__(cls)


def collate_unstacked(batch: Sequence[Unstacked], *, collate_fn_map: Any = None) -> list[list[Any]]:
    return [list(values) for values in batch]
