"""The identities of a pipeline's sources, which ranks and saved states compare."""

from __future__ import annotations

from typing import Any

from datapipes._core.base import Pipe, plan_of, traits_of
from datapipes._core.graph import walk
from datapipes._plan.plan import Plan
from datapipes._plan.sources import epoch_takers, sources_of
from datapipes._state.identity import Identity

# From so many files on, their sizes are asked for again only when their names have changed.
_MANY_FILES = 1000


class Identities:
    """Takes them for one loader."""

    def __init__(self) -> None:
        self._of_files: dict[int, tuple[Any, Identity]] = {}  # by stage number, with the names then

    def of(self, plan: Plan, with_epoch: bool) -> dict[str, Identity]:
        """By stage number. Without `with_epoch`, sources that `set_epoch` may change are left out."""
        listers = [stage for stage in plan.pipes if traits_of(stage).lists_files]
        folders = {id(each) for stage in listers for each in walk(stage)}  # the lister checks what is in them
        return {
            str(plan_of(source).number): identity
            for source in sources_of(plan.output)
            if id(source) not in folders
            and (with_epoch or not epoch_takers(source))
            and (identity := self._identity(source))
        }

    def _identity(self, source: Pipe[Any]) -> Identity | None:
        number, paths = plan_of(source).number, source._wrapped()

        def names() -> Any:
            return paths if isinstance(paths, list | tuple) else source._contents()

        if number in self._of_files and self._of_files[number][0] == names():
            return self._of_files[number][1]
        identity = source._identity()
        if (
            identity
            and "names" in identity
            and identity.get("files", identity.get("length", 0)) >= _MANY_FILES
        ):
            self._of_files[number] = names()[:], identity
        return identity
