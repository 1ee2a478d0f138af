"""Checks that another library still has the private names that we rely on."""

from __future__ import annotations

import importlib
import operator
from contextlib import suppress


def check_private_names(package: str, purpose: str, *paths: str, of: object = None) -> None:
    """Raise unless each of `paths` exists: an attribute of `of`, or without that "module:attribute".

    `package` is also the name of our extra, which bounds its version. A module that is there and fails to
    import raises its own error.
    """
    for path in paths:
        module, _, attribute = path.rpartition(":")
        try:
            owner = importlib.import_module(module) if of is None else of
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
        else:
            with suppress(AttributeError):
                operator.attrgetter(attribute)(owner)
                continue
        name = path if of is None else f"{type(of).__name__}.{path}"
        raise RuntimeError(
            f"{package} {importlib.import_module(package).__version__} lacks {name}, which is needed "
            f'{purpose}. Install a version that has it, with pip install "dataloader2[{package}]".'
        )
