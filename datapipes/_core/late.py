"""The public stages, looked up when a method form is first called.

The stages are built on the class that has these methods, so importing them here would be a circle.
"""

from __future__ import annotations

import importlib
from typing import Any


class _Late:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools that inspect modules ask for such names
            raise AttributeError(name)
        return getattr(importlib.import_module(self._module), name)


stages, map_stages = _Late("datapipes.iter"), _Late("datapipes.map")


def given(**functions: Any) -> dict[str, Any]:
    """The arguments that are not None, which leaves the others to the stage's own defaults."""
    return {name: function for name, function in functions.items() if function is not None}
