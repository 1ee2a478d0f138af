"""Stages that name files: folder listings and numbered shards."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice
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
from datapipes._errors.checks import at_least
from datapipes._errors.errors import blame
from datapipes._errors.masking import mask, revealed
from datapipes._random.permutation import Places
from datapipes._state.digest import digest
from datapipes._state.identity import Identity, names_digest, sizes_identity
from datapipes._store.atomic import FOLDER, is_partial
from datapipes._torch_shim import PIPES

Masks = str | Sequence[str] | None

_RANGE = re.compile(r"\{([0-9]+)\.\.([0-9]+)\}")


def check_masks(masks: Masks) -> list[str]:
    """The masks as a list. An empty one matches every file."""
    listed = [] if not masks else list(masks) if isinstance(masks, list | tuple | set) else [masks]
    if not all(isinstance(mask, str) for mask in listed):
        raise TypeError(f"masks must be a pattern such as '*.csv' or a list of them, got {masks!r}.")
    if nested := [mask for mask in listed if "/" in mask]:
        raise ValueError(
            f"The mask {nested[0]!r} can match nothing, since masks are compared with file names only. Put "
            "the folder in the root, or pass recursive=True."
        )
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


def is_hidden(name: str) -> bool:
    """Whether listings leave out the file or folder of this name: as `glob` does, and macOS's zip residue."""
    return name.startswith(".") or name == "__MACOSX"


def _is_listed(relative: str, masks: list[str], include_hidden: bool | None) -> bool:
    *folders, name = relative.split("/")
    if not matches(name, masks) or is_partial(name) or FOLDER in (*folders, name):
        return False
    if include_hidden:
        return True
    asked = not is_hidden(name) or any(is_hidden(mask) and matches(name, mask) for mask in masks)
    return asked and not any(map(is_hidden, folders))


def matching(
    root: str,
    files: Iterable[tuple[str, str]],
    masks: Masks,
    include_hidden: bool | None = None,
    unless: str | None = 'on_error="skip"',
) -> Iterator[str]:
    """The paths to list, of `files` that are given as (path below `root`, whole path).

    Hidden files are listed with `include_hidden`, or by a mask that starts with a dot. Unfinished files and
    this library's own records never are. To find none is an error that names `unless`, if that is given.
    """
    found, listed = False, check_masks(masks)
    for relative, path in files:
        if _is_listed(relative, listed, include_hidden):
            found = True
            yield path
    if not found and unless:
        raise FileNotFoundError(
            f"{f'The mask {masks!r} matches' if masks else 'There is'} no file in {mask(root)!r}. Masks are "
            "compared with file names only. Hidden files need include_hidden=True, and those in folders "
            f"below it a recursive listing. If a folder may be empty, pass {unless}."
        )


def named_file(path: str, name: str, masks: Masks) -> Iterator[str]:
    """The listing of a root that is itself a file, called `name`. It was asked for, so it may be hidden."""
    return matching(path, [(name, path)], masks, True, None)


