"""The public stages, looked up when a method form is first called.

The stages are built on the class that has these methods, so importing them here would be a circle.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any


class _Late:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools that inspect modules ask for such names
            raise AttributeError(name)
        return getattr(importlib.import_module(self._module), name)


if TYPE_CHECKING:
    from datapipes import iter as stages
    from datapipes import map as lookup_stages
else:
    stages, lookup_stages = _Late("datapipes.iter"), _Late("datapipes.map")

__all__ = ["lookup_stages", "stages"]
