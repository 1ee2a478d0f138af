"""Stages that name files: folder listings and numbered shards."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice, product
from typing import Any
from zlib import crc32

import numpy as np

from datapipes._core.base import label, unknown_length
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.expand_stage import ExpandStage
from datapipes._core.index import Fetch, Index
from datapipes._core.position import Position
from datapipes._core.traits import Kind, Traits
from datapipes._util.checks import at_least
from datapipes._util.digest import digest
from datapipes._util.errors import blame, warn
from datapipes._util.identity import Identity, names_digest, sizes_identity
from datapipes._util.permutation import Places
from datapipes._util.torch_shim import PIPES

Masks = str | Sequence[str] | None

_RANGE = re.compile(r"\{([0-9]+)\.\.([0-9]+)\}")


def check_masks(masks: Masks) -> list[str]:
    """The masks as a list. An empty one matches every file."""
    listed = [] if not masks else list(masks) if isinstance(masks, list | tuple | set) else [masks]
    if not all(isinstance(mask, str) for mask in listed):
        raise TypeError(f"masks must be a pattern such as '*.csv' or a list of them, got {masks!r}.")
    return listed  # type: ignore[return-value]


def _lower_extension(name: str) -> str:
    stem, dot, extension = name.partition(".")
    return stem + dot + extension.lower()


def matches(name: str, masks: Masks) -> bool:
    """Whether `name` fits one of the shell patterns, in whatever case its extension is.

    >>> matches("A.CSV", "*.csv"), matches("A.CSV", "a*")
    (True, False)
    """
    if not masks:
        return True
    return any(
        fnmatchcase(name, mask) or fnmatchcase(_lower_extension(name), _lower_extension(mask))
        for mask in ([masks] if isinstance(masks, str) else masks)
    )


def matching(root: str, paths: Iterable[str], masks: Masks) -> Iterator[str]:
    """The `paths` of one folder or prefix whose last part fits `masks`. Warns if there is none."""
    found = False
    for path in paths:
        if matches(os.path.basename(path), masks):
            found = True
            yield path
    if not found:
        warn_no_match(root, masks)


def warn_no_match(root: str, masks: Masks) -> None:
    """Say that a listing came out empty."""
    if masks:
        warn(f"The mask {masks!r} matches no file in {root!r}. Masks are compared with file names only.")
    else:
        warn(f"The folder {root!r} matches no file: it has none, or only in folders below it.")


def as_path(path: Any) -> str:
    """`path` as a string, or an error that shows what came in its place."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a path, got {path!r:.100}. Pick the path out with map() first.")
    return os.fsdecode(path)


def _raise(error: OSError) -> None:
    raise error