def as_path(path: Any) -> str:
    """`path` as a string, or an error that shows what came in its place."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a path, got {mask(repr(path)):.100}. Pick the path out with map() first.")
    return os.fsdecode(path)


def _raise(error: OSError) -> None:
    raise error


def local_files(root: str, recursive: bool, follow_symlinks: bool | None = None) -> Iterator[tuple[str, str]]:
    """The files in the folder `root`, in sorted order and as `matching` takes them.

    With `follow_symlinks` a linked folder is entered unless it leads in a circle. With None it is entered
    unless its files are listed under another name.
    """
    top = os.path.realpath(root)
    # For each folder, its path below `root`, and the real paths of the folders on the way to it.
    inside, entered = {root: ("", [top])}, {top}
    for folder, folders, names in os.walk(root, onerror=_raise, followlinks=True):
        below, parents = inside.pop(folder)
        yield from ((below + name, os.path.join(folder, name)) for name in sorted(names))
        found, folders[:] = sorted(folders) if recursive else [], []
        for name in found:
            linked = os.path.islink(path := os.path.join(folder, name))
            real = os.path.realpath(path) if linked else os.path.join(parents[-1], name)
            if follow_symlinks is None and _is_visible(below + name):
                left_out = real in entered or (linked and _is_visible(real.removeprefix(top + os.sep)))
                entered.update(() if left_out else [real])
            else:
                left_out = real in parents or (linked and follow_symlinks is False)
            if not left_out:
                folders.append(name)
                inside[path] = f"{below}{name}/", [*parents, real]


def _is_visible(relative: str) -> bool:
    """Whether a path is below the listed folder, and has no hidden part."""
    return not os.path.isabs(relative) and not any(map(is_hidden, relative.replace(os.sep, "/").split("/")))


class Listing:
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

    As for `glob`, files and folders whose names start with a dot are left out, unless `include_hidden` is
    set or a mask starts with one. A `recursive` listing enters a linked folder unless that would list files
    twice; `follow_symlinks=True` enters it even then, and False never. A folder without a file to list is an
    error, unless `allow_empty` is set.

    >>> import os
    >>> [os.path.basename(path) for path in FileLister(os.path.dirname(__file__), "list*.PY")]
    ['listing.py']
    """

    _stage_name = "list_files"
    _traits = Traits(Kind.SOURCE, scans_index=True)
    _unit = "file"
    _roots: list[str] | None = None  # None if they come from a pipe
    _kept: Listing | None = None  # only on a loader's private copy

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
        include_hidden: bool | None = None,
        follow_symlinks: bool | None = None,
        allow_empty: bool = False,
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
        self.include_hidden = include_hidden
        self.follow_symlinks = follow_symlinks
        self.allow_empty = allow_empty

    def expand(self, item: Any) -> Iterator[str]:
        root = as_path(item)
        if "*" in root and not os.path.exists(root):
            raise FileNotFoundError(
                f"{root!r} does not exist. Give the folder and the pattern apart, as in "
                "FileLister('data', '*.csv'), with recursive=True for the folders below it."
            )
        place = os.path.abspath(root) if self.abspath else root
        if os.path.isfile(place):
            return named_file(place, os.path.basename(place), self.masks)
        files = local_files(place, self.recursive, self.follow_symlinks)
        return matching(
            root, files, self.masks, self.include_hidden, None if self.allow_empty else "allow_empty=True"
        )

    def _listing(self) -> Listing:
        try:
            return self._kept or Listing([list(self.expand(root)) for root in self._roots or ()])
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

    The names are made as they are read, so a range may have any size.

    >>> list(ShardExpander(["train-{08..10}.tar"]))
    ['train-08.tar', 'train-09.tar', 'train-10.tar']
    """

    _stage_name = "shard_expand"
    _traits = Traits(Kind.EXPAND)
    _unit = "shard"

    def __init__(self, source_datapipe: Any) -> None:
        super().__init__(source_datapipe)

    def expand(self, item: Any) -> Iterator[str]:
        parts = _RANGE.split(revealed(name := as_path(item)))
        ranges = []
        for low, high, text in zip(parts[1::3], parts[2::3], parts[3::3]):
            if int(low) > int(high):
                raise ValueError(f"The range {{{low}..{high}}} in {name!r} runs backwards. Swap its ends.")
            padded = any(len(end) > 1 and end.startswith("0") for end in (low, high))
            if padded and len(low) != len(high):
                raise ValueError(f"Give both ends of {{{low}..{high}}} in {name!r} as many digits.")
            ranges.append((int(low), int(high) - int(low) + 1, len(low), text))

        def numbered(number: int) -> str:
            end = ""
            for first, count, width, text in reversed(ranges):  # the last range runs fastest
                number, step = divmod(number, count)
                end = str(first + step).zfill(width) + text + end
            return parts[0] + end

        return map(numbered, range(math.prod(count for _, count, _, _ in ranges)))
