"""Keeps the module paths in `old_paths.TABLE` importable, with no file for any of them.

Each becomes an empty module in `sys.modules` that fetches a name from today's place when asked for it.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from datapipes._torchdata.old_paths import LONG_ENDINGS, RENAMED, TABLE


class _OldModule(ModuleType):
    def __init__(self, path: str) -> None:
        self._home, names = TABLE[path]
        super().__init__(path, f"An old module path. Its names are now in {self._home}.")
        self.__spec__, self.__all__ = ModuleSpec(path, None), names.split()
        self.__path__ = []

    def __getattr__(self, name: str) -> Any:
        today = RENAMED.get(name, name)
        for ending in LONG_ENDINGS:
            today = today.removesuffix(ending) or today
        # Exported names come from their package, so a stage can move between private modules.
        package = sys.modules.get(".".join(self.__name__.split(".")[:2]))
        if name in self.__all__ and not isinstance(package, _OldModule) and hasattr(package, today):
            return getattr(package, today)
        home = None if name.startswith("__") else importlib.import_module(self._home)
        for candidate in (name, today) if home else ():
            if hasattr(home, candidate):
                return getattr(home, candidate)
        raise AttributeError(f"{self.__name__} is an old module path, and {name!r} has no successor.")


def add_old_modules(package: str) -> None:
    """Adds the paths below `package`. Call it at the end of that module."""
    for path in sorted(path for path in TABLE if path.startswith(f"{package}.")):
        parent, _, name = path.rpartition(".")
        module = sys.modules[path] = _OldModule(path)
        # As an import would, but `datapipes.utils.janitor` must stay the function.
        vars(importlib.import_module(parent)).setdefault(name, module)
