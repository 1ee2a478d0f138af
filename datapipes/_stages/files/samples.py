"""Groups the files of a WebDataset into samples."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from datapipes._core.base import holes_of, kind_of, stage_name
from datapipes._core.context import ReadContext
from datapipes._core.cursor import HOLE, Cursor
from datapipes._core.graph import inputs
from datapipes._core.position import Position
from datapipes._core.seeded import Shuffling
from datapipes._core.skips import OnError
from datapipes._core.stage import FallibleStage
from datapipes._core.traits import Kind, Traits
from datapipes._errors.errors import Origin, warn
from datapipes._stages.files.archives import ArchiveLoader
from datapipes._store.items import pair
from datapipes._torch_shim import IterPipe

_ONE_BY_ONE = (Kind.ITEM, Kind.TRANSPARENT, Kind.COUNT, Kind.DEVICE)
_KEYS_REMEMBERED = 8192  # about a megabyte for each lane


def _warn_if_apart(pipe: IterPipe) -> None:
    """Look back to the stage that makes the members, for one that would separate those of a sample."""
    while kind_of(pipe) in _ONE_BY_ONE:
        pipe = inputs(pipe)[0]
    if (isinstance(pipe, Shuffling) and stage_name(pipe) == "shuffle") or kind_of(pipe) is Kind.SHARD:
        name = stage_name(pipe)
        warn(
            f"{name}() comes before webdataset() and separates the files of a sample, which gives half "
            f"samples. Put {name}() after webdataset(), or apply it to the shards, before open_files()."
        )


class _SeenKeys:
    """Notices a key that comes back with other files than it first had."""

    def __init__(self) -> None:
        self._first_extension: dict[str, str] = {}
        self._warned = False

    def begin(self, key: str, extension: str) -> None:
        seen = self._first_extension
        if seen.setdefault(key, extension) != extension and not self._warned:
            self._warned = True
            warn(
                f"The files of {key!r} are not next to each other, so that sample comes in parts. "
                "Pack the shard again in order of name, as tar --sort=name does."
            )
        if len(seen) > _KEYS_REMEMBERED:  # every other one goes, so that some of every age stay
            self._first_extension = dict(islice(seen.items(), 0, None, 2))


def _read_again(now: Origin, first: Origin) -> bool:
    """Whether the input has gone back to the member with which a sample began, as in a shard's next lap."""
    if now is None or first is None or now[1] != ArchiveLoader._unit:
        return False
    return now[:2] == first[:2] and now[2] <= first[2]


class WebDataset(FallibleStage[dict[str, Any]]):
    """Group consecutive `(path, data)` pairs whose names agree up to the first dot into one dict.

    The keys are `__key__` and the extensions with their dot, as they are spelled unless `lowercase` is set.
    Hidden files and files without an extension are left out. A sample in which an extension repeats is an
    error, and `on_error` skips all its files. A sample whose files are not consecutive gets a warning.

    >>> list(WebDataset([("a.txt", "x"), ("a.seg.png", "y"), ("b.txt", "z")]))
    [{'__key__': 'a', '.txt': 'x', '.seg.png': 'y'}, {'__key__': 'b', '.txt': 'z'}]
    """

    _stage_name = "webdataset"
    _traits = Traits(Kind.GROUP)

    def __init__(self, source_datapipe: Any, *, lowercase: bool = False, on_error: OnError = "raise") -> None:
        super().__init__(source_datapipe, on_error=on_error)
        self.lowercase = lowercase
        _warn_if_apart(self.datapipe)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        """A group is one sample, so the position is the input's, just before the next sample's first file."""
        source, lowercase = ctx.open(self.datapipe, at), self.lowercase
        meter, skips, keys = ctx.meter(self), self.on_error != "raise", _SeenKeys()
        mark = at

        def outcome(sample: dict[str, Any], repeated: str | None) -> Any:
            if repeated is not None:
                error = ValueError(
                    f"{repeated!r} comes twice in a row. Give each sample its own name, or leave this one "
                    'out with webdataset(on_error="skip").'
                )
                meter.failed(self.on_error, error, None, sample)
                return HOLE
            if skips:
                meter.passed()
            return sample

        def items() -> Iterator[Any]:
            nonlocal mark
            sample: dict[str, Any] = {}
            current, repeated, began = None, None, None
            before, position, origin = at, source.position, source.origin
            for item in source.items:
                path, data = pair(item, "(path, data) pairs, as load_from_tar() gives")
                path = str(path).replace("\\", "/")
                start = path.rfind("/") + 1
                dot = path.find(".", start)
                if dot > start:
                    key, extension = path[:dot], path[dot:].lower() if lowercase else path[dot:]
                    if key != current or (extension in sample and _read_again(origin(), began)):
                        if sample:
                            done, mark = outcome(sample, repeated), before
                            yield done
                        current, sample, repeated, began = key, {"__key__": key}, None, origin()
                        keys.begin(key, extension)
                    elif extension in sample:
                        repeated = path
                        if not skips:  # at once, since the repeats may never end
                            outcome(sample, repeated)
                    sample[extension] = data
                before = position()
            last = [outcome(sample, repeated)] if sample else []
            mark = before
            yield from last

        return Cursor(items(), lambda: mark, holes=holes_of(self))
