"""What all the trainers need of a loader, beyond the calls that both kinds share."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

from dataloader2._drop_in.loader import DataLoader
from dataloader2.dataloader2 import DataLoader2

Loader = DataLoader2[Any] | DataLoader[Any]
LOADERS = (DataLoader2, DataLoader)


def length_of(loader: Sized) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None
