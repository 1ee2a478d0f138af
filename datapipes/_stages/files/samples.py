"""Groups the files of a WebDataset into samples."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from datapipes._core.base import kind_of, stage_name
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.graph import inputs
from datapipes._core.position import Position
from datapipes._core.seeded import Shuffling
from datapipes._core.stage import Stage
from datapipes._core.traits import Kind, Traits
from datapipes._io.items import pair
from datapipes._util.errors import warn
from datapipes._util.torch_shim import IterPipe

_ONE_BY_ONE = (Kind.ITEM, Kind.TRANSPARENT, Kind.COUNT, Kind.DEVICE)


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


class WebDataset(Stage[dict[str, Any]]):
    """Group consecutive `(path, data)` pairs whose names agree up to the first dot into one dict.

    The keys are `__key__` and the extensions with their dot, as they are spelled unless `lowercase` is set.
    Hidden files and files without an extension are left out. An extension that repeats is an error.

    >>> list(WebDataset([("a.txt", "x"), ("a.seg.png", "y"), ("b.txt", "z")]))
    [{'__key__': 'a', '.txt': 'x', '.seg.png': 'y'}, {'__key__': 'b', '.txt': 'z'}]
    """

    _stage_name = "webdataset"
    _traits = Traits(Kind.GROUP)

    def __init__(self, source_datapipe: Any, *, lowercase: bool = False) -> None:
        super().__init__(source_datapipe)
        self.lowercase = lowercase
        _warn_if_apart(self.datapipe)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        """A group is one sample, so the position is the input's, just before the next sample's first file."""
        source, lowercase = ctx.open(self.datapipe, at), self.lowercase
        mark = at

        def items() -> Iterator[dict[str, Any]]:
            nonlocal mark
            sample: dict[str, Any] = {}
            current, before, position = None, at, source.position
            for item in source.items:
                path, data = pair(item, "(path, data) pairs, as load_from_tar() gives")
                path = str(path).replace("\\", "/")
                start = path.rfind("/") + 1
                dot = path.find(".", start)
                if dot > start:
                    key, extension = path[:dot], path[dot:].lower() if lowercase else path[dot:]
                    if key != current:
                        if sample:
                            mark = before
                            yield sample
                        current, sample = key, {"__key__": key}
                    if extension in sample:
                        raise ValueError(f"{path!r} comes twice in a row. Give each sample its own name.")
                    sample[extension] = data
                before = position()
            mark = before
            if sample:
                yield sample

        return Cursor(items(), lambda: mark)
