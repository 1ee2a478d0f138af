"""`ImageFolderSource`: a folder for each class, with that class's images in it.

A local folder may have millions of images, which are given by their paths. So it keeps only their names, and
asks for no file's size or date. A remote folder is read as any loose files are.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any
from zlib import crc32

import numpy as np

from datapipes._core.base import label
from datapipes._core.context import ReadContext
from datapipes._core.index import Fetch, Index, Location, Trace
from datapipes._errors.masking import mask
from datapipes._random.permutation import Places
from datapipes._sources.indexed.files import LooseFiles, listings
from datapipes._sources.indexed.finding import Found, Listed
from datapipes._sources.indexed.open_chunks import OpenChunks
from datapipes._sources.indexed.splits import ALL, is_split, training_names, usual_name
from datapipes._sources.listing import Listing, as_path, is_hidden
from datapipes._state.identity import Identity, sizes_identity
from datapipes._store.data_file import data_file

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")  # as torchvision's
OTHER_IMAGES = (".avif", ".gif", ".heic", ".heif", ".jfif", ".jpe", ".jxl")


class ImageFolderSource(LooseFiles[tuple[Any, int]]):
    """Yield `(path, label)` for the images in the folders of `root`, as torchvision's `ImageFolder` does.

    The folders in sorted order are the classes, numbered from 0. A validation or test folder gets the labels
    of the training folder beside it, as `val2017` does of `train2017`, even if it lacks some classes. The
    files are listed once, when the source is made.

    `column`, `where` and `split_by` know `"path"`, `"label"` and `"class"`.

    Args:
        root: a folder. If it is a URL, an item has the image's bytes in place of its path.
        extensions: which files are images, in any case.
        classes: the folders' names in the order of their labels.
        split: for a `root` that has a folder for each split, one of those, or `"all"`.
        storage_options: as for `datapipes.Source`.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as root:
    ...     for name in ("dog", "cat"):
    ...         pathlib.Path(root, name).mkdir()
    ...         pathlib.Path(root, name, "1.jpg").touch()
    ...     source = ImageFolderSource(root)
    >>> source.class_to_idx, source.targets
    ({'cat': 0, 'dog': 1}, [0, 1])
    """

    def __init__(
        self,
        root: Any,
        *,
        extensions: Sequence[str] = EXTENSIONS,
        classes: Sequence[str] | None = None,
        split: str | None = None,
        storage_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(as_path(root), split=split, storage_options=storage_options)
        (path,) = self._paths
        self._is_remote = "://" in path
        self._paths = [path.rstrip("/") if self._is_remote else os.path.abspath(os.path.expanduser(path))]
        self.root = mask(self._paths[0]) if self._is_remote else self._paths[0]
        listed, *others = listings(self._paths, self._options)
        if others or listed.pattern or listed.folder is None:
            raise FileNotFoundError(
                f"{self.root!r} is no folder. Pass the one that has a folder for each class."
            )
        folders = _chosen_splits(listed, split, classes)
        endings = tuple(map(str.lower, [extensions] if isinstance(extensions, str) else extensions))
        files = _files_by_class(listed, folders, endings)
        #: The names of the folders, by label.
        self.classes: list[str] = (
            self._classes(listed, folders, list(files)) if classes is None else list(classes)
        )
        if unknown := sorted(files.keys() - set(self.classes)):
            raise ValueError(f"{self.root!r} has folders that are not in classes=, such as {unknown[0]!r}.")
        if len(set(self.classes)) < len(self.classes):
            raise ValueError(f"classes must name each folder once, got {classes!r:.200}.")
        self._listing = Listing([files.get(name, []) for name in self.classes])
        self._ends = np.cumsum(self._listing.counts)
        if self._is_remote:
            self._known.found = Found(list(map(listed.file, self._listing)), list(self._listing))

    @property
    def class_to_idx(self) -> dict[str, int]:
        """The label of each class."""
        return {name: number for number, name in enumerate(self.classes)}

    @property
    def targets(self) -> list[int]:
        """The label of each image."""
        return self._labels(self._in_whole(np.arange(len(self))))

    def __len__(self) -> int:
        return self._chosen_length(int(self._ends[-1]))

    def _classes(self, listed: Listed, folders: list[str], own: list[str]) -> list[str]:
        """The classes. Those of a split are the training split's, unless it has none of them."""
        above, name = os.path.split(self._paths[0])
        if folders == [""]:
            found = (self._classes_at(f"{above}/{each}") for each in training_names(name))
        else:
            found = (_subfolders(listed, each + "/") for each in training_names("test"))
        theirs: list[str] = next(filter(None, found), [])
        if not (shared := set(own) & set(theirs)):
            return own
        if len(shared) < len(own):
            raise ValueError(
                f"{self.root!r} has the class {min(set(own) - shared)!r}, which the training split lacks, so "
                "their labels would differ. Pass the same classes= to both."
            )
        return theirs

    def _classes_at(self, folder: str) -> list[str]:
        try:
            return _subfolders(
                listings([folder], self._options)[0] if self._is_remote else Listed(folder, {}), ""
            )
        except (FileNotFoundError, PermissionError):
            return []

    def _labels(self, places: Any) -> list[int]:
        return self._ends.searchsorted(places, "right").tolist()

    def _find(self) -> Found:
        names = list(self._listing)
        if self._is_remote:
            return Found(list(map(listings(self._paths, self._options)[0].file, names)), names)
        return Found([data_file(os.path.join(self.root, name), {}) for name in names], names)

    def _select(self, chunks: OpenChunks, places: Places) -> Fetch:
        labels = self._labels(places)
        return lambda start, stop: list(
            zip(self._contents_of(chunks, places[start:stop].tolist()), labels[start:stop])
        )

    def _listed_columns(self, places: Sequence[int]) -> dict[str, Any]:
        names, labels = self._listing.select(np.array(places, np.int64))(0, len(places)), self._labels(places)
        paths = [os.path.join(self.root, name) for name in names]
        classes = [self.classes[number] for number in labels]
        return {"path": paths, "label": labels, "class": classes, "0": paths, "1": labels}

    def fields(self) -> dict[str, str]:
        return {"bytes": "bytes", "label": "int"} if self._is_remote else {"path": "str", "label": "int"}

    def _pin(self) -> None:
        self._identity()
        if self._is_remote:
            super()._pin()

    def _identity(self) -> Identity:
        if (identity := self._known.identity) is None:
            names = list(self._listing)
            identity = {} if self._is_remote else sizes_identity([os.path.join(self.root, n) for n in names])
            identity.update(
                files=len(names),
                names=crc32("\0".join(names).encode(errors="replace")),
                items=crc32(repr(self._listing.counts).encode()),
            )
            self._known.identity = identity
        return self._chosen_identity(identity)

    def _contents(self) -> tuple[int, int]:
        return len(self), crc32(repr(self._identity()).encode())

    def _sizes_in_cache(self) -> Places:
        return super()._sizes_in_cache() if self._is_remote else np.zeros(self._ends[-1], np.int64)

    def _whole_index(self, ctx: ReadContext) -> Index:
        if self._is_remote:
            return super()._whole_index(ctx)
        name, folder = label(self), os.path.join(self.root, "")

        def select(places: Places) -> Fetch:
            names, labels = self._listing.select(places), self._labels(places)
            return lambda start, stop: [
                (folder + each, number) for each, number in zip(names(start, stop), labels[start:stop])
            ]

        def trace(place: int) -> Trace:
            ((path, _),) = select(np.array([place]))(0, 1)
            return [[Location(name, path, 0)]]

        return Index(int(self._ends[-1]), select, lambda place: (name, "index", place), False, trace=trace)