class _Listing:
    """Many paths in two objects, so that forked workers share them instead of copying them."""

    def __init__(self, by_root: list[list[str]]) -> None:
        paths = [path for found in by_root for path in found]
        self.counts = list(map(len, by_root))
        self._text = "".join(paths)
        self._bounds = np.cumsum([0, *map(len, paths)])
        # Without the folders: each machine may have the same files in another place.
        sampled = [digest(os.path.basename(path)) for path in paths[:: len(paths) // 256 + 1]]
        self.contents = len(paths), digest(str(sampled))

    def __iter__(self) -> Iterator[str]:
        return (self._text[first:last] for first, last in itertools.pairwise(self._bounds.tolist()))

    def select(self, positions: Places) -> Fetch:
        spans = list(zip(self._bounds[positions].tolist(), self._bounds[positions + 1].tolist()))
        return lambda start, stop: [self._text[first:last] for first, last in spans[start:stop]]


class FileLister(ExpandStage[str]):
    """Yield, in sorted order, the files whose names fit `masks` in `root`: a path, or a list or pipe of them.

    A plain loop lists the folder on each pass, a loader once. Unless `root` is a pipe the listing is indexed,
    so `shuffle()` permutes all of it. It is sorted even with `non_deterministic`, since workers must agree.

    >>> import os
    >>> [os.path.basename(path) for path in FileLister(os.path.dirname(__file__), "list*.PY")]
    ['listing.py']
    """

    _stage_name = "list_files"
    _traits = Traits(Kind.SOURCE, scans_index=True)
    _unit = "file"
    _roots: list[str] | None = None  # None if they come from a pipe
    _kept: _Listing | None = None  # only on a loader's private copy

    def __new__(cls, root: Any = ".", *args: Any, **kwargs: Any) -> FileLister:
        return object.__new__(_PipedLister if cls is FileLister and isinstance(root, PIPES) else cls)

    def __init__(
        self,
        root: Any = ".",
        masks: Masks = "",
        *,
        recursive: bool = False,
        abspath: bool = False,
        non_deterministic: bool = False,
        length: int = -1,
    ) -> None:
        if isinstance(root, PIPES):
            super().__init__(root)
        else:
            several = isinstance(root, Iterable) and not isinstance(root, str | bytes)
            roots = [as_path(path) for path in (root if several else [root])]
            self._roots = sorted(roots) if isinstance(root, set | frozenset) else roots
        check_masks(masks)
        self.masks = masks
        self.recursive = recursive
        self.abspath = abspath
        self.non_deterministic = non_deterministic
        self.length = at_least(-1, "length", length)

    def expand(self, item: Any) -> Iterator[str]:
        root = as_path(item)
        if "*" in root and not os.path.exists(root):
            raise FileNotFoundError(
                f"{root!r} does not exist. Give the folder and the pattern apart, as in "
                "FileLister('data', '*.csv'), with recursive=True for the folders below it."
            )
        return matching(root, self._files(os.path.abspath(root) if self.abspath else root), self.masks)

    def _files(self, root: str) -> Iterator[str]:
        if os.path.isfile(root):
            yield root
            return
        for folder, folders, names in os.walk(root, onerror=_raise):
            folders[:] = sorted(folders) if self.recursive else []
            yield from (os.path.join(folder, name) for name in sorted(names))

    def _listing(self) -> _Listing:
        try:
            return self._kept or _Listing([list(self.expand(root)) for root in self._roots or ()])
        except OSError as error:
            raise blame(error, label(self))  # noqa: B904

    def _pin(self) -> None:
        if self._roots is not None:
            self._kept = self._listing()

    def _identity(self) -> Identity | None:
        if self._roots is None:
            return None
        paths = list(listing := self._listing())
        left = iter(paths)
        names = [names_digest(list(islice(left, count))) for count in listing.counts]
        return {"files": len(paths), "names": crc32(repr(names).encode()), **sizes_identity(paths)}

    def _contents(self) -> tuple[int, int] | None:
        return None if self._roots is None else self._listing().contents

    def __len__(self) -> int:
        if self.length >= 0:
            return self.length
        if self._roots is None:
            raise unknown_length(self)
        return self._listing().contents[0]

    def _indexed(self, ctx: ReadContext) -> Index | None:
        if self._roots is None:
            return None
        if (listing := self._kept or ctx.links.shared.get(("listing", id(self)))) is None:
            listing = ctx.links.shared["listing", id(self)] = self._listing()
        name = label(self)
        return Index(listing.contents[0], listing.select, lambda position: (name, "index", position), False)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        index = self._indexed(ctx)
        return super()._cursor(ctx, at) if index is None else ctx.scan(self, index, at)


class _PipedLister(FileLister):
    """What `FileLister` gives for a pipe of folders: the same stage, but no source."""

    _stage_name = "list_files"
    _traits = Traits(Kind.EXPAND, lists_files=True)


def only_root(pipe: Any) -> str | None:
    """The path that `pipe` lists, if it is a `FileLister` of exactly one."""
    roots = pipe._roots if isinstance(pipe, FileLister) else None
    return roots[0] if roots and len(roots) == 1 else None


class ShardExpander(ExpandStage[str]):
    """Expand each `{low..high}` in a name, both ends included. Leading zeros set the width.

    >>> list(ShardExpander(["train-{08..10}.tar"]))
    ['train-08.tar', 'train-09.tar', 'train-10.tar']
    """

    _stage_name = "shard_expand"
    _traits = Traits(Kind.EXPAND)
    _unit = "shard"

    def __init__(self, source_datapipe: Any) -> None:
        super().__init__(source_datapipe)

    def expand(self, item: Any) -> Iterator[str]:
        parts = _RANGE.split(name := as_path(item))
        choices = [[parts[0]]]
        for low, high, text in zip(parts[1::3], parts[2::3], parts[3::3]):
            if int(low) > int(high):
                raise ValueError(f"The range {{{low}..{high}}} in {name!r} runs backwards. Swap its ends.")
            padded = any(len(end) > 1 and end.startswith("0") for end in (low, high))
            if padded and len(low) != len(high):
                raise ValueError(f"Give both ends of {{{low}..{high}}} in {name!r} as many digits.")
            choices.append([str(n).zfill(len(low)) + text for n in range(int(low), int(high) + 1)])
        return map("".join, product(*choices))
