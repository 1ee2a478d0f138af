"""Lets packages that import `torchdata.datapipes` or `torchdata.dataloader2` run on ours."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from datapipes._stages import old_behaviour
from datapipes._torch_shim import TorchIterDataPipe, TorchMapDataPipe
from datapipes._torchdata.old_paths import METHODS, TABLE
from datapipes.iter import IterDataPipe
from datapipes.map import MapDataPipe

__all__ = ["install"]

_PREFIX = "torchdata."
_PACKAGES = ("datapipes", "dataloader2")


class _Aliases(MetaPathFinder, Loader):
    """Gives our own module objects under the old names, so that there is only one copy of each class."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        ours = fullname.removeprefix(_PREFIX)
        if (
            ours == fullname
            or ours.partition(".")[0] not in _PACKAGES
            or importlib.util.find_spec(ours) is None
        ):
            return None
        return ModuleSpec(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        # The import system returns whatever it finds here afterwards.
        sys.modules[module.__name__] = importlib.import_module(module.__name__.removeprefix(_PREFIX))


def install(*, old_results: bool = True) -> None:
    """Make the two old package names resolve to ours, beside today's torchdata. Call it before such imports.

    Spawned workers are new interpreters, so call it at the top of the script, not under `__main__`.

    With `old_results`, the CSV parsers and `bucketbatch` that are built from then on, anywhere in the
    process, give 0.9's rows and batches. Code that you cannot edit has no other way to ask for them.

    As under 0.9, torch's own pipes then have the methods of 0.9's stages too.

    >>> install(old_results=False)
    >>> from torchdata.datapipes.iter import IterableWrapper
    >>> IterableWrapper.__module__
    'datapipes._sources.wrappers'
    """
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        _add_aliases()
    old_behaviour.enabled = old_results


def _add_aliases() -> None:
    torchdata = importlib.import_module("torchdata")
    if any(_PREFIX + name in sys.modules for name in _PACKAGES):
        raise RuntimeError(
            f"torchdata {torchdata.__version__} has its own datapipes. Upgrade it to 0.11 or later."
        )
    sys.meta_path.insert(0, _Aliases())
    for name in _PACKAGES:
        importlib.import_module(_PREFIX + name)
    for path in TABLE:  # they have no file to find
        sys.modules[_PREFIX + path] = importlib.import_module(path)
    _share_methods()
    vars(torchdata).setdefault("janitor", importlib.import_module("datapipes.utils").janitor)


def _share_methods() -> None:
    for torchs, ours in ((TorchIterDataPipe, IterDataPipe), (TorchMapDataPipe, MapDataPipe)):
        for name in METHODS.split():
            if hasattr(ours, name):
                torchs.functions.setdefault(name, getattr(ours, name))