def _subfolders(listed: Listed, prefix: str) -> list[str]:
    """The sorted names of the folders in one. A local folder counts even if it is empty."""
    if "://" in listed.path:
        below = (path.removeprefix(prefix).partition("/") for path in listed.files if path.startswith(prefix))
        names = {name for name, slash, _ in below if slash}
    else:
        folder = os.path.join(listed.path, prefix)
        names = set(next(os.walk(folder), ("", [], []))[1])
    return sorted(name for name in names if not is_hidden(name))


def _chosen_splits(listed: Listed, split: str | None, classes: Sequence[str] | None) -> list[str]:
    """The folders that hold the classes, as prefixes of paths. One class may well be called "train"."""
    top = _subfolders(listed, "")
    splits = list(filter(is_split, top))
    are_splits = len(splits) > 1 or bool(splits and splits == top and _subfolders(listed, splits[0] + "/"))
    if split is None and (not are_splits or (classes is not None and set(top) <= set(classes))):
        return [""]
    if not are_splits and split in (ALL, "train"):
        return [""]
    if chosen := [name + "/" for name in splits if split and usual_name(split) in (ALL, usual_name(name))]:
        return chosen
    raise ValueError(
        f"{listed.name} has folders for the splits {splits}. Pass one of them as split=, or 'all', and not "
        f"{split!r}. If they are classes, name all in classes=."
    )


def _files_by_class(listed: Listed, folders: list[str], endings: tuple[str, ...]) -> dict[str, list[str]]:
    """For each class in sorted order, the paths of its images."""
    found: dict[str, list[str]] = {name: [] for prefix in folders for name in _subfolders(listed, prefix)}
    for prefix in folders:
        for path in listed.files:
            parts = path.removeprefix(prefix).split("/")
            if not path.startswith(prefix) or len(parts) < 2 or any(map(is_hidden, parts)):
                continue
            if path.lower().endswith(endings):
                found[parts[0]].append(path)
            elif endings == EXTENSIONS and path.lower().endswith(OTHER_IMAGES):
                raise ValueError(
                    f"{listed.name} has images that torchvision leaves out, such as {path!r}. Say which to "
                    f"read, as in extensions=['.jpg', {os.path.splitext(path)[1].lower()!r}]."
                )
    if not any(found.values()):
        raise FileNotFoundError(
            f"No folder in {listed.name} has a file that ends in {', '.join(endings)}. Each class needs a "
            "folder, as in cat/1.jpg. For videos or sounds, pass extensions=, such as ['.mp4']. For files "
            "without classes, use FileSource."
        )
    return {name: sorted(found[name], key=lambda path: path.rpartition("/")[::2]) for name in sorted(found)}
