"""`ImageFolderSource`: a folder for each class, with that class's images in it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any
from zlib import crc32

import numpy as np

from datapipes._core.base import label
from datapipes._core.context import ReadContext
from datapipes._core.cursor import Cursor
from datapipes._core.index import Fetch, Index, Location, Trace
from datapipes._core.pipe import IterDataPipe
from datapipes._core.position import Position
from datapipes._core.traits import Kind, Traits
from datapipes._errors.errors import warn
from datapipes._random.permutation import Places
from datapipes._sources.listing import Listing, as_path, local_files
from datapipes._state.identity import Identity, sizes_identity

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")  # as torchvision's
_OTHER_IMAGES = (".avif", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jxl")


class ImageFolderSource(IterDataPipe[tuple[str, int]]):
    """Yield `(path, label)` for the images in the folders of `root`, as torchvision's `ImageFolder` does.

    The folders in sorted order are the classes, numbered from 0. They are listed once, when the source is
    made. Hidden files and folders are left out.

    Args:
        root: a local folder.
        extensions: which files are images, in any case.
        classes: the folders' names in the order of their labels. Pass the training set's `classes` to a
            validation set that lacks some.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as root:
    ...     for name in ("dog", "cat"):
    ...         pathlib.Path(root, name).mkdir()
    ...         pathlib.Path(root, name, "1.jpg").touch()
    ...     source = ImageFolderSource(root)
    >>> source.class_to_idx, source.targets
    ({'cat': 0, 'dog': 1}, [0, 1])
    """

    _traits = Traits(Kind.SOURCE)

    def __init__(
        self, root: Any, *, extensions: Sequence[str] = EXTENSIONS, classes: Sequence[str] | None = None
    ) -> None:
        self.root = os.path.abspath(os.path.expanduser(as_path(root)))
        if "://" in as_path(root):
            raise ValueError(
                f"ImageFolderSource lists local folders, got {root!r}. For remote images use TarSource."
            )
        endings = tuple(
            each.lower() for each in ([extensions] if isinstance(extensions, str) else extensions)
        )
        files = _files_by_class(self.root, endings)
        #: The names of the folders, by label.
        self.classes: list[str] = list(files if classes is None else classes)
        if unknown := sorted(files.keys() - set(self.classes)):
            raise ValueError(f"{self.root!r} has folders that are not in classes=, such as {unknown[0]!r}.")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError(f"classes must name each folder once, got {classes!r:.200}.")
        self._listing = Listing([files.get(name, []) for name in self.classes])
        self._ends = np.cumsum(self._listing.counts)
        self._known_identity: Identity = {}

    @property
    def class_to_idx(self) -> dict[str, int]:
        """The label of each class."""
        return {name: number for number, name in enumerate(self.classes)}

    @property
    def targets(self) -> list[int]:
        """The label of each image."""
        return [number for number, count in enumerate(self._listing.counts) for _ in range(count)]

    def __len__(self) -> int:
        return self._listing.contents[0]

    def _pin(self) -> None:
        self._identity()

    def _identity(self) -> Identity:
        if not self._known_identity:
            names = list(self._listing)
            self._known_identity.update(
                files=len(names),
                names=crc32("\0".join(names).encode(errors="replace")),
                items=crc32(repr(self._listing.counts).encode()),
                **sizes_identity([os.path.join(self.root, name) for name in names]),
            )
        return self._known_identity

    def _contents(self) -> tuple[int, int]:
        return len(self), crc32(repr(self._identity()).encode())

    def _indexed(self, ctx: ReadContext) -> Index:
        name, folder = label(self), os.path.join(self.root, "")

        def select(places: Places) -> Fetch:
            names, labels = self._listing.select(places), self._ends.searchsorted(places, "right").tolist()
            return lambda start, stop: [
                (folder + each, number) for each, number in zip(names(start, stop), labels[start:stop])
            ]

        def trace(place: int) -> Trace:
            ((path, _),) = select(np.array([place]))(0, 1)
            return [[Location(name, path, 0)]]

        return Index(len(self), select, lambda place: (name, "index", place), False, trace=trace)

    def _cursor(self, ctx: ReadContext, at: Position) -> Cursor:
        return ctx.scan(self, self._indexed(ctx), at)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _files_by_class(root: str, endings: tuple[str, ...]) -> dict[str, list[str]]:
    """For each class in sorted order, the paths of its images below `root`."""
    folders = sorted(entry.name for entry in os.scandir(root) if entry.is_dir())
    found: dict[str, list[str]] = {name: [] for name in folders if not _is_hidden(name)}
    left_out, hidden_classes = [], set()
    for name, _ in local_files(root, recursive=True, follow_symlinks=True):
        parts, wanted = name.split("/"), name.lower().endswith(endings)
        if any(map(_is_hidden, parts)):
            if wanted and len(parts) > 1 and _is_hidden(parts[0]):
                hidden_classes.add(parts[0])
        elif wanted and len(parts) > 1:
            found[parts[0]].append(name)
        elif name.lower().endswith(EXTENSIONS + _OTHER_IMAGES) and (wanted or endings == EXTENSIONS):
            left_out.append(name)
    if not any(found.values()):
        raise FileNotFoundError(
            f"No folder in {root!r} has a file that ends in {', '.join(endings)}. Each class needs a folder, "
            "as in cat/1.jpg. For images without classes, use FileLister."
        )
    if left_out:
        warn(
            f"{len(left_out):,} images in {root!r} are left out, such as {left_out[0]!r}. An image must lie "
            "in a class's folder, and have one of the extensions=."
        )
    if hidden_classes:
        warn(
            f"The hidden folder {min(hidden_classes)!r} in {root!r} is no class. torchvision makes it one, "
            "and so gives other labels. Remove it, and they agree."
        )
    if empty := [name for name, files in found.items() if not files]:
        warn(
            f"The class {empty[0]!r} in {root!r} has no image, but takes a label. "
            "If it is no class, remove it."
        )
    return {name: sorted(files, key=lambda path: path.rpartition("/")[::2]) for name, files in found.items()}
