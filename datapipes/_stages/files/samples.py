"""Groups the files of a WebDataset into samples."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from datapipes._core.base import holes_of, kind_of, stage_name, traits_of
from datapipes._core.context import ReadContext
from datapipes._core.cursor import HOLE, Cursor
from datapipes._core.graph import inputs, walk
from datapipes._core.position import Position
from datapipes._core.seeded import Shuffling
from datapipes._core.skips import OnError
from datapipes._core.stage import FallibleStage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.errors import Origin
from datapipes._formats.tar_samples import repeated_member, split_name
from datapipes._stages.files.archives import ArchiveLoader
from datapipes._store.items import pair
from datapipes._store.members import prefix_of
from datapipes._torch_shim import IterPipe

_ONE_BY_ONE = (Kind.ITEM, Kind.TRANSPARENT, Kind.COUNT, Kind.DEVICE)
_KEYS_REMEMBERED = 2**16  # some 5 MB for each lane


def _check_order(pipe: IterPipe) -> None:
    """Look back to the stage that makes the members, for one that would separate those of a sample."""
    while kind_of(pipe) in _ONE_BY_ONE:
        pipe = inputs(pipe)[0]
    if (isinstance(pipe, Shuffling) and stage_name(pipe) == "shuffle") or kind_of(pipe) is Kind.SHARD:
        name = stage_name(pipe)
        raise ValueError(
            f"{name}() comes before webdataset() and separates the files of a sample, which gives half "
            f"samples. Put {name}() after webdataset(), or apply it to the shards, before open_files()."
        )


def _check_skips(root: IterPipe) -> None:
    """Refuse a stage that would hide which member of an archive `on_error` has skipped."""
    # For each stage that gives members: whether some may have been skipped, and the stages that hide which.
    found: dict[int, tuple[bool, list[str]]] = {}
    for pipe in walk(root):
        earlier, traits = [found[id(each)] for each in inputs(pipe) if id(each) in found], traits_of(pipe)
        if isinstance(pipe, ArchiveLoader):
            found[id(pipe)] = traits.skips, []
        elif earlier:
            skips, hiders = max(earlier)
            hides = skips and (traits.kind not in _ONE_BY_ONE or traits.reads_ahead)
            found[id(pipe)] = skips or traits.skips, hiders + [stage_name(pipe)] * hides
    if hiders := found.get(id(root), (False, []))[1]:
        raise ValueError(
            f"{hiders[0]}() comes before webdataset() and hides which files on_error has skipped, "
            "which gives half samples. Put only steps such as map() and filter() between the two."
        )


class _SeenKeys:
    """Notices a key that comes back with other files than it first had."""

    def __init__(self) -> None:
        self._first_extension: dict[int, str] = {}

    def begin(self, key: str, extension: str) -> None:
        seen = self._first_extension
        if seen.setdefault(hash(key), sys.intern(extension)) != extension:
            raise ValueError(
                f"The files of {key!r} are not next to each other, so that sample would come in parts. Read "
                "the shards with TarSource, or pack them again in order of name, as tar --sort=name does."
            )
        if len(seen) > _KEYS_REMEMBERED:  # every other one goes, so that some of every age stay
            self._first_extension = dict(islice(seen.items(), 0, None, 2))


def _inner_name(path: str, origin: Origin) -> str:
    """The name that a member has inside its archive."""
    if origin is None or origin[1] != ArchiveLoader._unit:
        return ""
    return path[len(prefix_of(origin[0])) - 1 :].partition("/")[2]


def _lost_path(ctx: ReadContext) -> str | None:
    """The file that an earlier stage has just skipped, or the prefix of an archive whose rest it has."""
    error, item = ctx.meters.skips.last or (None, None)
    name = getattr(error, "member", item[0] if isinstance(item, tuple | list) and item else item)
    return str(name) if isinstance(name, str | os.PathLike) else None


def _read_again(now: Origin, first: Origin) -> bool:
    """Whether the input has gone back to the member with which a sample began, as in a shard's next lap."""
    if now is None or first is None or now[1] != ArchiveLoader._unit:
        return False
    return now[:2] == first[:2] and now[2] <= first[2]


class WebDataset(FallibleStage[dict[str, Any]]):
    """Group consecutive `(path, data)` pairs whose names agree up to the first dot into one dict.

    The keys are `__key__` and the extensions with their dot, as they are spelled unless `lowercase` is set.
    Hidden files, files without an extension and a shard's `__meta__` folder are left out. A sample in which
    an extension repeats is an error, which `on_error` can skip. A sample of which an earlier stage skipped a
    file is dropped. Files of one sample that are not consecutive are always an error.

    >>> list(WebDataset([("a.txt", "x"), ("a.seg.png", "y"), ("b.txt", "z")]))
    [{'__key__': 'a', '.txt': 'x', '.seg.png': 'y'}, {'__key__': 'b', '.txt': 'z'}]
    """

    _stage_name = "webdataset"
    _traits = Traits(Kind.GROUP)

    def __init__(self, source_datapipe: Any, *, lowercase: bool = False, on_error: OnError = "raise") -> None:
        super().__init__(source_datapipe, on_error=on_error)
        self.lowercase = lowercase
        _check_order(self.datapipe)
        _check_skips(self.datapipe)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        """A group is one sample, so the position is the input's, just before the next sample's first file."""
        source, lowercase = ctx.open(self.datapipe, at, holes=True), self.lowercase
        meter, skips, keys = ctx.meter(self), self.on_error != "raise", _SeenKeys()
        mark = at

        def finished(sample: dict[str, Any], repeated: str | None, whole: bool) -> list[Any]:
            if repeated is not None:
                meter.failed(self.on_error, repeated_member(repeated), None, sample)
                return [HOLE]
            if not whole:
                meter.drop(len(sample) > 1)
                return []
            if skips:
                meter.passed()
            return [sample] if sample else []

        def items() -> Iterator[Any]:
            nonlocal mark
            sample: dict[str, Any] = {}
            current, repeated, began, whole = None, None, None, True
            before, position, origin = at, source.position, source.origin
            for item in source.items:
                if item is not HOLE:
                    path, data = pair(item, "(path, data) pairs, as load_from_tar() gives")
                    path = str(path)
                elif (path := _lost_path(ctx) or "").endswith("/") or not path:
                    whole = whole and not (current or "").startswith(path.replace("\\", "/"))
                if parts := split_name(path, _inner_name(path, origin()) if "/__" in path else ""):
                    key, extension = parts[0], parts[1].lower() if lowercase else parts[1]
                    if key != current or (extension in sample and _read_again(origin(), began)):
                        keys.begin(key, extension)
                        for done in finished(sample, repeated, whole):
                            mark = before
                            yield done
                        current, sample, repeated, began, whole = key, {"__key__": key}, None, origin(), True
                    elif extension in sample:
                        repeated = path
                        if not skips:  # at once, since the repeats may never end
                            finished(sample, repeated, whole)
                    if item is HOLE:
                        whole = False
                    else:
                        sample[extension] = data
                before = position()
            last, mark = finished(sample, repeated, whole), before
            yield from last

        return Cursor(items(), lambda: mark, holes=holes_of(self))
